"""What would exiting early save, and with what promise? Only what is certified is recommended."""

from collections.abc import Iterator

import pandas as pd

from layerlens.planning.goals import ACCURACY
from layerlens.report.results import Results
from layerlens.report.verdicts import ONE_SOURCE, WORTHWHILE, certificate, on_test, saving
from layerlens.report.wording import level, percent
from layerlens.tables.measures import has_values
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.full_model import FULL_MODEL


def certified_targets(results: Results) -> list[pd.Series]:
    """The certified rows of `targets` that `plan` can make again, from the lowest target to the highest."""
    targets = results.tables.get("targets", pd.DataFrame())
    if "promise" not in targets or _obstacle(results):
        return []
    rows = targets[targets["policy"] == CERTIFIED].sort_values("target")
    return [row for _, row in rows.assign(goal=rows["measure"]).iterrows()]


def recommended(results: Results) -> pd.Series | None:
    """For a run with no policy: the highest certified target whose saving is worth having."""
    worthwhile = [row for row in certified_targets(results) if row["cost"] <= 1 - WORTHWHILE]
    return worthwhile[-1] if worthwhile else None


def plan_command(results: Results, row: pd.Series) -> str:
    """The command that makes a certified row of `targets` the run's policy. Those rows are not planned on time."""
    options = [f"--{row['measure']} {row['target']:g}"]
    if results.trace.times:
        options.append("--cost macs")
    if pd.notna(row.get("seed")) and row["seed"]:
        options.append(f"--seed {row['seed']:.0f}")
    return results.command("plan", *options)


def without_exits(results: Results) -> tuple[str, float] | None:
    """What exits are measured against, and its accuracy."""
    if "baseline" in results.tables:
        return FULL_MODEL, results.tables["baseline"][ACCURACY].iloc[0]
    if has_values(policies := results.tables.get("policies", pd.DataFrame()), ACCURACY):
        return results.last_layer, policies.query("policy == 'static'")[ACCURACY].iloc[-1]
    return None


def _obstacle(results: Results) -> str | None:
    trace = results.trace
    if results.is_at_chance:
        return "Nothing is certified while the model is at chance."
    if results.on:
        return f"`layerlens plan` certifies the model as it is, so nothing is recommended under `{results.on}`."
    if trace.provenance.get("why_uncut"):
        return "This model cannot exit early, as it cannot be cut into stages. `layerlens plan` gives the reason."
    if len(trace.layers) == 1:
        return "With only one layer, there is nowhere to exit early."
    if not len(trace.rows("cal")):
        return "Nothing is certified: that takes calibration samples, and the run has none."
    return None


def what_exits_save(results: Results) -> Iterator[str]:
    tables = results.tables
    if "certified" in tables and not results.is_at_chance:
        yield from certificate(tables)
    elif "policies" in tables and (obstacle := _obstacle(results)):
        yield obstacle
    elif (row := recommended(results)) is not None:
        yield from _offer(results, row)
    elif "promise" in tables.get("targets", ()):
        yield f"None of the targets that were tried has a certified policy that saves over {level(WORTHWHILE)}."
        yield "More calibration samples certify more, and `layerlens extract --probe strong` fits better exits."


def _offer(results: Results, row: pd.Series) -> Iterator[str]:
    yield saving(row["cost"], results.trace.costs.unit)
    yield row["promise"]
    yield from on_test(row.drop("agreement") if row["measure"] == ACCURACY else row)
    if row["measure"] == ACCURACY and (reference := without_exits(results)):
        yield f"Without exits, {reference[0]} has {percent(reference[1])}."
    yield f"`{plan_command(results, row)}` makes this policy, and `--max-drop` or `--budget` sets another goal."
    if results.trace.provenance.get("cal_from_one_source"):
        yield ONE_SOURCE
