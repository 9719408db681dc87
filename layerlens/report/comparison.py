"""Several runs side by side, in words."""

from collections.abc import Sequence

import pandas as pd

from layerlens.planning.chance import chance_warning
from layerlens.report.results import Tables
from layerlens.report.wording import counted, in_words, percent
from layerlens.tables.measures import has_values
from layerlens.trace import BaseTrace


def chance_warnings(traces: Sequence[BaseTrace]) -> list[str]:
    """The warning of each run that is at chance. Among several runs, it starts with the run's name."""
    names = [f"{trace.path.name}: " if trace.path and len(traces) > 1 else "" for trace in traces]
    return [name + warning for name, trace in zip(names, traces, strict=True) if (warning := chance_warning(trace))]


def _over_runs(row: pd.Series, column: str) -> str:
    spread = row.get(f"{column}_sd")
    return percent(row[column]) + ("" if pd.isna(spread) else f" ± {100 * spread:.1f}")


def _accuracy(layers: pd.DataFrame) -> str:
    last = layers.drop_duplicates("model", keep="last").dropna(subset="accuracy")
    models = [
        f"{row['model']} has {_over_runs(row, 'accuracy')}"
        + (f" over {counted(row['runs'], 'run')}" if row["runs"] > 1 else "")
        for _, row in last.sort_values("accuracy", ascending=False, kind="stable").iterrows()
    ]
    spread = " After ± comes the standard deviation over seeds." if (last["runs"] > 1).any() else ""
    return f"At the last layer, {in_words(models)}.{spread} Each run's own answers have the intervals."


def _equal_cost(pairs: pd.DataFrame) -> str:
    sentences = [
        f"For {percent(row['macs'] / row['small_macs'])} of the cost of {row['small_model']}, {row['model']} with "
        f"exits has {_over_runs(row, 'accuracy')}, against {_over_runs(row, 'small_accuracy')}."
        for _, row in pairs[pairs["chosen"]].iterrows()
    ]
    return " ".join([*sentences, "These exits were tuned on the calibration samples, and promise nothing."])


def _pareto_front(policies: pd.DataFrame) -> str:
    front = policies.loc[policies["pareto"], "model"].value_counts()
    owners = in_words(f"{count} from {model}" for model, count in front.items())
    return f"These are the exit settings that no other beats in both accuracy and cost: {owners}."


def comparison_findings(tables: Tables) -> dict[str, str]:
    found, layers = {}, tables.get("compare_layers", pd.DataFrame())
    if has_values(layers, "accuracy"):
        found["Accuracy"] = _accuracy(layers)
    elif len(layers):
        found["No labels"] = "Each model's agreement is with itself, so without labels the models cannot be ranked."
    if "held_out" in layers and layers["held_out"].nunique() > 1:
        found["Samples"] = "The models were measured on different samples, so part of any gap is due to those."
    if "equal_cost" in tables:
        found["At equal cost"] = _equal_cost(tables["equal_cost"])
    if "compare_policies" in tables:
        found["Pareto front"] = _pareto_front(tables["compare_policies"])
    return found
