"""Figures for the question: where does the model decide?"""

import pandas as pd
from matplotlib.figure import Figure

from layerlens.figures import performance, timeline
from layerlens.figures.catalogue import Tables
from layerlens.figures.sheets.layout import shared_legend, sheet, single


@sheet("decisions", "Where predictions settle", "decision_layers")
def settling(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """A prediction settles at the first of three layers in a row that share it, and some never do."""
    timeline.settling(layers, ax=single(figure, (5.6, 3.3)))
    shared_legend(figure)


@sheet("decisions", "Accuracy at each layer", "layers", "accuracy")
def accuracy(figure: Figure, layers: pd.DataFrame, tables: Tables) -> None:
    """How often each layer's prediction is right, beside its mean confidence."""
    own = tables["baseline"]["accuracy"].iloc[0] if "baseline" in tables else None
    performance.accuracy(layers, baseline=own, ax=single(figure))


@sheet("decisions", "Agreement with the full model", "layers", "agreement")
def agreement(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """The share of samples for which each layer predicts what the full model does."""
    performance.agreement(layers, ax=single(figure))
