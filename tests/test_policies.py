import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import layerlens as ll
from layerlens.analysis import Costs
from layerlens.analysis.policies import POLICIES, Calibration, neighbour_accuracy

COSTS = np.array([1, 2, 4, 7, 10]) / 10


def literal_rules(trace, threshold):
    cal, test = (trace.logits(split).astype(float) for split in ("cal", "test"))
    p, prediction = softmax(test, axis=2), test.argmax(axis=2)
    confidence, cal_confidence = p.max(axis=2), softmax(cal, axis=2).max(axis=2)
    right = cal.argmax(axis=2) == trace.labels[trace.rows("cal")]
    plain = list(map(literal.diagram, cal_confidence, right))
    smooth = [
        literal.diagram(c, literal.neighbour_accuracy(c, r, 150)) for c, r in zip(cal_confidence, right, strict=True)
    ]
    temperatures = np.array([fit.temperature for fit in trace.temperatures()])[:, None, None]
    scaled = softmax(test / temperatures, axis=2).max(axis=2)
    mixed = np.cumsum(p * COSTS[:, None, None], axis=0) / np.cumsum(COSTS)[:, None, None]

    def stable(e, i):
        return e >= 2 and len(set(prediction[e - 2 : e + 1, i])) == 1

    return {
        "confidence": (lambda e, i: confidence[e, i] >= threshold, prediction),
        "confidence-scaled": (lambda e, i: scaled[e, i] >= threshold, prediction),
        "entropy": (lambda e, i: 1 + (p[e, i] * np.log(p[e, i])).sum() / np.log(7) >= threshold, prediction),
        "pcee": (lambda e, i: plain[e].get(literal.bin_of(confidence[e, i], 50), -1) >= threshold, prediction),
        "pcee-ws": (lambda e, i: smooth[e].get(literal.bin_of(confidence[e, i], 50), -1) >= threshold, prediction),
        "ensemble": (lambda e, i: mixed[e, i].max() >= threshold, mixed.argmax(axis=2)),
        "stability": (stable, prediction),
        "hybrid": (lambda e, i: stable(e, i) and confidence[e, i] >= threshold, prediction),
        "oracle": (lambda e, i: prediction[e, i] == prediction[-1, i], prediction),
    }


@pytest.mark.parametrize("threshold", [0.0, 0.5, 0.73, 1.0])
def test_tables_follow_the_rules_sample_by_sample(trace, threshold):
    table, shares, labels = (ll.tables.policies(trace), ll.tables.exits(trace), trace.labels[trace.rows("test")])
    for name, (leaves, prediction) in literal_rules(trace, threshold).items():
        exits = literal.exits(leaves, 5, len(labels))
        chosen = f"policy == '{name}' and (threshold == {threshold} or threshold.isna())"
        accuracy = (prediction[exits, np.arange(len(labels))] == labels).mean()
        (row,) = table.query(chosen)[["accuracy", "mean_layers", "cost"]].to_numpy()
        assert row == pytest.approx([accuracy, exits.mean() + 1, COSTS[exits].mean()]), name
        assert shares.query(chosen)["share"].to_numpy() == pytest.approx(np.bincount(exits, minlength=5) / len(labels))


@pytest.mark.parametrize("name", [name for name, kind in POLICIES.items() if kind.deployable])
def test_later_layers_never_change_an_earlier_score(trace, name):
    readings = trace.readings("test")
    for rule in POLICIES[name].fit(Calibration(trace.readings("cal"), 7)):
        for depth in range(1, 5):
            np.testing.assert_array_equal(rule.score(readings.select(np.s_[:depth])), rule.score(readings)[:depth])


@given(st.integers(0, 2**16), st.integers(1, 70))
def test_smoothing_takes_the_nearest_samples(seed, count):
    random = np.random.default_rng(seed)
    confidence, correct = random.random(50), random.random(50) < 0.5
    assert neighbour_accuracy(confidence, correct, count) == pytest.approx(
        literal.neighbour_accuracy(confidence, correct, count)
    )


def test_budgeted_releases_geometric_shares_of_the_calibration_samples(trace):
    readings = trace.readings("cal")
    rules = {rule.setting: rule for rule in POLICIES["budgeted"].fit(Calibration(readings, 7))}
    assert len(rules) == 39
    for q in (0.5, 1.0, 1.95):
        wanted = 300 * q ** np.arange(5) / (q ** np.arange(5)).sum()
        assert np.bincount(rules[q].exits(readings))[:-1].tolist() == np.floor(wanted + 1e-9)[:-1].tolist()


def test_a_plain_cut_pays_for_one_head_and_a_policy_for_all_on_the_way(trace):
    from dataclasses import replace

    table = ll.tables.policies(replace(trace, costs=Costs((10,) * 5, (1,) * 5, 51, "MACs")))
    assert (table.query("policy == 'static'")["macs"]).tolist() == pytest.approx([11, 21, 31, 41, 51])
    assert table.query("policy == 'confidence' and threshold == 1")["macs"].item() == pytest.approx(55)


def test_pcee_can_miss_its_target_and_is_marked():
    # Exit 0 takes half of the samples at accuracy 0.8. Exit 1 has 0.8 overall, but 0.6 on those that reach it.
    right = np.array([[1] * 8 + [0] * 12, [1] * 16 + [0] * 4, [0] * 20])
    gap = np.array([[3.0] * 10 + [0.5] * 10, [2.0] * 20, [2.0] * 20])
    logits = np.tile(np.stack([gap * (2 * right - 1), 0 * gap], axis=2), (1, 2, 1))
    trace = ll.Trace.from_logits(logits, [0] * 40, split=["cal"] * 20 + ["test"] * 20)
    row = ll.tables.policies(trace, policy="pcee").query("threshold == 0.8").iloc[0]
    assert (row["accuracy"], row["target_met"]) == (pytest.approx(0.7), False)


def test_operating_points_are_chosen_without_the_test_split(arrays, trace):
    logits, labels = arrays
    other = ll.Trace.from_logits(logits, np.where(trace.split == "test", 0, labels), cost=COSTS)
    chosen = ["policy", "threshold", "setting"]
    assert ll.tables.operating_points(other)[chosen].equals(ll.tables.operating_points(trace)[chosen])


def test_differences_between_policies_are_paired(trace):
    table = ll.tables.policy_differences(trace, policy=["confidence", "hybrid"], threshold=0.7)
    readings, labels = trace.readings("test"), trace.labels[trace.rows("test")]
    one, other = (trace.rules(name)[0].exits(readings, 0.7) for name in ("confidence", "hybrid"))
    right = [readings.prediction[exits, np.arange(300)] == labels for exits in (one, other)]
    resamples = np.random.default_rng(0).integers(300, size=(4000, 300))
    for name, each in {"accuracy": 1.0 * right[0] - right[1], "cost": COSTS[one] - COSTS[other]}.items():
        forth, back = table.filter(like=f"{name}_difference").to_numpy()
        low, high = np.percentile(each[resamples].mean(axis=1), [2.5, 97.5])
        assert forth[0] == pytest.approx(each.mean())
        assert forth[1:] == pytest.approx([low, high], abs=0.08 * (high - low))
        assert back == pytest.approx(-forth[[0, 2, 1]])


def test_policies_are_compared_by_agreement_without_labels(arrays):
    trace = ll.Trace.from_logits(arrays[0])
    points = ll.tables.operating_points(trace).set_index("policy")["agreement"]
    table = ll.tables.policy_differences(trace)
    assert table["accuracy_difference"].isna().all()
    assert table["agreement_difference"].tolist() == pytest.approx(
        table["policy"].map(points) - table["against"].map(points)
    )
