"""What the papers' methods find, each name explained where it first appears."""

from collections.abc import Iterator

from layerlens.report.results import Results
from layerlens.report.wording import capitalised, counted, in_words, level, percent
from layerlens.tables.measures import has_values

# The fall in probability, of those in the table `monotonicity`, that the words are about.
LARGE_FALL = 0.2
SET_NAMES = {
    "avcs": "confidence sequences (AVCS)",
    "raps": "conformal sets at each layer (RAPS)",
    "nested": "nested conformal sets",
    "bayes": "Bayesian intervals",
}


def _pcee(results: Results) -> Iterator[str]:
    policies = results.tables["policies"]
    if not has_values(policies, "accuracy"):
        return
    cuts = policies.query("policy == 'static'")["accuracy"]
    aimed = policies[(policies["policy"] == "pcee") & (policies["threshold"] <= cuts.iloc[-1])]
    if len(aimed) and len(cuts) > 1:
        yield "Performance-controlled early exiting lets a sample leave once its confidence implies a target accuracy."
        missed, tried = (~aimed["target_met"]).sum(), counted(len(aimed), "target")
        yield f"It promises nothing, and misses {missed} of the {tried} that {results.last_layer} meets."


def _anytime(results: Results) -> Iterator[str]:
    if len(results.trace.layers) == 1:
        return
    tables = results.tables
    last = tables["anytime"].drop_duplicates("method", keep="last").set_index("method")
    falls = tables["monotonicity"].query(f"drop == {LARGE_FALL}").set_index("method")["share"]
    yield f"{percent(last['overthinking']['softmax'])} of the samples are right at some layer but wrong at the last."
    yield f"The true class's probability falls by over {LARGE_FALL} with depth for {percent(falls['softmax'])}."
    if "product" in falls:
        yield (
            f"Multiplying all layers' outputs so far (`product`) makes that {percent(falls['product'])}, "
            f"at a final accuracy of {percent(last['accuracy']['product'])}."
        )


def _sets(results: Results) -> Iterator[str]:
    sets, is_deep = results.tables["sets"], len(results.trace.layers) > 1
    yield f"A set of answers should hold the truth for {level(sets['level'].iloc[0])} of the samples."
    methods = [(SET_NAMES[name], rows) for name, rows in sets.groupby("method", sort=False) if name in SET_NAMES]
    if has_values(sets, "coverage") and methods:
        size = "ending at size" if is_deep else "at a mean size of"
        found = "; ".join(
            f"{name} do for {percent(rows['coverage'].min())}, {size} {rows['size'].iloc[-1]:.3g}"
            for name, rows in methods
        )
        yield f"At their worst layer, {found}." if is_deep else f"{capitalised(found)}."


def _corruptions(results: Results) -> Iterator[str]:
    last = results.tables["robustness"].drop_duplicates(["corruption", "severity"], keep="last")
    changes = (
        f"{100 * row.accuracy_change:+.1f} points under {row.corruption} of severity {row.severity}"
        for row in last.itertuples()
    )
    yield f"The accuracy of {results.last_layer} changes by {in_words(changes)}."


# Each finding's heading, the table that it needs, and its sentences.
FINDINGS = (
    ("PCEE", "policies", _pcee),
    ("Overthinking", "anytime", _anytime),
    ("Prediction sets", "sets", _sets),
    ("Corrupted images", "robustness", _corruptions),
)


def paper_findings(results: Results) -> dict[str, str]:
    if results.is_at_chance:
        return {}
    found = {heading: " ".join(write(results)) for heading, table, write in FINDINGS if table in results.tables}
    return {heading: text for heading, text in found.items() if text}
