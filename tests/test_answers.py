"""The words of the summary and the report: each number is a saved table's, and noise is no finding."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.cli import app
from layerlens.report.answers import answers, next_steps
from layerlens.report.comparison import comparison_findings
from layerlens.report.papers import paper_findings
from layerlens.report.results import Results
from layerlens.report.slider import slider_for
from layerlens.report.summary import summarise
from layerlens.report.verdicts import class_losses, describe_plan
from layerlens.report.wording import percent
from layerlens.tables.saving import save_policy
from layerlens.trace.attachments import Baseline

COSTS = [1, 2, 4, 7, 10]
LAYERS, CLASSES = list("vwxyz"), list("abcdefg")


def saved_tables(run):
    return {file.stem: pd.read_parquet(file) for file in (run / "tables").glob("*.parquet")}


def said(results):
    return {answer.key: " ".join(answer.sentences) for answer in answers(results)}


def said_of(trace, *tables):
    return said(Results(trace, {name: getattr(ll.tables, name)(trace) for name in tables}, "run"))


def numbers(text):
    return re.findall(r"[-+]?\d+(?:[.,]\d+)*", text)


def points(row, *columns):
    """Each column in percentage points. One that ends in ± is followed by its interval."""
    ends = {False: [""], True: ["", "_low", "_high"]}
    return [f"{100 * row[name.rstrip('±') + end]:.1f}" for name in columns for end in ends[name.endswith("±")]]


def calibrated(random, samples, classes=4, layers=1):
    """Logits, and labels drawn from the last layer's own probabilities."""
    logits = 2 * random.normal(size=(layers, samples, classes))
    return logits, (logits[-1] + random.gumbel(size=(samples, classes))).argmax(axis=1)


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    """An overconfident model, whose class `c` is weak. It has no policy."""
    logits, labels = synthetic_logits(samples=3000)
    logits[:, labels == 2, 2] -= 2
    site = pd.DataFrame({"site": np.where(labels == 2, "north", "south")})
    trace = ll.Trace.from_logits(3 * logits, labels, cost=COSTS, layers=LAYERS, classes=CLASSES, metadata=site)
    trace = trace.save(tmp_path_factory.mktemp("answers"))
    analysis = ll.tables.analyze(trace, by="site")
    return Results(trace, saved_tables(trace.path), "run"), analysis


@pytest.fixture(scope="module")
def planned(analysed, tmp_path_factory):
    results, _ = analysed
    trace = results.trace.save(tmp_path_factory.mktemp("planned"))
    save_policy(ll.plan(trace, max_drop=0.05), trace)
    return Results(trace, {**results.tables, **saved_tables(trace.path)}, "run")


def test_the_summary_has_the_answers_from_the_saved_tables_in_order_and_then_a_command(analysed):
    results, analysis = analysed
    summary = " ".join(summarise(results.trace, analysis).replace(str(results.trace.path), "run").split())
    parts = [*said(results).values(), "Next layerlens plan run", *paper_findings(results).values()]
    places = [summary.index(part) for part in parts]
    assert places == sorted(places)


def test_each_number_on_calibration_is_the_last_layers(analysed):
    results, _ = analysed
    last, text = results.tables["layers"].iloc[-1], said(results)["calibration"]
    assert text.startswith("No: the full model is overconfident.")
    assert numbers(text) == [
        *points(last, "accuracy±", "confidence", "ece±", "ece_floor"),
        f"{last['temperature']:.3g}",
        *points(last, "ece_scaled±", "ece_scaled_floor"),
    ]


def test_each_number_on_decisions_is_the_tables(analysed):
    results, _ = analysed
    row = results.tables["decision_summary"].query("k == 2").iloc[0]
    assert numbers(said(results)["decisions"]) == [
        *points(row, "half_share±"),
        f"{row['half_layer']:.0f}",
        "3",
        *points(row, "never_stable±", "settled_wrong±", "changes_later±"),
    ]


def test_each_number_in_the_summarys_grid_is_the_tables(analysed):
    results, analysis = analysed
    rows = [line.split() for line in summarise(results.trace, analysis).splitlines() if re.match(r" +\d  [v-z] ", line)]
    table = results.tables["layers"].merge(results.tables["decision_layers"].query("k == 2"), on="layer")
    expected = [points(row, "cost", "accuracy", "confidence", "settled_cumulative") for _, row in table.iterrows()]
    assert [numbers(" ".join(row[2:])) for row in rows] == expected


def test_each_number_on_the_runs_policy_is_the_tables(planned):
    row, text = planned.tables["certified"].iloc[0], said(planned)["exits"]
    assert row["promise"] in text
    assert numbers(text.replace(row["promise"], "")) == [
        *points(1 - row[["planned_cost"]], "planned_cost"),
        *points(row, "accuracy±", "full_accuracy", "agreement±"),
    ]
    assert text in " ".join(describe_plan(planned.tables).split())


@pytest.mark.parametrize(("reached", "words"), [(0.8, None), (0.7998, "by chance"), (0.7, "clearly short")])
def test_the_verdict_says_when_the_test_samples_miss_the_promise(planned, reached, words):
    row = planned.tables["certified"].assign(
        goal="accuracy", target=0.8, accuracy=reached, accuracy_high=reached + 0.02
    )
    verdict = " ".join(describe_plan(planned.tables | {"certified": row}).split())
    assert words in verdict if words else "short of" not in verdict
    assert ("accuracy is 80.0%" in verdict) == (words is None)


def test_each_number_on_the_papers_methods_is_the_tables(analysed):
    tables = analysed[0].tables
    found = {heading: numbers(text) for heading, text in paper_findings(analysed[0]).items()}
    pcee = tables["policies"].query(f"policy == 'pcee' and threshold <= {tables['layers']['accuracy'].iloc[-1]}")
    assert found.pop("PCEE") == [str((pcee["accuracy"] < pcee["threshold"]).sum()), str(len(pcee))]
    last = tables["anytime"].query("layer == 4").set_index("method")
    falls = tables["monotonicity"].query("drop == 0.2").set_index("method")["share"]
    assert found.pop("Overthinking") == [
        *points(last.loc["softmax"], "overthinking"),
        "0.2",
        *points(falls, "softmax", "product"),
        *points(last.loc["product"], "accuracy"),
    ]
    sets = [tables["sets"].query(f"method == '{name}'") for name in ("avcs", "raps", "nested")]
    each = [(f"{100 * rows['coverage'].min():.1f}", f"{rows['size'].iloc[-1]:.3g}") for rows in sets]
    assert found == {"Prediction sets": ["95", *np.ravel(each)]}


def test_each_number_on_classes_samples_and_columns_is_the_tables(planned):
    tables, text = planned.tables, said(planned)["samples"]
    weakest = tables["decision_classes"].query("k == 2").set_index("class").loc["c"]
    losing = tables["certified_classes"].sort_values("change").iloc[0]
    by_site = tables["calibration_by"].query("layer == 4 and calibrator == 'none'").set_index("value")
    settling = tables["decisions_by"].query("k == 2").sort_values("never_stable")
    assert f"lowest in 'c' at {weakest['accuracy']:.1%}" in text
    assert numbers(text) == [
        *("1", "7", *points(weakest, "accuracy±")),
        *(f"{-100 * losing['change']:.1f}", str(losing["samples"])),
        str(tables["suspects"]["sample_id"].iloc[0]),
        *points(by_site.loc["north"], "accuracy±"),
        *points(by_site.loc["south"], "accuracy±"),
        *points(by_site.loc["north"], "ece±", "ece_floor"),
        *points(settling.iloc[0], "never_stable±"),
        *points(settling.iloc[1], "never_stable±"),
    ]


def test_a_class_is_named_as_losing_only_beyond_chance():
    def words(change):
        classes = pd.DataFrame({"label": range(10), "class": list("abcdefghij"), "change": -0.02, "samples": 100})
        policy = {"planned_cost": 0.5, "agreement": 0.95, "accuracy": 0.88, "full_accuracy": 0.9}
        classes.loc[3, "change"] = change
        classes["change_high"] = classes["change"] + 0.035
        return next(class_losses({"certified": pd.DataFrame([policy]), "certified_classes": classes}))

    assert words(-0.06).startswith("Exiting costs no class clearly more")
    assert words(-0.2).endswith("clearly more accuracy than others: 20.0 points in 'd' (100 samples).")


def test_without_a_policy_the_advice_is_certified_and_its_command_makes_it(analysed, tmp_path, monkeypatch):
    results, _ = analysed
    text, command = said(results)["exits"], next(iter(next_steps(results)))
    assert f"`{command}`" in text
    monkeypatch.chdir(tmp_path)
    results.trace.save("run")
    app(shlex.split(command)[1:], standalone_mode=False)
    made = pd.read_parquet("run/tables/certified.parquet").iloc[0]
    assert text.startswith(f"Exiting early saves {1 - made['cost']:.1%} of the full model's")
    assert made["promise"] in text
    assert f"accuracy is {made['accuracy']:.1%}" in text
    assert f"{made['full_accuracy']:.1%}" in text


def test_no_uncertified_policy_is_recommended_however_good_it_looks(analysed):
    results, _ = analysed
    targets = results.tables["targets"]
    uncertified = replace(results, tables=results.tables | {"targets": targets[targets["policy"] != "certified"]})
    assert said(uncertified)["exits"].startswith("None of the targets")
    assert ("plan" in str(next_steps(uncertified)), slider_for(uncertified)) == (False, None)


@pytest.mark.parametrize("change", [{"on": "product"}, {"provenance": {"why_uncut": "it branches"}}])
def test_nothing_is_recommended_that_plan_would_not_make(analysed, change):
    results, _ = analysed
    results = replace(results, **change) if "on" in change else replace(results, trace=replace(results.trace, **change))
    assert "saves" not in said(results)["exits"]
    assert ("plan" in str(next_steps(results)), slider_for(results)) == (False, None)


def test_each_stop_of_the_slider_is_a_certified_row_and_its_rivals(analysed):
    results, _ = analysed
    targets, stops = results.tables["targets"].set_index(["target", "policy"]), slider_for(results).stops
    certified = targets.xs("certified", level="policy")
    assert [stop.promise for stop in stops] == list(certified["promise"])
    for stop, target in zip(stops, certified.index, strict=True):
        rows = [targets.loc[target, policy] for policy in ("certified", "static", "confidence", "pcee")]
        shown = [(outcome.achieved, outcome.cost, outcome.is_miss) for outcome in stop.outcomes]
        assert shown == [(percent(r["accuracy"], target), f"{r['cost']:.1%}", not r["target_met"]) for r in rows]


def test_the_slider_starts_at_the_runs_policy_and_gives_a_target_one_result(analysed, planned):
    slider = slider_for(planned)
    own = slider.stops[slider.start]
    assert (own.promise, own.command) == (planned.tables["certified"]["promise"].item(), None)
    target = planned.tables["targets"].query("policy == 'certified'")["target"].iloc[1]
    policy = ll.plan(planned.trace, accuracy=target, seed=3)
    slider = slider_for(
        replace(planned, tables=planned.tables | {"certified": ll.tables.certified(planned.trace, policy)})
    )
    assert [stop.goal for stop in slider.stops] == [stop.goal for stop in slider_for(analysed[0]).stops]
    assert [stop.command is None for stop in slider.stops].index(True) == slider.start == 1


def test_a_miss_never_reads_as_its_target():
    assert (percent(0.5998, 0.6), percent(0.6002, 0.6), percent(0.599998, 0.6)) == ("59.98%", "60.0%", "59.9998%")


def test_samples_that_never_settle_are_counted_apart():
    """Of ten samples of class 0: five settle rightly, of which one changes later, two wrongly, and three never."""
    paths = [[0, 0, 0, 0]] * 4 + [[0, 0, 0, 1]] + [[1, 1, 1, 1]] * 2 + [[0, 1, 0, 1]] * 3
    trace = ll.Trace.from_logits(3 * np.eye(2)[np.transpose(paths)], np.zeros(10, int), split="test")
    text = re.sub(r" \(.*?\)", "", said_of(trace, "decision_summary", "decision_layers")["decisions"])
    assert text.startswith("70.0% of the samples settle by layer 0.")
    assert text.endswith(
        "30.0% never do. Of those that settle, 28.6% are wrong where they do, and 14.3% change their prediction later."
    )


def test_the_lean_is_the_models_and_not_its_worst_probes():
    logits, labels = calibrated(np.random.default_rng(0), 4000)
    trace = ll.Trace.from_logits(np.concatenate([logits / 10, logits * 2]), labels)
    text = said_of(trace, "layers")["calibration"]
    assert text.startswith("No: the full model is overconfident.")
    assert "Temperature scaling (dividing the logits by" in text
    under = ll.Trace.from_logits(np.concatenate([logits * 10, logits / 2]), labels)
    assert said_of(under, "layers")["calibration"].startswith("No: the full model is underconfident.")


def test_the_models_own_classifier_is_judged_where_the_last_layer_is_a_probe():
    logits, labels = calibrated(np.random.default_rng(0), 2000)
    trace = replace(ll.Trace.from_logits(logits, labels), baseline=Baseline(logits[0].argmax(1), np.full(2000, 0.99)))
    text = said_of(trace, "layers", "baseline")["calibration"]
    assert text.startswith("No: the full model is miscalibrated.")
    assert numbers(text) == points(ll.tables.baseline(trace).iloc[0], "accuracy±", "ece±", "ece_floor")


def test_noise_is_seldom_reported_as_miscalibration_or_as_weak_classes():
    random, miscalibrated, weak = np.random.default_rng(0), 0, 0
    for _ in range(20):
        trace = ll.Trace.from_logits(*calibrated(random, 1500, classes=50), split="test")
        found = said_of(trace, "layers", "decision_classes")
        miscalibrated += not found["calibration"].startswith("There is no sign, in 1,500 samples")
        weak += not found["samples"].startswith("No class is clearly")
    assert max(miscalibrated, weak) <= 3


def test_one_layer_without_logits_reads_well(tmp_path):
    logits, labels = calibrated(np.random.default_rng(0), 1000)
    trace = ll.Trace.from_predictions(logits[0].argmax(axis=1), np.full(1000, 0.99), labels).save(tmp_path)
    summary = " ".join(summarise(trace, ll.tables.analyze(trace)).split())
    for words in ("1 layer,", "overconfident", "(`isotonic`) fixes it", "only one layer", "nowhere to exit"):
        assert words in summary
    assert not re.search(r"\bnan\b|layerlens plan", summary)
    assert "overthinking; " in summary.partition("Left out")[2]
    assert "anytime_samples" not in summary


def test_one_layer_has_no_findings_about_depth(tmp_path):
    trace = ll.Trace.from_logits(*calibrated(np.random.default_rng(0), 1000)).save(tmp_path)
    found = paper_findings(Results(trace, ll.tables.analyze(trace).tables, "run"))
    assert list(found) == ["Prediction sets"]
    assert "layer," not in found["Prediction sets"]
    (drawn,) = ll.figures.regenerate(tmp_path, formats=["png"])
    assert {"frontier", "flips", "gating"} <= set(drawn.missing["several layers"])
    assert "model_reliability" in drawn.figures
    assert "PCEE" not in re.sub(r'base64,[^"]*', "", (drawn.folder / "report.html").read_text())


@pytest.mark.parametrize(
    ("made", "command"),
    [
        ({"model": "resnet18"}, ["layerlens bench run DATA"]),
        ({"model": "nets.py:build"}, ["layerlens bench run DATA --model nets.py:build"]),
        ({"model": "Net", "from_module": True}, []),
    ],
)
def test_bench_is_offered_in_a_form_that_runs(planned, made, command):
    trace = replace(planned.trace, provenance=made | {"weights": "0"})
    assert [step for step in next_steps(replace(planned, trace=trace)) if "bench" in step] == command


def test_a_run_at_chance_gets_no_advice(tmp_path):
    logits, labels = synthetic_logits()
    trace = ll.Trace.from_logits(logits, np.roll(labels, 1)).save(tmp_path)
    summary = " ".join(summarise(trace, ll.tables.analyze(trace)).split())
    assert "Nothing is certified while" in summary
    assert not re.search("fixes it|saves|layerlens plan", summary)


def test_tables_of_an_older_layerlens_are_not_misread(analysed):
    results, _ = analysed
    new = re.compile("settled_|half_|_floor|promise|accuracy_(low|high)")
    old = {name: frame.loc[:, [not new.search(key) for key in frame]] for name, frame in results.tables.items()}
    old = {name: old[name] for name in ("layers", "decision_summary", "decision_layers", "decision_classes", "targets")}
    assert set(said(replace(results, tables=old)).values()) == {""}


def test_each_number_on_a_regression_is_the_tables(tmp_path):
    trace = ll.load(shutil.copytree(Path(__file__).parent / "fixtures/v2/regression", tmp_path / "run"))
    ll.tables.analyze(trace)
    tables = saved_tables(trace.path)
    found, bayes = said(Results(trace, tables, "run")), tables["sets"].query("method == 'bayes'").iloc[-1]
    assert numbers(found["calibration"]) == ["95", *points(bayes, "coverage±"), f"{bayes['size']:.3g}"]
    assert found["decisions"].endswith(f"{tables['layers']['rmse'].iloc[-1]:.3g} at the last.")
    assert list(found) == ["calibration", "decisions"]


def test_each_number_on_several_runs_is_the_tables(tmp_path):
    runs = {
        name: ll.Trace.from_logits(logits[layers], labels, cost=cost).save(tmp_path / name)
        for logits, labels in [synthetic_logits()]
        for name, layers, cost in (("large", slice(None), COSTS), ("small", slice(2), [3, 6]))
    }
    ll.tables.compare(list(runs.values()))
    tables = saved_tables(tmp_path / "comparison")
    found = {heading: numbers(text) for heading, text in comparison_findings(tables).items()}
    last, pair = tables["compare_layers"].groupby("model").last(), tables["equal_cost"].query("chosen").iloc[0]
    assert found == {
        "Accuracy": points(last["accuracy"], "large", "small"),
        "At equal cost": [f"{100 * pair['macs'] / 6:.1f}", *points(pair, "accuracy", "small_accuracy")],
        "Pareto front": list(map(str, tables["compare_policies"].query("pareto")["model"].value_counts())),
    }
