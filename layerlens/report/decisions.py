"""Where does the model decide?"""

from collections.abc import Iterator

import pandas as pd

from layerlens.report.results import Results
from layerlens.report.wording import layer, percent, share

# A prediction has settled once it has stood for this many further layers.
WINDOW = 2
SETTLING = f"A sample settles at the first of {WINDOW + 1} layers in a row that give it the same prediction"


def where_it_decides(results: Results) -> Iterator[str]:
    tables, depth = results.tables, len(results.trace.layers)
    if "half_layer" not in tables.get("decision_summary", ()):
        return
    if depth <= WINDOW:
        yield f"With only {'one layer' if depth == 1 else f'{depth} layers'}, this run cannot tell."
        yield f"{SETTLING}."
        yield "`layerlens extract` reads a model at several depths, and `layerlens import` takes a file for each."
        return
    overall = tables["decision_summary"].set_index("k").loc[WINDOW]
    if pd.notna(overall["half_layer"]):
        half = tables["decision_layers"].set_index(["k", "layer"], drop=False).loc[WINDOW, overall["half_layer"]]
        yield f"{share(overall, 'half_share')} of the samples settle by {layer(half)}."
        yield f"{SETTLING}; {share(overall, 'never_stable')} never do."
    else:
        yield f"{share(overall, 'never_stable')} of the samples never settle."
        yield f"{SETTLING}."
    if not overall["settled_count"]:
        return
    if pd.notna(overall["settled_wrong"]):
        outcome = f"{share(overall, 'settled_wrong')} are wrong where they do"
    else:
        outcome = f"{share(overall, 'settled_agreement')} agree there with the full model"
    yield f"Of those that settle, {outcome}, and {share(overall, 'changes_later')} change their prediction later."


def where_it_fits(results: Results) -> Iterator[str]:
    """The same question, for regression."""
    if "rmse" not in (layers := results.tables.get("layers", pd.DataFrame())):
        return
    best, first, last = layers.loc[layers["rmse"].idxmin()], layers.iloc[0], layers.iloc[-1]
    yield f"The root mean squared error (RMSE) is lowest at {layer(best)}: {best['rmse']:.3g}."
    if len(layers) > 1:
        yield f"It is {first['rmse']:.3g} at the first layer, for {percent(first['cost'])} of the full model's cost,"
        yield f"and {last['rmse']:.3g} at the last."
