"""The findings of an analysis in plain words. Every number is read from its tables."""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from layerlens.planning.chance import chance_warning
from layerlens.planning.goals import AGREEMENT
from layerlens.report.text import grid
from layerlens.report.verdicts import certificate
from layerlens.tables.measures import has_values, measure_in
from layerlens.tables.saving import Analysis
from layerlens.trace import BaseTrace, Trace

Tables = Mapping[str, pd.DataFrame]

WIDTH = 100
MAX_ROWS = 12
WINDOW = 2
NOTABLE_DROP = 0.02


def _layer(row: pd.Series) -> str:
    return f"layer {row['layer']} ({row['name']})"


def _decisions(tables: Tables) -> Iterator[str]:
    overall = tables["decision_summary"].set_index("k").loc[WINDOW]
    by_layer = tables["decision_layers"].query(f"k == {WINDOW}")
    if overall["never_stable"] < 0.5:
        half = by_layer[by_layer["cumulative"] >= 0.5].iloc[0]
        yield f"Half of the samples settle by {_layer(half)}, keeping one prediction for {WINDOW + 1} layers;"
        yield f"{overall['never_stable']:.1%} never do."
    else:
        yield f"{overall['never_stable']:.0%} of the samples never keep one prediction for {WINDOW + 1} layers."
    if pd.notna(overall["sbw"]):
        yield f"{overall['sbw']:.0%} are wrong where they settle."
    elif AGREEMENT in overall:
        yield f"Where they settle, {overall['agreement']:.1%} agree with the full model."


def _calibration(tables: Tables) -> Iterator[str]:
    layers = tables["layers"]
    worst = layers.loc[layers["ece"].idxmax()]
    leaning = "overconfident" if worst["confidence"] > worst["accuracy"] else "underconfident"
    yield f"The worst calibrated is {_layer(worst)}: {leaning}, with ECE {worst['ece']:.1%}."
    if layers["ece_scaled"].notna().any():
        yield f"After temperature scaling, the largest ECE is {layers['ece_scaled'].max():.1%}."
    if len(bound := layers.loc[layers["temperature_at_bound"], "layer"]):
        yield f"The temperature ended at its bound at layer {', '.join(map(str, bound))}: do not rely on it there."
    if "baseline" in tables:
        yield f"The model's own classifier has accuracy {tables['baseline']['accuracy'].iloc[0]:.1%}."


def describe_policy(row: pd.Series) -> str:
    if pd.notna(row["threshold"]):
        return f"`{row['policy']}` at {row['threshold']:.2f}"
    own = {
        "static": f"a plain cut at layer {row['setting']:.0f}",
        "budgeted": f"`budgeted` at q = {row['setting']:.2f}",
    }
    return own.get(row["policy"], f"`{row['policy']}`")


def _exits(tables: Tables) -> Iterator[str]:
    best, policies = (tables["operating_points"].sort_values("cal_cost", kind="stable").iloc[0], tables["policies"])
    full = policies.query("policy == 'static'")["accuracy"].iloc[-1]
    if measure_in(tables["operating_points"]) == AGREEMENT:
        yield "Agreement is the share of samples that get the full model's prediction."
        yield f"The cheapest way to keep it within a point of the last layer's on `cal` is {describe_policy(best)}."
        yield f"On `test`: agreement {best['agreement']:.1%}, at {best['cost']:.0%} of the cost."
        yield "Picking a setting on `cal` promises nothing; `layerlens plan --agreement` certifies one."
    elif pd.notna(full):
        yield f"The cheapest way to stay within a point of the last layer on `cal` is {describe_policy(best)}."
        yield f"On `test`: accuracy {best['accuracy']:.1%}, against {full:.1%}, at {best['cost']:.0%} of the cost."
        if best["accuracy"] < full - NOTABLE_DROP:
            yield "Picking a setting on `cal` promises nothing; `layerlens plan` certifies one."
        pcee = policies.query(f"policy == 'pcee' and threshold <= {full}")
        yield f"PCEE misses {(~pcee['target_met']).sum()} of the {len(pcee)} targets that the last layer meets."


def _anytime(tables: Tables) -> Iterator[str]:
    last = tables["anytime"].groupby("method").last()
    falls = tables["monotonicity"].query("drop == 0.2").set_index("method")["share"]
    yield f"{last['overthinking']['softmax']:.1%} of the samples are right at some layer but wrong at the last."
    yield f"The true class's probability falls by over 0.2 for {falls['softmax']:.1%}" + (
        "," if "product" in falls else "."
    )
    if "product" in falls:
        yield f"or {falls['product']:.1%} with the product, whose final accuracy is {last['accuracy']['product']:.1%}."


def _sets(tables: Tables) -> Iterator[str]:
    sets = tables["sets"]
    results = [
        f"`{method}` "
        + (f"{rows['coverage'].min():.1%} " if rows["coverage"].notna().any() else "")
        + f"({rows['size'].mean():.3g})"
        for method, rows in sets.groupby("method", sort=False)
    ]
    yield f"Asked for {sets['level'].iloc[0] * 100:g}%, the lowest coverage at any layer (and the mean size):"
    yield f"{', '.join(results)}."


def _corruptions(tables: Tables) -> Iterator[str]:
    last = tables["robustness"].groupby(["corruption", "severity"], as_index=False).last()
    changes = [f"{row.corruption} {row.severity}: {100 * row.accuracy_change:+.1f}" for row in last.itertuples()]
    yield f"The last layer's accuracy changes, in points, by {', '.join(changes)}."


# Each finding's heading, the table and column that it needs, and its sentences.
FINDINGS: list[tuple[str, str, str, Callable[[Tables], Iterator[str]]]] = [
    ("Decisions", "decision_summary", "k", _decisions),
    ("Confidence", "layers", "ece", _calibration),
    ("Exits", "operating_points", "cost", _exits),
    ("Certified", "certified", "promise", certificate),
    ("Anytime", "anytime", "method", _anytime),
    ("Sets", "sets", "method", _sets),
    ("Corruptions", "robustness", "severity", _corruptions),
]


def findings(tables: Tables) -> dict[str, str]:
    found = {
        title: " ".join(write(tables)) for title, name, column, write in FINDINGS if column in tables.get(name, ())
    }
    return {title: text for title, text in found.items() if text}


def _layer_grid(tables: Tables) -> list[str]:
    parts = [tables["layers"]] if "layers" in tables else []
    if "decision_layers" in tables:
        settled = tables["decision_layers"].query(f"k == {WINDOW}").reset_index(drop=True)
        parts.append(settled.rename(columns={AGREEMENT: "settled_agreement"}))
    if not parts:
        return []
    frame = pd.concat(parts, axis=1).loc[:, lambda joined: ~joined.columns.duplicated()]
    frame = frame.iloc[np.unique(np.linspace(0, len(frame) - 1, MAX_ROWS).round().astype(int))]
    percentages = {"cost": "cost", "accuracy": "accuracy", "ece": "ECE", "ece_scaled": "ECE scaled"}
    percentages |= {"share": "settle here", "sbw": "of those, wrong"}
    if not has_values(frame, "accuracy") and not has_values(frame, "sbw"):
        percentages = {"cost": "cost", AGREEMENT: AGREEMENT, "confidence": "confidence"}
        percentages |= {"share": "settle here", "settled_agreement": "of those, agree"}
    formats = {"layer": ("layer", "d"), "name": ("name", "s")} | {
        key: (text, ".1%") for key, text in percentages.items()
    }
    return [grid(frame, formats | {"rmse": ("RMSE", ".4g"), "noise_sd": ("noise sd", ".4g")})]


def _paragraphs(texts: Mapping[str, str], analysis: Analysis) -> str:
    by_reason: dict[str, list[str]] = {}
    for part, reason in analysis.left_out.items():
        by_reason.setdefault(reason, []).append(part)
    left_out = " ".join(f"{', '.join(parts)} ({reason})." for reason, parts in by_reason.items())
    texts = {**texts, "Left out": left_out, "Tables": str(analysis.folder)}
    wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent=" " * 13, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(f"{title:<13}{text}") for title, text in texts.items() if text)


def headline(trace: BaseTrace) -> str:
    facts = [trace.provenance["model"]] if "model" in trace.provenance else []
    if (probe := trace.provenance.get("probe")) not in (None, "own"):
        facts.append(f"{probe} probes")
    facts.append(
        f"{len(trace.layers)} layers" + (f", {len(trace.classes):,} classes" if isinstance(trace, Trace) else "")
    )
    tested = len(trace.rows("test"))
    unlabelled = tested - len(trace.rows("test", labelled=True))
    return f"{', '.join(facts)}, {tested:,} test samples" + (f" ({unlabelled:,} unlabelled)" if unlabelled else "")


def summarise(trace: BaseTrace, analysis: Analysis) -> str:
    """One screen about one run."""
    parts = [f"{trace.path}: {headline(trace)}", *_layer_grid(analysis.tables)]
    if warning := chance_warning(trace):
        parts.insert(0, textwrap.fill(f"WARNING: {warning}", WIDTH))
    return "\n\n".join([*parts, _paragraphs(findings(analysis.tables), analysis)])


def chance_warnings(traces: Sequence[BaseTrace]) -> list[str]:
    """The warning of each run that is at chance. Among several runs, it starts with the run's name."""
    names = [f"{trace.path.name}: " if trace.path and len(traces) > 1 else "" for trace in traces]
    return [name + warning for name, trace in zip(names, traces, strict=True) if (warning := chance_warning(trace))]


def summarise_comparison(analysis: Analysis) -> str:
    parts, tables = [], analysis.tables
    if "compare_layers" in tables and has_values(tables["compare_layers"], "accuracy"):
        last = tables["compare_layers"].drop_duplicates("model", keep="last")
        columns = {"accuracy": "last layer's accuracy", "accuracy_sd": "sd", "ece": "ECE", "ece_sd": "sd"}
        parts.append(
            grid(last, {"model": ("model", "s"), "runs": ("runs", "d")} | {k: (v, ".2%") for k, v in columns.items()})
        )
    if "equal_cost" in tables:
        chosen = tables["equal_cost"].query("chosen").assign(spent=lambda rows: rows["macs"] / rows["small_macs"])
        formats = {"small_model": ("small, in full", "s"), "small_accuracy": ("accuracy", ".2%")}
        formats |= {"model": ("large, with exits", "s"), "policy": ("policy", "s"), "accuracy": ("accuracy", ".2%")}
        formats |= {"accuracy_sd": ("sd", ".2%"), "spent": ("of small's cost", ".1%")}
        parts.append(f"At the small model's cost, with policy and threshold chosen on `cal`:\n{grid(chosen, formats)}")
    front = {title: text for title, text in comparison_findings(tables).items() if title != "At equal cost"}
    return "\n\n".join([*parts, _paragraphs(front, analysis)])


def comparison_findings(tables: Tables) -> dict[str, str]:
    texts = {}
    if "held_out" in tables.get("compare_layers", ()) and tables["compare_layers"]["held_out"].nunique() > 1:
        texts["Samples"] = "The models were measured on different samples, so part of any gap is due to those."
    if "equal_cost" in tables:
        texts["At equal cost"] = " ".join(
            f"With exits, {row.model} has {row.accuracy:.1%}; {row.small_model} has {row.small_accuracy:.1%}."
            for row in tables["equal_cost"].query("chosen").itertuples()
        )
    if "compare_policies" in tables:
        front = tables["compare_policies"].query("pareto")["model"].value_counts()
        texts["Pareto front"] = ", ".join(f"{count} points from {model}" for model, count in front.items()) + "."
    return texts
