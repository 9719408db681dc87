"""What all plots share: the style file, each method's look, and the axis of layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from layerlens.errors import LayerlensError

STYLE = mpl.rc_params_from_file(Path(__file__).with_name("layerlens.mplstyle"), use_default_template=False)
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, BLACK = COLOURS = STYLE["axes.prop_cycle"].by_key()["color"]
GREY = "#8C8C8C"
MAX_TICKS, MAX_NAME = 14, 20
MEASURE_LABELS = {"accuracy": "Accuracy", "agreement": "Agreement with the full model"}

# Related methods share a colour, and differ in their dashes.
LOOKS = {
    "confidence": (BLUE, "-"),
    "confidence-scaled": (BLUE, "--"),
    "entropy": (BLUE, ":"),
    "pcee": (ORANGE, "-"),
    "pcee-ws": (GREEN, "-"),
    "laplace": (SKY, "-"),
    "ensemble": (SKY, "--"),
    "stability": (PURPLE, "-"),
    "hybrid": (PURPLE, "--"),
    "budgeted": (GREEN, ":"),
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
    "noise": (BLUE, "-"),
    "blur": (ORANGE, "-"),
    "brightness": (GREEN, "-"),
}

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
            return ax

        PLOTS[draw.__name__] = table, wrapper
        return wrapper

    return register


def look(method: str) -> dict[str, Any]:
    colour, dashes = LOOKS.get(method, (GREY, "-."))
    return {"color": colour, "linestyle": dashes, "label": method}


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


def short(name: str) -> str:
    return name if len(name) <= MAX_NAME else f"…{name[1 - MAX_NAME :]}"


def layer_axis(ax: Axes, frame: pd.DataFrame) -> None:
    names = frame.drop_duplicates("layer").set_index("layer")["name"]
    shown = names.iloc[(len(names) - 1) % (step := -(-len(names) // MAX_TICKS)) :: step]
    slanted: dict[str, Any] = (
        {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if shown.str.len().sum() > 30 else {}
    )
    ax.set_xticks(shown.index, [short(name) for name in shown], parse_math=False, **slanted)
    ax.set(xlabel="Layer", xlim=(-0.6, len(names) - 0.4))
    ax.xaxis.grid(False)


def percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")


def legend_beside(ax: Axes) -> None:
    """With explicit handles, since matplotlib would drop a label that starts with an underscore."""
    artists = [line for line in (*ax.lines, *ax.collections) if not str(line.get_label()).startswith("_child")]
    artists = [artist for artist in artists if artist.get_label() != "_nolegend_"]
    legend = ax.legend(artists, ["."] * len(artists), loc="upper left", bbox_to_anchor=(1, 1))
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set_text(str(artist.get_label()))
