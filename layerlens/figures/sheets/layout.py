"""The register of figures, and the ways to lay plots out on one."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerlens.figures.catalogue import Catalogue, Entry, Tables
from layerlens.figures.names import choose_fonts
from layerlens.figures.style import labelled_artists, legend


class Sheets(Catalogue):
    def finished(self, name: str, entry: Entry) -> Callable[..., None]:
        def draw(figure: Figure, frame: pd.DataFrame, tables: Tables) -> None:
            entry.make(figure, frame, tables)
            if choose_fonts(figure):
                # Most such fonts are not TrueType, and would be embedded as if they were. This lasts for the
                # `styled()` block in which the figure is drawn and saved.
                rcParams["pdf.fonttype"] = 3

        return draw


SHEETS = Sheets()
sheet = SHEETS.entry


def panels(
    figure: Figure, count: int, columns: int = 3, size: tuple[float, float] = (3.7, 3.1), **shared: Any
) -> list[Axes]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure.set_size_inches(size[0] * columns, size[1] * rows)
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel().tolist()
    for unused in axes[count:]:
        unused.remove()
    return axes[:count]


def single(figure: Figure, size: tuple[float, float] = (5.6, 3.5)) -> Axes:
    return panels(figure, 1, size=size)[0]


def wide(figure: Figure) -> Axes:
    """For a plot with its legend beside it."""
    return single(figure, (7.0, 3.7))


def side_by_side(figure: Figure, rows: float, widths: Sequence[float]) -> list[Axes]:
    """Panels that share named rows. The `widths` are in inches, without the names."""
    figure.set_size_inches(sum(widths) + 1.5, 1.3 + 0.19 * rows)
    return figure.subplots(1, len(widths), squeeze=False, sharey=True, width_ratios=widths).ravel().tolist()


def each(
    figure: Figure, draw: Callable[..., Axes], frame: pd.DataFrame, variants: Sequence[Any], **layout: Any
) -> list[Axes]:
    """One panel per variant of a plot, under one legend."""
    axes = panels(figure, len(variants), **layout)
    for ax, variant in zip(axes, variants, strict=True):
        draw(frame, variant, ax=ax)
    shared_legend(figure)
    return axes


def shared_legend(figure: Figure) -> None:
    """Replaces the panels' legends by one above them all."""
    artists: dict[str, Any] = {}
    for ax in figure.axes:
        artists |= {str(artist.get_label()): artist for artist in labelled_artists(ax)}
        if own := ax.get_legend():
            own.remove()
    if not artists:
        return
    # About 15 characters fit in an inch, and a handle is as wide as 8.
    room = 15 * figure.get_figwidth()
    fits = sum(len(label) + 8 for label in artists) <= room
    columns = len(artists) if fits else max(1, int(room // (max(map(len, artists)) + 8)))
    legend(figure, list(artists.values()), loc="outside upper center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-len(artists) // columns))
