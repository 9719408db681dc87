"""What all plots share: the style file, each method's look, and the axis of layers."""

import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import wraps
from pathlib import Path
from typing import Any, cast

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from layerlens.errors import LayerlensError
from layerlens.figures.names import choose_fonts, short, short_names

STYLE = mpl.rc_params_from_file(Path(__file__).with_name("layerlens.mplstyle"), use_default_template=False)
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, BLACK = COLOURS = STYLE["axes.prop_cycle"].by_key()["color"]
GREY, LIGHT_GREY = "#8C8C8C", "#C8C8C8"
MAX_TICKS, MAX_MARKERS, MAX_CLASSES = 14, 30, 24
MEASURE_LABELS = {"accuracy": "Accuracy", "agreement": "Agreement with the full model"}

# Related methods share a colour, and differ in their dashes.
LOOKS = {
    "confidence": (BLUE, "-"),
    "confidence-scaled": (BLUE, "--"),
    "entropy": (SKY, "-"),
    "pcee": (ORANGE, "-"),
    "pcee-ws": (ORANGE, "--"),
    "laplace": (GREEN, "--"),
    "ensemble": (GREEN, "-"),
    "stability": (PURPLE, "-"),
    "hybrid": (PURPLE, "-"),
    "budgeted": (BLACK, "-."),
    "certified": (RED, "-"),
    "static": (GREY, "-"),
    "oracle": (BLACK, "-"),
    "softmax": (BLUE, "-"),
    "product": (ORANGE, "-"),
    "caching": (GREEN, "--"),
    "avcs": (ORANGE, "-"),
    "raps": (BLUE, "-"),
    "raps-intersected": (BLUE, ":"),
    "bayes": (SKY, "-"),
    "bayes-intersected": (SKY, ":"),
    "nested": (RED, "-"),
    "nested-by-class": (GREEN, "-"),
    "noise": (BLUE, "-"),
    "blur": (ORANGE, "-"),
    "brightness": (GREEN, "-"),
    "none": (GREY, "-"),
    "temperature": (BLUE, "-"),
    "vector": (ORANGE, "-"),
    "isotonic": (GREEN, "-"),
}
# For the methods that a user defines. None is like a colour above.
OWN_COLOURS = ("#882255", "#332288", "#8844EE", "#EE3377", "#663300")
LEGEND_NAMES = {"static": "cut short at one layer", "none": "as it is"}
SLANTED: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
UNLABELLED = re.compile(r"|_nolegend_|_(child|container)\d+")

PLOTS: dict[str, tuple[str, Callable[..., Axes]]] = {}


def styled() -> AbstractContextManager[Any]:
    return mpl.rc_context(STYLE)


def plot(table: str) -> Callable[[Callable[..., None]], Callable[..., Axes]]:
    """Makes `draw(frame, ax, ...)` a plot of the named table, which takes `ax=` and returns the Axes."""

    def register(draw: Callable[..., None]) -> Callable[..., Axes]:
        @wraps(draw)
        def wrapper(frame: pd.DataFrame, *arguments: Any, ax: Axes | None = None, **options: Any) -> Axes:
            if not isinstance(frame, pd.DataFrame):
                raise LayerlensError(f"Expected the DataFrame of layerlens.tables.{table}, not {type(frame).__name__}.")
            if ax is None:
                from matplotlib import pyplot

                # Chosen now, or leaving the style would undo pyplot's choice of a backend.
                pyplot.get_backend()
            with styled():
                ax = ax or pyplot.subplots()[1]
                draw(frame, ax, *arguments, **options)
                choose_fonts(ax)
            return ax

        PLOTS[draw.__name__] = table, wrapper
        return wrapper

    return register


def looks(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The colour, dashes and label of each method.

    A user's own method takes its colour from its name, so that it has the same one in every figure.
    """
    styles, free = {}, list(OWN_COLOURS)
    for method in sorted(set(methods)):
        if method in LOOKS:
            colour, dashes = LOOKS[method]
        else:
            start = zlib.crc32(method.encode()) % len(OWN_COLOURS)
            preferred = OWN_COLOURS[start:] + OWN_COLOURS[:start]
            colour, dashes = next((each for each in preferred if each in free), preferred[0]), "-" if free else "--"
            free = [each for each in free if each != colour]
        styles[method] = {"color": colour, "linestyle": dashes, "label": LEGEND_NAMES.get(method, short(method))}
    return styles


def marker(rows: pd.DataFrame, shape: str = "o") -> str:
    """Markers on very many layers would hide the line."""
    return shape if len(rows) <= MAX_MARKERS else ""


def with_own(frame: pd.DataFrame, column: str, names: Iterable[str]) -> pd.DataFrame:
    """The rows of these methods, and of those that the user defined."""
    return frame[frame[column].isin(list(names)) | ~frame[column].isin(LOOKS)]


def bars(
    ax: Axes, x: ArrayLike, top: ArrayLike, *, bottom: ArrayLike = 0, width: ArrayLike = 0.8, **style: Any
) -> None:
    """Bars as one artist. `Axes.bar` makes one for each, which is slow with a hundred layers."""
    middle, wide, high, low = np.broadcast_arrays(*(np.asarray(each, float) for each in (x, width, top, bottom)))
    left, right = middle - wide / 2, middle + wide / 2
    corners = np.array([(left, low), (left, high), (right, high), (right, low)]).transpose(2, 0, 1)
    drawn = PolyCollection(list(corners[np.isfinite(high)]), linewidths=0, **style)
    drawn.sticky_edges.y.append(0)
    ax.add_collection(drawn)
    ax.autoscale_view()


def band(ax: Axes, rows: pd.DataFrame, column: str, colour: Any, x: str = "layer") -> None:
    """Shades a column's interval, if the table has one."""
    if f"{column}_low" in rows:
        ax.fill_between(rows[x], rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.18, lw=0)


def dots(ax: Axes, rows: pd.DataFrame, column: str, places: ArrayLike, color: Any = BLUE, **style: Any) -> None:
    """A column's values along x, one in each of the rows at `places`, with their intervals if the table has them."""
    if f"{column}_low" in rows:
        ax.hlines(places, rows[f"{column}_low"], rows[f"{column}_high"], color=color, lw=1.2)
    for place in np.asarray(places)[rows[column].isna()]:
        ax.text(0.01, place, "no value", color=GREY, size=7, va="center", transform=ax.get_yaxis_transform())
    ax.scatter(rows[column], places, s=24, color=color, zorder=3, clip_on=False, **style)


def rows_with(frame: pd.DataFrame, column: str, value: Any) -> pd.DataFrame:
    if not len(rows := frame[frame[column] == value]):
        known = ", ".join(map(str, frame[column].dropna().unique()[:12]))
        raise LayerlensError(f"The table has no row with {column} {value!r}. It has: {known}.")
    return rows


def rows_of_layer(frame: pd.DataFrame, layer: int | str) -> pd.DataFrame:
    """By name, by index, or counting back from -1."""
    if isinstance(layer, str):
        return rows_with(frame, "name", layer)
    return rows_with(frame, "layer", layer if layer >= 0 else frame["layer"].max() + 1 + layer)


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()


def layer_axis(ax: Axes, frame: pd.DataFrame) -> None:
    """Names the table's layers, one at each whole number along x. Very many are numbered, and not named."""
    layers = frame.drop_duplicates("layer").sort_values("layer")
    count, slanted = len(layers), {}
    if count > MAX_MARKERS:
        places = [int(tick) for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, count) if tick < count]
        labels = [str(layer) for layer in layers["layer"].iloc[places]]
    else:
        step = -(-count // MAX_TICKS)
        places = list(range((count - 1) % step, count, step))
        labels = short_names(layers["name"].iloc[places])
        slanted = SLANTED if sum(map(len, labels)) > 30 else {}
    ax.set_xticks(places, labels, parse_math=False, **slanted)
    margin = max(0.6, 0.015 * count)
    ax.set(xlabel="Layer", xlim=(-margin, count - 1 + margin))
    ax.xaxis.grid(False)


def worst_of(shown: int, total: int, things: str, which: str) -> str:
    """The title of a plot that has room for only some rows."""
    return f"The {shown} of {total:,} {things} {which}" if shown < total else ""


def name_rows(ax: Axes, names: Iterable[str], samples: Iterable[int] | None = None) -> range:
    """Names the rows of a plot from the top down, each with its sample size, and returns their places."""
    labels = list(names)
    if samples is not None:
        labels = [f"{name} (n = {count:,})" for name, count in zip(labels, samples, strict=True)]
    ax.set_yticks(places := range(len(labels)), labels, parse_math=False)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.yaxis.grid(False)
    return places


def percent(*axes: Any, most: int = 6) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(nbins=most, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")


def labelled_artists(ax: Axes) -> list[Any]:
    """What a legend lists. matplotlib's own list would drop a name that starts with an underscore."""
    artists: tuple[Any, ...] = (*ax.lines, *ax.collections, *ax.patches, *ax.containers)
    return [artist for artist in artists if not UNLABELLED.fullmatch(str(artist.get_label() or ""))]


def legend(holder: Axes | FigureBase, artists: list[Any] | None = None, **place: Any) -> None:
    """A legend of `artists`, by default those of the Axes."""
    if artists is None:
        artists = labelled_artists(cast(Axes, holder))
    box = holder.legend(artists, ["."] * len(artists), **place)
    for text, artist in zip(box.get_texts(), artists, strict=True):
        text.set_text(str(artist.get_label()))


def legend_beside(ax: Axes) -> None:
    legend(ax, loc="upper left", bbox_to_anchor=(1, 1))


def legend_above(ax: Axes, columns: int = 3) -> None:
    legend(ax, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.2, columnspacing=1.2)
