import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import layerlens as ll

FORMS = {
    "samples first": lambda z, y: (z.swapaxes(0, 1), y),
    "torch": lambda z, y: (torch.tensor(z, requires_grad=True), torch.tensor(y)),
    "a list of tensors": lambda z, y: (list(torch.tensor(z)), y.tolist()),
    "float64": lambda z, y: (z.astype(float), pd.Series(y)),
    "a column of whole floats": lambda z, y: (z, y[:, None].astype(float)),
    "unsigned labels": lambda z, y: (np.asfortranarray(z), y.astype(np.uint8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_same_trace(arrays, form):
    assert ll.Trace.from_logits(*FORMS[form](*arrays)).predictions().equals(ll.Trace.from_logits(*arrays).predictions())


def test_defaults(arrays):
    trace = ll.Trace.from_logits(*arrays)
    assert (len(trace.rows("cal")), trace.ids.tolist()) == (300, list(range(600)))
    assert trace.relative_costs() == pytest.approx([0.2, 0.4, 0.6, 0.8, 1])
    assert (trace.split != ll.Trace.from_logits(*arrays, seed=1).split).any()


def test_samples_sorted_by_class_are_still_split_at_random(arrays):
    trace = ll.Trace.from_logits(arrays[0], np.sort(arrays[1]))
    assert np.bincount(trace.labels[trace.rows("cal")]).min() > 25


@pytest.mark.parametrize("mark", [-1, -100])
def test_unlabelled_samples_are_counted_and_left_out(arrays, mark):
    logits, labels = arrays
    kept, split = np.arange(600) % 3 > 0, np.where(np.arange(600) % 2, "cal", "test")
    marked = ll.Trace.from_logits(logits, np.where(kept, labels, mark), split)
    removed = ll.Trace.from_logits(logits[:, kept], labels[kept], split[kept], ids=np.flatnonzero(kept))
    found, everyone = ll.tables.layers(marked), ll.tables.layers(ll.Trace.from_logits(logits, labels, split))
    label_free = found.filter(like="agreement").columns
    pd.testing.assert_frame_equal(found.drop(columns=label_free), ll.tables.layers(removed).drop(columns=label_free))
    pd.testing.assert_frame_equal(found[label_free], everyone[label_free])
    for table, column in (
        (ll.tables.policies, "accuracy"),
        (ll.tables.sets, "coverage"),
        (ll.tables.decision_layers, "sbw"),
    ):
        np.testing.assert_allclose(table(marked)[column], table(removed)[column])
    assert ll.tables.decisions(marked, k=2)["ecsl"].isna().sum() == 100


def test_class_names_as_labels_and_an_absent_class(arrays):
    logits, labels = arrays
    names, labels = np.array(list("gfedcba")), np.minimum(labels, 5)
    trace = ll.Trace.from_logits(logits, names[labels], classes=names)
    assert (trace.labels.tolist(), len(trace.classes)) == (labels.tolist(), 7)


def broken(logits, value):
    logits = logits.copy()
    logits[3, 41, 2] = value
    return logits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda z, y: {"labels": y + 1}, "from 1 to 7"),
        (lambda z, y: {"labels": y + 0.5}, "whole numbers"),
        (lambda z, y: {"labels": y[:-1]}, "599 labels"),
        (lambda z, y: {"labels": np.eye(7)[y] / 2}, "one value per sample"),
        (lambda z, y: {"labels": ["cat"] * 600}, "not one of the classes 0, 1"),
        (lambda z, y: {"logits": softmax(z, axis=2)}, "--probabilities"),
        (lambda z, y: {"probabilities": True}, "declared"),
        (lambda z, y: {"logits": broken(z, np.nan)}, "sample 41 at layer L3"),
        (lambda z, y: {"logits": broken(z, np.inf)}, "sample 41 at layer L3"),
        (lambda z, y: {"logits": z[:, :5], "labels": y[:5]}, "layers or samples first"),
        (lambda z, y: {"logits": z[..., :1]}, "indices 0 to 1"),
        (lambda z, y: {"logits": np.zeros((2000, 600, 2), np.int8)}, "at most 1,024"),
        (lambda z, y: {"split": ["train"] * 600}, "`cal` or `test`"),
        (lambda z, y: {"ids": [7] * 600}, "id 7 occurs"),
        (lambda z, y: {"cost": [5, 4, 3, 2, 1]}, "cumulative"),
        (lambda z, y: {"layers": ["a"]}, "5 layer names, to match the logits, but got 1"),
    ],
)
def test_mistakes_are_refused_with_their_cause(arrays, change, message):
    with pytest.raises(ll.LayerlensError, match=message):
        ll.Trace.from_logits(**{"logits": arrays[0], "labels": arrays[1]} | change(*arrays))


def test_a_masked_class_changes_nothing(arrays):
    masked = np.concatenate([arrays[0], np.full((5, 600, 1), -np.inf, np.float32)], axis=2)
    traces = [ll.Trace.from_logits(logits, arrays[1]) for logits in (arrays[0], masked)]
    for table, column in ((ll.tables.layers, "nll_scaled"), (ll.tables.anytime, "entropy"), (ll.tables.sets, "size")):
        np.testing.assert_allclose(table(traces[1])[column], table(traces[0])[column], rtol=0.02)
