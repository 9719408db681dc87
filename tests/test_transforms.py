import literal
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import layerlens as ll


def probabilities(trace):
    return softmax(trace.logits().astype(float), axis=2)


@pytest.mark.parametrize(("weights", "expected"), [(None, [0.2, 0.4, 0.6, 0.8, 1]), (1, [1] * 5)])
def test_product_follows_its_equation(arrays, weights, expected):
    logits = arrays[0] - 3.5
    product = ll.Trace.from_logits(logits, arrays[1]).product(weights)
    np.testing.assert_allclose(probabilities(product), literal.product(logits, expected), atol=1e-5)
    dead = (np.cumprod(logits > 0, axis=0).sum(axis=2) == 0)[:, product.rows("test")]
    assert dead.any()
    np.testing.assert_array_equal(product.fell_back("test"), dead)


def test_product_options(arrays, trace):
    clipped, soft = np.minimum(arrays[0], 2), np.logaddexp(0, arrays[0])
    np.testing.assert_allclose(
        probabilities(trace.product(1, softplus=True)), literal.product(soft, [1] * 5), atol=1e-5
    )
    alive = np.cumprod(clipped > 0, axis=0).any(axis=2)
    np.testing.assert_allclose(
        probabilities(trace.product(1, clip=2))[alive], literal.product(clipped, [1] * 5)[alive], atol=1e-5
    )


def test_product_neither_underflows_nor_divides_by_zero():
    tiny = ll.Trace.from_logits(np.tile([[[1e-4, 2e-4]]], (12, 1, 1)), [0], "test").product(1)
    assert probabilities(tiny)[-1, 0, 0] == pytest.approx(1 / 4097, rel=1e-3)
    dead = ll.Trace.from_logits([[[-1.0, -2.0]]], [0], "test").product()
    assert probabilities(dead)[0, 0] == pytest.approx(softmax([-1, -2]))


@pytest.mark.parametrize("declared", [False, True])
def test_methods_that_need_raw_logits_are_left_out_with_the_reason(arrays, declared):
    values = (softmax if declared else log_softmax)(arrays[0], axis=2)
    trace = ll.Trace.from_logits(values, arrays[1], probabilities=declared)
    for table, method in ((ll.tables.anytime(trace), "product"), (ll.tables.sets(trace), "avcs")):
        assert method not in set(table["method"])
        assert "raw logits" in table.attrs["left_out"][method]
    np.testing.assert_allclose(
        ll.tables.layers(trace)["nll"], ll.tables.layers(ll.Trace.from_logits(*arrays))["nll"], rtol=1e-5
    )


def test_caching_keeps_the_most_confident_exit_and_ties_go_to_the_later(trace):
    tied = ll.Trace.from_logits([[[2.0, 0]], [[0, 0.5]], [[0, 2]]], [0], "test").caching()
    assert tied.readings().prediction[:, 0].tolist() == tied.logits().argmax(axis=2)[:, 0].tolist() == [0, 0, 1]
    np.testing.assert_allclose(
        trace.caching().readings().confidence, np.maximum.accumulate(trace.readings().confidence)
    )


@pytest.mark.parametrize("name", ["scaled", "product", "caching", "ensemble"])
def test_a_transform_is_lazy_and_takes_every_table(trace, name, tmp_path):
    transformed = getattr(trace.save(tmp_path), name)()
    eager = ll.Trace.from_logits(transformed.logits(), trace.labels, trace.split, [1, 2, 4, 7, 10])
    assert not any(isinstance(value, np.ndarray) and value.ndim == 3 for value in vars(transformed).values())
    for table, column in ((ll.tables.layers, "ece"), (ll.tables.decisions, "ecsl")):
        np.testing.assert_allclose(table(transformed)[column], table(eager)[column], atol=1e-6)
    lazy, copied = (ll.tables.policies(each, policy="pcee")["cost"] for each in (transformed, eager))
    np.testing.assert_allclose(lazy, copied)


def test_anytime_diagnostics_of_a_case_small_enough_to_read():
    chance = np.array([[0.9, 0.6, 0.2, 0.1], [0.3, 0.7, 0.8, 0.2], [0.4, 0.55, 0.9, 0.3]])
    trace = ll.Trace.from_logits(np.stack([np.log(chance), np.log1p(-chance)], axis=2) + 5, [0] * 4, "test", [1, 2, 4])
    table = ll.tables.anytime(trace).query("method == 'softmax'")
    assert table["overthinking"].tolist() == [0, 0.25, 0.25]
    assert table["hindsight_improvability"].tolist() == [0, 0.5, 0.5]
    samples = ll.tables.anytime_samples(trace).query("method == 'softmax'")
    assert samples["largest_drop"].tolist() == pytest.approx([0.6, 0.15, 0, 0], abs=1e-6)
    assert samples["overthought"].tolist() == [True, False, False, False]
    assert ll.tables.monotonicity(trace).query("method == 'softmax'")["share"].tolist() == [0.5] * 3 + [0.25] * 3
