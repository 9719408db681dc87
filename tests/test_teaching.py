"""Heads that are fitted to the model's own answers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import layerlens as ll
from layerlens.data.images import decode
from layerlens.data.locate import open_data
from layerlens.data.texts import texts_of
from layerlens.data.variations import with_excerpts, with_views
from layerlens.extract import extract
from layerlens.heads.lens import fit_lens
from layerlens.heads.modules import LinearHead, Slots, TokenHead
from layerlens.heads.targets import Targets
from layerlens.models.layouts import Layout


def teacher():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight.data *= 10
    return model, torch.randn(900, 5)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: (x, torch.full((len(x),), -100))])
def test_without_labels_a_head_learns_the_models_probabilities(form, tmp_path):
    model, inputs = teacher()
    trace = extract(model, [form(inputs)], tmp_path)
    assert (trace.provenance["fit_to"], trace.has_answer.any(), trace.layers[-1]) == ("model", False, "classifier")
    first, *_, last = trace.readings().confidence
    np.testing.assert_allclose(first, last, atol=0.02)


@pytest.mark.parametrize(
    ("labelled", "options", "fit_to", "samples", "follows"),
    [
        (900, {}, "labels", 630, "labels"),
        (900, {"fit_to": "model"}, "model", 630, "model"),
        (60, {}, "labels and model", 630, "model"),
        (850, {}, "labels and model", 630, "labels"),
        (300, {"fit_to": "labels"}, "labels", 210, "labels"),
    ],
)
def test_what_heads_are_fitted_to(labelled, options, fit_to, samples, follows, tmp_path):
    model, inputs = teacher()
    own = model(inputs).argmax(dim=1)
    # The labels call some of one class another.
    truth = torch.where((own == own.mode().values) & (inputs[:, 0] > 0), (own + 1) % 3, own)
    trace = extract(model, [(inputs, truth.masked_fill(torch.arange(900) >= labelled, -1))], tmp_path, **options)
    first = trace.readings().prediction[0]
    scores = {"labels": (first == truth.numpy()[trace.ids]).mean(), "model": (first == own.numpy()[trace.ids]).mean()}
    assert (trace.provenance["fit_to"], max(scores, key=scores.get)) == (fit_to, follows)
    assert trace.provenance["train_samples"] == pytest.approx(samples, abs=20)


def test_fitting_to_a_model_needs_its_classifier(tmp_path):
    model, inputs = teacher()
    with pytest.raises(ll.LayerlensError, match="--fit-to model needs a classifier"):
        extract(model, [(inputs, torch.arange(900) % 2)], tmp_path, fit_to="model")


def test_targets_blend_labels_with_the_softened_teacher():
    logits = torch.tensor([[0, 2 * np.log(3)], [0, 2 * np.log(3)]], dtype=torch.float32)
    targets = Targets(np.array([0, -1]), 2, lambda rows: logits[rows], label_share=0.5, temperature=2)
    torch.testing.assert_close(targets(np.arange(2)), torch.tensor([[0.625, 0.375], [0.25, 0.75]]))


def test_a_lens_from_few_samples_names_classes_that_they_never_showed():
    torch.manual_seed(0)
    classifier, final = LinearHead.of(nn.Linear(64, 1000)), torch.randn(530, 64)
    earlier = (final + 0.1 * torch.randn(530, 64)) * torch.linspace(0.1, 5, 64) + 3
    head, expected = fit_lens(earlier[:30], final[:30], classifier), classifier(final).argmax(dim=1)
    unseen = ~torch.isin(expected, expected[:30])
    assert (head(earlier).argmax(dim=1) == expected)[unseen].float().mean() > 0.7


def test_a_lens_of_another_width_is_ridge_regression(monkeypatch):
    from sklearn.linear_model import RidgeCV

    torch.manual_seed(0)
    classifier, features = LinearHead.of(nn.Linear(6, 50)), torch.randn(40, 12)
    final = features[:, :6] + torch.randn(40, 6)
    head = fit_lens(features, final, classifier)
    inputs = head.features(features).numpy()
    alphas = np.logspace(-4, 2, 13) * np.mean(np.linalg.svd(inputs, compute_uv=False) ** 2)
    np.testing.assert_allclose(
        head(features), RidgeCV(alphas).fit(inputs, classifier(final)).predict(inputs), atol=1e-4
    )


@pytest.mark.parametrize("length", [1, 4, 6, 15])
def test_a_token_head_ignores_padding_and_empty_slots(length):
    torch.manual_seed(0)
    layout, slots, tokens = Layout(0, 2, (8, length)), Slots(6, 8), torch.randn(1, length, 8)
    head = TokenHead(slots, 4, 2, 6)
    head.weight.normal_()
    alone = layout.to_grid(tokens, slots)
    padded = layout.to_grid(
        torch.cat([tokens, torch.randn(1, 5, 8)], dim=1), slots, torch.arange(length + 5)[None] < length
    )
    torch.testing.assert_close(head(padded), head(alone))
    if length <= 6:
        torch.testing.assert_close(alone, tokens.half().flatten(1))


def test_strong_heads_do_not_learn_from_a_classifier_that_guesses(tmp_path):
    model, inputs = teacher()
    model[2].weight.data.zero_()
    trace = extract(model, [(inputs, inputs[:, :3].argmax(dim=1))], tmp_path, probe="strong")
    assert trace.provenance["fit_to"] == "labels"


def test_excerpts_are_new_unlabelled_runs_of_a_texts_words(tmp_path):
    (tmp_path / "pairs.csv").write_text("text1,text2,label\na b c d e f,g h i j,0\nk,,1\nl m,n,1\n")
    train = open_data(tmp_path / "pairs.csv", text=[])[0]
    more = with_excerpts(train, np.zeros(0, np.int64), seed=0)
    assert more.labels.tolist() == [0, 1, 1] + [-1] * (len(more) - 3)
    assert len(set(more.fingerprints)) == len(more) > 3
    assert np.array_equal(more.fingerprints, replace(more, known_fingerprints=None).fingerprints)
    whole = dict(zip(train.ids, map(texts_of, train.records()), strict=True))
    for parent, record in zip(more.ids, more.records(), strict=True):
        assert all(part in text for part, text in zip(texts_of(record), whole[parent], strict=True))
    assert len(with_excerpts(train, held_out=more.fingerprints[3:], seed=0)) == 3


def test_a_view_is_a_mirrored_part_of_its_image(tmp_path):
    for shade in (0, 100):
        ramp = np.broadcast_to(np.arange(shade, shade + 120, 3, dtype=np.uint8)[:, None], (20, 40, 3))
        Image.fromarray(ramp).save(tmp_path / f"{shade}.png")
    more = with_views(open_data(tmp_path)[0], seed=0)
    first, second, *views = (np.asarray(decode(record, ""))[0, :, 0] for record in more.records())
    assert (more.ids.tolist(), len(set(more.fingerprints))) == (["0.png", "100.png"] * 2, 4)
    for original, view in zip((first, second), views, strict=True):
        assert original[0] <= view[-1] < view[0] - 90 < view[0] <= original[-1] + 1
