"""Is the model calibrated, which way does it lean, and what fixes it?"""

from collections.abc import Iterator

import pandas as pd

from layerlens.report.results import Results, Tables
from layerlens.report.wording import capitalised, counted, in_words, level, percent, share
from layerlens.tables.measures import has_values
from layerlens.trace import Trace
from layerlens.trace.full_model import full_model_words, with_classifier

ECE = "The expected calibration error (ECE), the mean gap between confidence and accuracy, is"
NONE, TEMPERATURE = "none", "temperature"
CALIBRATOR_NAMES = {
    TEMPERATURE: "temperature scaling",
    "vector": "a scale and a bias per class (`vector`)",
    "isotonic": "a rising curve on the confidence (`isotonic`)",
}


def _exceeds_noise(row: pd.Series) -> bool:
    return bool(row["ece"] > row["ece_floor"])


def _against_noise(row: pd.Series) -> str:
    return f"{share(row, 'ece')}, where noise alone gives up to {percent(row['ece_floor'])}"


def _at_last_layer(tables: Tables) -> dict[str, pd.Series]:
    """The last layer's row for each calibrator that was measured, the simplest first."""
    rows = {}
    if has_values(layers := tables.get("layers", pd.DataFrame()), "ece_floor"):
        rows[NONE] = last = layers.iloc[-1]
        if pd.notna(last["ece_scaled"]):
            rows[TEMPERATURE] = last.filter(like="ece_scaled").rename(lambda name: name.replace("_scaled", ""))
    if "calibration" in tables:
        for _, row in tables["calibration"].drop_duplicates("calibrator", keep="last").iterrows():
            rows.setdefault(row["calibrator"], row)
    return rows


def _verdict(row: pd.Series, subject: str) -> Iterator[str]:
    if not _exceeds_noise(row):
        yield f"There is no sign, in {counted(row['samples'], 'sample')}, that {subject} is miscalibrated."
    elif row.get("confidence", 0) > row["accuracy_high"]:
        yield f"No: {subject} is overconfident."
    elif row.get("confidence", 1) < row["accuracy_low"]:
        yield f"No: {subject} is underconfident."
    else:
        yield f"No: {subject} is miscalibrated" + (", with no clear lean either way." if "confidence" in row else ".")
    confidence = f", and its mean confidence {percent(row['confidence'])}" if "confidence" in row else ""
    yield f"Its accuracy is {share(row, 'accuracy')}{confidence}."


def _fixes(results: Results, rows: dict[str, pd.Series]) -> Iterator[str]:
    if not len(results.trace.rows("cal", labelled=True)):
        yield "No fix was tried: that takes labelled calibration samples."
        return
    fixes = {name: row for name, row in rows.items() if name != NONE}
    names = {name: CALIBRATOR_NAMES.get(name, f"`{name}`") for name in fixes}
    if TEMPERATURE in fixes and has_values(layers := results.tables.get("layers", pd.DataFrame()), "temperature"):
        names[TEMPERATURE] += f" (dividing the logits by {layers['temperature'].iloc[-1]:.3g})"
        if layers["temperature_at_bound"].iloc[-1]:
            yield "The temperature's fit ended at its bound, so do not rely on it."
            del fixes[TEMPERATURE]
    better = [name for name, row in fixes.items() if row["ece"] < rows[NONE]["ece_low"]]
    cures = [name for name in better if not _exceeds_noise(fixes[name])]
    if cures:
        yield f"{capitalised(names[cures[0]])} fixes it: the ECE falls to {_against_noise(fixes[cures[0]])}."
        return
    if better:
        best = min(better, key=lambda name: fixes[name]["ece"])
        yield f"{capitalised(names[best])} fixes a part: the ECE falls to {_against_noise(fixes[best])}."
    elif _exceeds_noise(rows[NONE]) and (quiet := [name for name, row in fixes.items() if not _exceeds_noise(row)]):
        yield f"With {names[quiet[0]]}, no miscalibration shows any more: the ECE is {_against_noise(fixes[quiet[0]])}."
    elif fixes:
        tried = in_words(f"{share(row, 'ece')} with {names[name]}" for name, row in fixes.items())
        yield f"No fix clearly helps: the ECE is {tried}."
    if "calibration" not in results.tables:
        command = results.command("analyze", "--only calibrators", *results.on_option)
        yield f"`{command}` tries every fix that applies."


def is_it_calibrated(results: Results) -> Iterator[str]:
    trace, tables = results.trace, results.tables
    assert isinstance(trace, Trace)
    if not results.has_labels and "layers" in tables:
        yield "That cannot be measured without labels."
        yield f"The mean confidence of {results.last_layer} is {percent(tables['layers']['confidence'].iloc[-1])}."
        yield "Labels for a few hundred of the held-out samples would show whether to believe it."
    if NONE not in (rows := _at_last_layer(tables)):
        return
    last, ends_in_probe = rows[NONE], with_classifier(trace) is not trace
    if ends_in_probe and not results.on and has_values(tables.get("baseline", pd.DataFrame()), "ece_floor"):
        yield from _verdict(own := tables["baseline"].iloc[0], full_model_words(trace))
        yield f"{ECE} {_against_noise(own)}."
        if _exceeds_noise(own):
            yield "A fix needs the full model's logits, which `layerlens extract --probe linear` keeps."
        return
    yield from _verdict(last, results.last_layer)
    yield f"{ECE} {_against_noise(last)}."
    if results.is_at_chance:
        yield "Calibrating is of no use while the model is at chance."
    elif _exceeds_noise(last):
        yield from _fixes(results, rows)


def do_intervals_hold(results: Results) -> Iterator[str]:
    """The same question, for regression."""
    sets = results.tables.get("sets", pd.DataFrame())
    if not has_values(sets, "coverage"):
        return
    last = sets.drop_duplicates("method", keep="last").set_index("method")
    kinds = {"bayes": "The last layer's own Bayesian intervals", "nested": "Intervals fitted on calibration samples"}
    for method, subject in kinds.items():
        if method in last.index:
            row = last.loc[method]
            verdict = "fall short" if row.get("coverage_high", 1) < row["level"] else "show no clear shortfall"
            yield f"{subject} {verdict}."
            yield f"Asked to hold {level(row['level'])} of the targets, they hold {share(row, 'coverage')},"
            yield f"at a mean width of {row['size']:.3g}."
