"""Groups, copies, metadata and subsets of a trace."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.trace.attachments import Baseline, Posterior


def outputs(samples=400, layers=4, classes=5):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=samples)
    return (rng.normal(size=(layers, samples, classes)) + 2 * np.eye(classes)[labels]).astype(np.float32), labels


def sides(trace, keys):
    return pd.Series(trace.split).groupby(keys).nunique().max()


def test_groups_and_metadata_come_back_from_the_run(tmp_path):
    logits, labels = outputs()
    frame = pd.DataFrame({"label": ["=a", "b", None, "c"] * 100, "age": np.arange(400.0)}, index=np.arange(400)[::-1])
    frame["visits"] = pd.array([2**60 + 1, None] * 200, "Int64")
    frame["band"] = pd.cut(frame["age"], [-1, 100, 400])
    frame["day"] = pd.date_range("2020-01-01", periods=400)
    patients = [f"{row // 10:03}" for row in range(400)]
    trace = ll.Trace.from_logits(logits, labels, groups=patients, metadata=frame)
    saved = trace.save(tmp_path)
    assert saved.groups.tolist() == patients
    assert sides(saved, saved.groups) == 1
    assert len(saved.rows("cal")) == 200
    assert np.array_equal(saved.units(), np.arange(400) // 10)
    assert np.array_equal(saved.labels, labels)
    pd.testing.assert_frame_equal(saved.metadata, trace.metadata)
    assert saved.metadata.iloc[0, :4].tolist() == ["=a", 0, 2**60 + 1, "(-1, 100]"]
    assert saved.save(tmp_path / "again").id == saved.id
    with pytest.raises(ll.LayerlensError, match="already holds"):
        ll.Trace.from_logits(logits, labels, groups=patients, metadata=frame.assign(age=1)).save(tmp_path)


def test_the_split_of_groups_does_not_depend_on_the_order_of_rows():
    logits, labels = outputs()
    ids, order = np.arange(400), np.random.default_rng(1).permutation(400)
    first = ll.Trace.from_logits(logits, labels, groups=ids // 7)
    second = ll.Trace.from_logits(logits[:, order], labels[order], ids=order, groups="g", metadata={"g": order // 7})
    assert np.array_equal(first.split[order], second.split)


def test_metadata_that_is_indexed_by_id_follows_the_ids():
    logits, labels = outputs(samples=6)
    frame = pd.DataFrame({"name": list("fedcba")}, index=list("fedcba"))
    trace = ll.Trace.from_logits(logits, labels, ids=list("abcdef"), metadata=frame)
    assert trace.metadata["name"].tolist() == list("abcdef")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groups": [1, 2]}, "400 values"),
        ({"groups": ["a", None] * 200}, "Sample 1 has no group"),
        ({"groups": np.zeros(400)}, "one group"),
        ({"metadata": {"site": [1, 2]}}, "`site` to hold 400"),
        ({"metadata": np.zeros(400)}, "DataFrame"),
        ({"metadata": {"site": np.zeros(400)}, "groups": "ward"}, "Choose from: site"),
    ],
)
def test_unusable_groups_and_metadata_are_refused(given, message):
    with pytest.raises(ll.LayerlensError, match=message):
        ll.Trace.from_logits(*outputs(), **given)


def test_a_group_that_the_given_split_divides_is_named(capsys):
    ll.Trace.from_logits(*outputs(), split=["cal"] * 205 + ["test"] * 195, groups=np.arange(400) // 10)
    assert "1 such groups, among them 20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layers", "classes", "dtype"), [(4, 5, np.float32), (4, 5, np.float16), (2, 2, np.float32), (1, 10, np.float64)]
)
def test_rows_with_equal_logits_are_one_unit(layers, classes, dtype, tmp_path):
    logits, labels = outputs(400, layers, classes)
    source = np.random.default_rng(1).permutation(np.arange(4000) % 400)
    trace = ll.Trace.from_logits(logits[:, source].astype(dtype), labels[source])
    expected = pd.factorize(source)[0]
    unexamined = replace(trace, copies=None).save(tmp_path / "old")
    for each in (trace, trace.save(tmp_path / "new"), unexamined, trace.scaled()):
        assert np.array_equal(each.units(), expected)
    assert sides(trace, source) == 1
    assert unexamined.id == ll.load(tmp_path / "new").id


def test_equal_confidences_and_groups_join_up():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, (3, 300))
    confidence[:, 299] = confidence[:, 0]
    trace = ll.Trace.from_predictions(np.ones((3, 300), int), confidence, groups=np.arange(300) // 2)
    assert np.array_equal(trace.units(), np.arange(300) // 2 % 149)


def test_rows_that_differ_in_one_early_logit_are_not_copies():
    logits, labels = outputs()
    logits[:, 1], labels[1] = logits[:, 0], labels[0]
    logits[0, 1, 0] += 1
    assert len(set(ll.Trace.from_logits(logits, labels).units())) == 400


@pytest.mark.parametrize("kind", ["whole", "decimals", "votes", "leaves", "saturated", "one number"])
@pytest.mark.parametrize("samples", [300, 5000])
def test_outputs_that_tie_by_chance_are_not_copies(kind, samples):
    logits, labels = outputs(samples, 2, 2)
    probabilities = 1 / (1 + np.exp(logits[..., ::-1] - logits))
    if kind == "saturated":
        probabilities[:, ::3] = np.eye(2)[labels[::3]]
        probabilities[0, 1::30] = np.eye(2)[labels[1::30]]
    values = {
        "whole": logits.round(),
        "decimals": probabilities.round(2),
        "votes": np.eye(2)[logits.argmax(-1)],
        "leaves": logits[:, np.arange(samples) % 40],
        "saturated": probabilities,
        "one number": logits[:1, :, :1].round(3),
    }[kind]
    trace = ll.Trace.from_logits(values, labels, probabilities=kind in ("decimals", "votes", "saturated"))
    assert np.array_equal(trace.units(), np.arange(samples))


def test_a_subset_equals_the_trace_of_those_samples(tmp_path):
    logits, labels = outputs(5000)
    rng = np.random.default_rng(2)
    posterior = Posterior(rng.random((4, 5000), np.float32), rng.random((4, 5, 5), np.float32))
    whole = ll.Trace.from_logits(logits, labels, groups=np.arange(5000) // 2, metadata={"row": np.arange(5000)})
    whole = replace(whole, baseline=Baseline(labels, np.ones(5000)), posterior=lambda: posterior).save(tmp_path / "a")
    mask = (whole.metadata["row"] % 3 == 0) & (whole.metadata["row"] > 4200)
    rows = np.flatnonzero(mask)
    direct = ll.Trace.from_logits(logits[:, rows], labels[rows], whole.split[rows], ids=rows)
    direct = replace(direct, baseline=Baseline(labels[rows], np.ones(len(rows))))
    for part in (whole.subset(mask), whole.subset(mask).save(tmp_path / "b")):
        assert np.array_equal(part.logits(), logits[:, rows])
        assert np.array_equal(part.metadata["row"], rows)
        assert np.array_equal(part.groups, rows // 2)
        assert np.array_equal(part.baseline.prediction, labels[rows])
        np.testing.assert_allclose(part.laplace().logits(), whole.laplace().logits()[:, rows], atol=1e-5)
        pd.testing.assert_frame_equal(ll.tables.layers(part), ll.tables.layers(direct), atol=1e-5)
    np.testing.assert_allclose(whole.scaled().subset(mask).logits(), whole.scaled().logits()[:, rows])
    for wrong, message in ((rows, "5000 values"), (mask * 1, "True or False"), (mask & False, "no sample")):
        with pytest.raises(ll.LayerlensError, match=message):
            whole.subset(wrong)


def test_the_costs_of_one_trace_serve_another():
    logits, labels = outputs()
    first = ll.Trace.from_logits(logits, labels, cost=[1, 2, 4, 8])
    assert ll.Trace.from_logits(logits, labels, cost=first.costs).relative_costs().tolist() == [0.125, 0.25, 0.5, 1]
    with pytest.raises(ll.LayerlensError, match="costs of 3 layers"):
        ll.Trace.from_logits(logits[:3], labels, cost=first.costs)


def test_a_certified_policys_intervals_count_each_group_once():
    logits, labels = synthetic_logits(samples=1200)
    split = np.where(np.arange(1200) % 2, "cal", "test")
    found = []
    for repeats in (1, 9):
        rows = np.repeat(np.arange(1200), repeats)
        trace = ll.Trace.from_logits(logits[:, rows], labels[rows], split=split[rows], groups=rows)
        policy = ll.plan(trace, agreement=0.8)
        found.append((ll.tables.certified(trace, policy), ll.tables.certified_classes(trace, policy)))
    for name, table in (("accuracy", 0), ("agreement", 0), ("change", 1)):
        once, repeated = ((each[table][f"{name}_high"] - each[table][f"{name}_low"]).mean() for each in found)
        assert repeated == pytest.approx(once, rel=0.15)


def test_the_change_in_each_class_is_that_of_exits_by(tmp_path):
    logits, labels = synthetic_logits(samples=2000)
    labels = np.where((labels == 1) | (np.arange(2000) % 7 == 0), -1, labels)
    trace = ll.Trace.from_logits(logits, labels, groups=np.arange(2000) // 2).save(tmp_path)
    ll.plan(trace, agreement=0.8).save(tmp_path)
    ours = ll.tables.certified_classes(trace).drop_duplicates("class").set_index("class")
    theirs = ll.tables.exits_by(trace, "class", policy="certified").set_index("value").loc[ours.index]
    columns = ["samples", "change", "change_low", "change_high"]
    np.testing.assert_allclose(ours[columns], theirs[columns])
    assert ours["change"].any()
