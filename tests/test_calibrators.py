import numpy as np
import pandas as pd
import pytest
from samples import synthetic_logits
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.isotonic import IsotonicRegression

import layerlens as ll
from layerlens import LayerlensError, analysis
from layerlens.analysis.calibrators import CALIBRATORS, calibrator
from layerlens.trace import predictors

BUILT_IN = ["temperature", "vector", "isotonic"]


@pytest.fixture(autouse=True)
def _forget_calibrators():
    yield
    for name in set(CALIBRATORS) - set(BUILT_IN):
        del CALIBRATORS[name]


def calibrated_logits(samples, classes, seed=0, spread=2):
    random = np.random.default_rng(seed)
    logits = random.normal(0, spread, (samples, classes))
    return logits.astype(np.float32), (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def nll(logits, labels):
    return -log_softmax(np.asarray(logits, float), axis=1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("classes", [2, 5])
def test_vector_scaling_without_its_prior_has_the_least_nll(classes):
    logits, labels = calibrated_logits(500, classes)
    logits = logits * np.linspace(0.5, 3, classes) + np.linspace(20, 24, classes)
    least = minimize(lambda p: nll((logits - 20) * p[:classes] + p[classes:], labels), np.ones(2 * classes)).fun
    assert nll(analysis.fit_vector_scaling(logits, labels, shrink=False)(logits), labels) == pytest.approx(
        least, abs=1e-4
    )


def test_vector_scaling_undoes_what_a_temperature_cannot():
    logits, labels = calibrated_logits(6000, 10)
    bent = logits * np.linspace(0.5, 3, 10) + np.linspace(2, -2, 10)
    fitted, temperature = (fit(bent[:3000], labels[:3000]) for fit in map(CALIBRATORS.get, ("vector", "temperature")))
    truth = nll(logits[3000:], labels[3000:])
    assert nll(fitted(bent[3000:]), labels[3000:]) < truth + 0.01 < nll(temperature(bent[3000:]), labels[3000:]) - 0.1


def test_vector_scaling_does_not_overfit_many_classes():
    logits, labels = calibrated_logits(2000, 300)
    seen, new = (2 * logits[:1000], labels[:1000]), (2 * logits[1000:], labels[1000:])
    shrunk, free, temperature = (
        nll(fitted(new[0]), new[1])
        for fitted in (
            analysis.fit_vector_scaling(*seen),
            analysis.fit_vector_scaling(*seen, shrink=False),
            analysis.fit_temperature(*seen),
        )
    )
    assert shrunk < temperature + 0.01 < free - 0.2


@pytest.mark.parametrize(("classes", "decimals"), [(2, 0), (4, 6), (60, 6)])
def test_isotonic_gives_scikit_learns_confidence_and_keeps_the_order_of_classes(classes, decimals):
    logits, labels = calibrated_logits(1200, classes)
    logits = logits.round(0) if decimals == 0 else 3 * logits
    prediction, confidence = analysis.top_label(logits)
    confidence = confidence.round(6) if decimals == 0 else confidence
    peer = IsotonicRegression(y_min=1 / classes, y_max=601 / 602, out_of_bounds="clip")
    peer.fit(confidence[:600], (prediction == labels)[:600])
    new = np.exp(analysis.fit_isotonic(logits[:600], labels[:600])(logits), dtype=float)
    np.testing.assert_allclose(new.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(new.argmax(axis=1), prediction)
    np.testing.assert_allclose(new.max(axis=1), peer.predict(confidence), atol=1e-3)
    ordered = np.take_along_axis(new, np.argsort(-logits, axis=1, kind="stable"), axis=1)
    assert (np.diff(ordered) <= 1e-7).all()


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("case", ["masked", "all right", "all wrong", "one sample", "constant", "huge", "absent class"])
def test_calibrators_survive_awkward_samples(name, case):
    logits, labels = calibrated_logits(80, 4)
    masked = np.where((np.arange(80)[:, None] % 4 < np.arange(4)), -np.inf, logits)
    logits, labels = {
        "masked": (masked, labels),
        "all right": (masked, masked.argmax(axis=1)),
        "all wrong": (logits, logits.argmin(axis=1)),
        "one sample": (logits[:1], labels[:1]),
        "constant": (0 * logits, labels),
        "huge": (1e4 * logits, labels),
        "absent class": (np.where(np.arange(4) == 3, -np.inf, logits), labels % 3),
    }[case]
    probabilities = softmax(CALIBRATORS[name](logits, labels)(logits), axis=1)
    assert np.isfinite(probabilities).all()
    assert name == "isotonic" or not probabilities[np.isinf(logits)].any()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_trace_is_calibrated_on_its_labelled_cal_samples_alone(name, arrays, monkeypatch):
    monkeypatch.setattr(predictors, "GATHERED_VALUES", 4000)
    logits, labels = arrays
    trace = ll.Trace.from_logits(logits, np.where(np.arange(600) % 9, labels, -1))
    cal, fitted, calibrated = trace.rows("cal", labelled=True), trace.calibrator(name), trace.calibrated(name)
    expected = [CALIBRATORS[name](layer[cal], labels[cal])(layer) for layer in logits]
    for result in (fitted(logits), calibrated.logits(), [fitted(z, layer=at) for at, z in enumerate(logits)]):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(calibrated.pointwise(logits[:2], None), calibrated.logits()[:2])
    assert calibrated.provenance["transforms"] == ["scaled" if name == "temperature" else name]
    assert [each.is_fitted_on_cal for each in (calibrated.caching(), trace.caching(), trace)] == [True, False, False]


@pytest.mark.parametrize(("shape", "layer"), [((4, 9, 7), None), ((9, 7), None), ((9, 6), 0), ((9, 7), 5), ((7,), 0)])
def test_a_fitted_calibrator_refuses_other_logits(trace, shape, layer):
    with pytest.raises(LayerlensError, match=r"Expected logits of shape|no layer 5"):
        trace.calibrator("isotonic")(np.zeros(shape), layer)


def test_a_calibrator_that_is_defined_anew_gives_new_results_everywhere(trace, arrays, tmp_path):
    saved, before = trace.save(tmp_path), arrays[0].copy()
    for divisor in (2, 5):

        @calibrator("my-own")
        def _(logits, labels, divisor=divisor):
            logits[:] = 0
            return lambda z: np.divide(z, divisor, out=z)

        expected = ll.tables.layers(ll.Trace.from_logits(before / divisor, arrays[1]))["nll"]
        for each in (trace, saved):
            np.testing.assert_allclose(ll.tables.calibration(each).query("calibrator == 'my-own'")["nll"], expected)
        ll.tables.analyze(saved, only="calibration", on="my-own")
        np.testing.assert_allclose(pd.read_parquet(tmp_path / "tables/my-own/layers.parquet")["nll"], expected)
    np.testing.assert_array_equal(arrays[0], before)


@pytest.mark.parametrize(
    ("fitted", "message"),
    [
        (lambda z: softmax(z, axis=1), "returns probabilities"),
        (lambda z: z.max(axis=1), "into shape"),
        (lambda z: z * np.nan, "NaN"),
        (1.5, "must return a function"),
    ],
)
def test_a_calibrator_must_give_logits(trace, fitted, message):
    calibrator("mine")(lambda logits, labels: fitted)
    with pytest.raises(LayerlensError, match=f"`mine`.*{message}"):
        trace.calibrated("mine")


@pytest.mark.parametrize("name", ["none", "scaled", "Vector", "product", "../up", "", print])
def test_a_calibrator_needs_a_name_of_its_own(name):
    with pytest.raises(LayerlensError, match="name"):
        calibrator(name)


def expected_row(logits, labels):
    prediction, confidence = analysis.top_label(logits)
    right = prediction == labels
    return {
        "samples": len(labels),
        "accuracy": right.mean(),
        "ece": analysis.ece(confidence, right),
        "ece_debiased": analysis.debiased_ece(confidence, right),
        "ece_smooth": analysis.smooth_ece(confidence, right),
        "ece_classwise": analysis.classwise_ece(logits, labels),
        "nll": nll(logits, labels),
        "brier": ((softmax(logits, axis=1) - np.eye(logits.shape[1])[labels]) ** 2).sum(axis=1).mean(),
    }


@pytest.mark.parametrize(("by", "classes"), [(None, 7), ("site", 7), ("site", 50)])
def test_each_row_measures_its_test_samples_under_a_calibrator_fitted_on_all_of_cal(by, classes):
    logits, labels = synthetic_logits(layers=2, samples=900, classes=classes)
    site = np.array(["north", "south", "unlabelled"])[np.arange(900) % 3]
    trace = ll.Trace.from_logits(logits, np.where(site == "unlabelled", -1, labels), metadata={"site": site})
    table = ll.tables.calibration(trace, by)
    assert table["calibrator"].tolist() == np.repeat(["none", *BUILT_IN], 2).tolist() * (2 if by else 1)
    for _, row in table.iterrows():
        rows = trace.rows("test", labelled=True)
        rows = rows[site[rows] == row["value"]] if by else rows
        z = logits if row["calibrator"] == "none" else trace.calibrator(row["calibrator"])(logits)
        expected = expected_row(z[row["layer"], rows], labels[rows])
        assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)
    for name in ("accuracy", "ece", "nll", "brier", "nll_change", "nll_excess"):
        assert table.eval(f"{name}_low <= {name} <= {name}_high").all()


def test_calibrators_are_compared_on_the_same_resamples():
    logits, labels = calibrated_logits(4000, 5)
    table = ll.tables.calibration(ll.Trace.from_logits(1.3 * logits, labels)).set_index("calibrator")
    plain, scaled = table.loc["none"], table.loc["temperature"]
    assert scaled["nll_high"] > plain["nll_low"]
    assert scaled["nll_change"] == pytest.approx(scaled["nll"] - plain["nll"], abs=1e-6)
    assert scaled["nll_change_high"] < 0 < plain["nll_excess_low"]
    np.testing.assert_allclose(table["nll_excess"], table["nll"] - table["nll"].min(), atol=1e-6)


def test_a_true_class_has_no_noise_floor(trace):
    table = ll.tables.calibration(trace, "class", calibrator="none")
    counts = np.bincount(trace.labels[trace.rows("test")])
    assert table.query("layer == 0")["samples"].tolist() == counts.tolist()
    assert table[["ece_floor", "ece_classwise"]].isna().all(axis=None)
    assert "`prediction`" in "".join(table.attrs["left_out"].values())
    assert ll.tables.calibration(trace, "prediction", calibrator="none").notna().all(axis=None)


def test_what_cannot_be_calibrated_is_still_measured(arrays):
    readings = ll.Trace.from_logits(*arrays).readings()
    without_logits = ll.Trace.from_predictions(readings.prediction, readings.confidence, arrays[1])
    for trace, fitted in ((ll.Trace.from_logits(*arrays, "test"), set()), (without_logits, {"isotonic"})):
        table = ll.tables.calibration(trace)
        assert set(table["calibrator"]) == {"none", *fitted}
        assert "the calibrator vector" in table.attrs["left_out"]
        np.testing.assert_allclose(table["ece_floor"][:5], ll.tables.layers(trace)["ece_floor"])


def test_isotonic_needs_only_predictions_and_confidences(trace, tmp_path):
    readings = trace.readings()
    without_logits = ll.Trace.from_predictions(readings.prediction, readings.confidence, trace.labels, trace.split)
    calibrated = without_logits.calibrated("isotonic").save(tmp_path)
    expected = trace.calibrated("isotonic").readings().confidence
    np.testing.assert_allclose(calibrated.readings().confidence, expected, atol=1e-4)
    assert calibrated.is_fitted_on_cal


def test_a_thousand_calibrated_samples_are_shown_beside_their_floor():
    row = ll.tables.layers(ll.Trace.from_logits(*calibrated_logits(2000, 10))).iloc[0]
    assert row["ece_low"] == row["ece_scaled_low"] == 0
    assert 0.02 < row["ece"] < row["ece_floor"] < 0.06
    assert 0.02 < row["ece_scaled"] < row["ece_scaled_floor"] < 0.06


@pytest.mark.parametrize(
    ("table", "measures"),
    [
        ("layers", ["accuracy", "nll", "ece"]),
        ("reliability", ["accuracy"]),
        ("calibration", ["accuracy", "brier"]),
        ("selective", ["aurc", "auroc"]),
        ("risk_coverage", ["risk"]),
    ],
)
def test_copies_in_a_group_do_not_narrow_an_interval(table, measures):
    logits, labels = calibrated_logits(400, 4)
    once = ll.Trace.from_logits(3 * logits, labels, "test")
    copied = ll.Trace.from_logits(3 * logits.repeat(9, axis=0), labels.repeat(9), "test", groups=np.arange(3600) // 9)
    for name in measures:
        widths = [getattr(ll.tables, table)(each).eval(f"{name}_high - {name}_low").mean() for each in (once, copied)]
        assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_the_risk_coverage_curve_is_the_error_above_each_threshold(trace):
    readings, curves, areas = trace.readings("test"), ll.tables.risk_coverage(trace), ll.tables.selective(trace)
    for row in curves.itertuples():
        kept = readings.confidence[row.layer] >= row.threshold
        assert (row.samples, row.risk) == (kept.sum(), pytest.approx((readings.label_rank[row.layer, kept] > 0).mean()))
    np.testing.assert_allclose(curves.groupby("layer")["risk"].mean(), areas["aurc"], atol=0.01)
    assert areas.eval("aurc_best <= aurc and aurc_low < aurc < aurc_high and auroc_low < auroc < auroc_high").all()


def test_a_model_that_is_never_wrong_has_no_auroc(arrays):
    row = ll.tables.selective(ll.Trace.from_logits(arrays[0][-1], arrays[0][-1].argmax(axis=1))).iloc[0]
    assert row["aurc"] == row["error"] == 0
    assert np.isnan(row["auroc"])
