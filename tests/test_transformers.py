import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from tiny_transformers import reviews, save, transformers
from torch.utils.data import DataLoader

import layerlens as ll
from layerlens.extract import extract, list_layers


@pytest.fixture(autouse=True)
def quick_heads(monkeypatch):
    monkeypatch.setattr("layerlens.heads.token_probe.MIN_STEPS", 1)


def rows_of(trace):
    return [int(name.rpartition("#")[2]) for name in trace.ids]


@torch.no_grad()
def one_at_a_time(model, tokenizer, *columns, **options):
    return torch.cat(
        [model(**tokenizer(*texts, return_tensors="pt", **options)).logits for texts in zip(*columns, strict=True)]
    )


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
def test_sentences_without_labels_go_from_extract_to_predict(family, tmp_path):
    model, tokenizer = save(tmp_path / "model", family, id2label={0: "BAD", 1: "GOOD"})
    texts = reviews()["text"]
    texts.to_csv(tmp_path / "reviews.csv", index=False)
    (tmp_path / "new.txt").write_text("\n".join(texts))
    trace = extract(tmp_path / "model", tmp_path / "reviews.csv", tmp_path / "run", probe="strong")
    expected = one_at_a_time(model, tokenizer, texts)
    assert (len(trace.layers), trace.classes, trace.has_answer.any()) == (4, ("BAD", "GOOD"), False)
    np.testing.assert_allclose(trace.logits()[-1], expected[rows_of(trace)], atol=1e-3)
    assert trace.lengths.tolist() == [len(tokenizer(text)["input_ids"]) for text in texts[rows_of(trace)]]

    threshold = float(np.median(trace.readings().confidence[:-1]))
    served = ll.runtime.load(tmp_path / "run", "confidence", threshold=threshold, batch_size=8)
    predicted = ll.runtime.predict(served, tmp_path / "new.txt")
    at_end = (predicted["name"] == "classifier").to_numpy()
    assert 0 < at_end.mean() < 1
    np.testing.assert_allclose(
        predicted["confidence"][at_end], expected.softmax(dim=1).amax(dim=1).numpy()[at_end], atol=1e-3
    )
    assert (predicted["layer"][rows_of(trace)] == served.decider.exits(trace, None)).mean() > 0.97

    # Neither its padding, on either side, nor its neighbours change a sample's answer.
    for side in ("left", "right"):
        padded = tokenizer(
            texts[:20].tolist(), padding="max_length", max_length=30, padding_side=side, return_tensors="pt"
        )
        np.testing.assert_allclose(served(padded).confidence, predicted["confidence"][:20], atol=2e-3)
    assert served(served.preprocess(texts[7])).confidence.item() == pytest.approx(predicted["confidence"][7], abs=2e-3)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    model, tokenizer = save(folder / "model", "bert")
    reviews(400)[["text"]].to_csv(folder / "reviews.csv", index=False)
    extract(folder / "model", folder / "reviews.csv", folder / "run")
    return folder, model, tokenizer


def test_survivors_of_different_lengths_share_tight_batches(bert):
    folder, _, tokenizer = bert
    trace, texts, shapes = ll.load(folder / "run"), reviews(600, seed=1)["text"].tolist(), []
    served = ll.runtime.load(
        trace.path, "confidence", threshold=float(np.median(trace.readings().confidence[0])), batch_size=16
    )
    batches = [served.preprocess(texts[start : start + 10]) for start in range(0, 600, 10)]
    second = served._cascade.model.stages(tuple(batches[0].values()))[1]
    second.body.register_forward_pre_hook(lambda _, live: shapes.append(live[0].shape))
    stays = served.stream(batches).layer.numpy() > 0
    real = sum(len(tokenizer(text)["input_ids"]) for text in np.array(texts)[stays])
    assert {count for count, _ in shapes[:-1]} == {16}
    assert real <= sum(shape.numel() for shape in shapes) < 1.1 * real


def test_plan_bench_and_predict_take_text_and_loaders(bert):
    folder, _, tokenizer = bert
    served = ll.runtime.load(folder / "run", ll.plan(ll.load(folder / "run"), agreement=0.6))
    from_file = ll.runtime.bench(served, folder / "reviews.csv")
    assert (from_file["samples"], from_file["accuracy"], from_file["full_agreement"]) == (
        len(ll.load(folder / "run").rows("test")),
        None,
        1,
    )
    texts = pd.read_csv(folder / "reviews.csv")["text"].tolist()
    loader = DataLoader(
        texts, 32, shuffle=True, collate_fn=lambda batch: tokenizer(batch, padding=True, return_tensors="pt")
    )
    assert ll.runtime.bench(served, loader, limit=64)["samples"] == 64
    np.testing.assert_allclose(
        *(ll.runtime.predict(served, data)["confidence"] for data in (loader, folder / "reviews.csv")), atol=1e-4
    )


def test_a_module_and_a_loader_give_the_same_logits_as_files(bert, tmp_path):
    folder, model, tokenizer = bert
    texts = pd.read_csv(folder / "reviews.csv")["text"].tolist()
    loader = DataLoader(texts, 32, collate_fn=lambda batch: tokenizer(batch, padding=True, return_tensors="pt"))
    trace = extract(model, loader, tmp_path)
    np.testing.assert_allclose(
        trace.logits()[-1], one_at_a_time(model, tokenizer, np.take(texts, trace.ids).tolist()), atol=1e-3
    )
    assert (trace.provenance["fit_to"], len(set(trace.lengths)) > 10) == ("model", True)


def test_pairs_and_truncation(tmp_path, capsys):
    model, tokenizer = save(tmp_path / "model", "bert")
    frame = pd.DataFrame({"query": reviews(60)["text"], "passage": reviews(60, seed=1)["text"]})
    frame.to_json(tmp_path / "pairs.jsonl", orient="records", lines=True)
    with pytest.raises(ll.LayerlensError, match="Name it with --text"):
        extract(tmp_path / "model", tmp_path / "pairs.jsonl", tmp_path / "run")
    trace = extract(tmp_path / "model", tmp_path / "pairs.jsonl", tmp_path / "run", text="query,passage", max_length=24)
    expected = one_at_a_time(model, tokenizer, frame["query"], frame["passage"], truncation=True, max_length=24)
    np.testing.assert_allclose(trace.logits()[-1], expected[rows_of(trace)], atol=1e-3)
    longer = sum(len(tokenizer(*pair)["input_ids"]) > 24 for pair in frame.to_numpy())
    assert trace.provenance["truncated"] == longer > 0
    served = ll.runtime.load(tmp_path / "run", "static", setting=3)
    assert (
        ll.runtime.predict(served, tmp_path / "pairs.jsonl")["prediction"].tolist() == expected.argmax(dim=1).tolist()
    )
    assert capsys.readouterr().err.count(f"{longer} of 60 texts are longer than 24 tokens") == 2
    (tmp_path / "single.txt").write_text("good w1")
    with pytest.raises(ll.LayerlensError, match="query, passage"):
        ll.runtime.predict(served, tmp_path / "single.txt")


@pytest.mark.parametrize(("family", "longest"), [("bert", 40), ("roberta", 38)])
def test_a_text_is_cut_at_what_the_model_takes(family, longest, tmp_path):
    save(tmp_path / "model", family)
    reviews(40, longest=90)[["text"]].to_csv(tmp_path / "a.csv", index=False)
    assert extract(tmp_path / "model", tmp_path / "a.csv", tmp_path / "run").lengths.max() == longest
    with pytest.raises(ll.LayerlensError, match=f"between 5 and {longest}"):
        extract(tmp_path / "model", tmp_path / "a.csv", tmp_path / "other", max_length=100)


@pytest.mark.parametrize(("family", "task"), [("bert", "ForMaskedLM"), ("roberta", ""), ("gpt2", "ForCausalLM")])
def test_a_bare_encoder_gets_probes_and_needs_labels(family, task, tmp_path):
    save(tmp_path / "model", family, task)
    reviews(400, longest=6).to_parquet(tmp_path / "a.parquet")
    trace = extract(tmp_path / "model", tmp_path / "a.parquet", tmp_path / "run")
    assert (len(trace.layers), trace.baseline, ll.tables.layers(trace)["accuracy"][0] > 0.8) == (4, None, True)
    predicted = ll.runtime.predict(ll.runtime.load(trace.path, "static", setting=3), tmp_path / "a.parquet")
    np.testing.assert_allclose(predicted["confidence"][rows_of(trace)], trace.readings().confidence[3], atol=1e-3)
    reviews()[["text"]].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ll.LayerlensError, match="need labelled samples"):
        extract(tmp_path / "model", tmp_path / "b.parquet", tmp_path / "other")


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet"])
def test_an_image_classifier_is_the_last_exit_on_its_processors_pixels(family, images, tmp_path):
    model, processor = save(tmp_path / "model", family, "ForImageClassification", num_labels=4)
    (tmp_path / "photos").mkdir()
    for number, file in enumerate(sorted(images.glob("test/*/*"))):
        Image.open(file).resize((47 + number % 4, 61)).save(tmp_path / "photos" / f"{number}.png")
    trace = extract(tmp_path / "model", tmp_path / "photos", tmp_path / "run")
    with torch.no_grad():
        expected = model(
            **processor([Image.open(tmp_path / "photos" / name) for name in trace.ids], return_tensors="pt")
        ).logits
    assert (torch.tensor(trace.logits()[-1]) - expected).norm() < 0.02 * expected.norm()
    served = ll.runtime.load(trace.path, "static", setting=len(trace.layers) - 1)
    predicted = ll.runtime.predict(served, tmp_path / "photos").set_index("sample_id").loc[trace.ids]
    np.testing.assert_allclose(predicted["confidence"], trace.readings().confidence[-1], atol=1e-3)
    assert served.description.sites[1].layout.class_token == (family != "resnet")


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("ForSequenceClassification", {"problem_type": "multi_label_classification"}, "multi label"),
        ("ForSequenceClassification", {"problem_type": "regression", "num_labels": 1}, "regression"),
        ("ForTokenClassification", {}, "is a BertForTokenClassification"),
        ("ForQuestionAnswering", {}, "is a BertForQuestionAnswering"),
    ],
)
def test_other_heads_are_refused_before_their_weights_load(task, settings, message, tmp_path):
    save(tmp_path, "bert", task, **settings)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ll.LayerlensError, match=message):
        list_layers(tmp_path)


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ll.LayerlensError, match="custom code"):
        list_layers(tmp_path)


def test_what_a_text_run_lacks_is_named(bert, tmp_path, monkeypatch):
    folder, model, _ = bert
    assert list_layers(folder / "model")["name"].tolist()[:2] == ["bert.embeddings", "bert.encoder.layer.0"]
    model.save_pretrained(tmp_path / "bare")
    with pytest.raises(ll.LayerlensError, match="tokenizer"):
        extract(tmp_path / "bare", folder / "reviews.csv", tmp_path / "run")
    with pytest.raises(ll.LayerlensError, match="Text needs a transformers model"):
        extract(torch.nn.Linear(2, 2), folder / "reviews.csv", tmp_path / "run", text="text")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ll.LayerlensError, match=r"pip install '\.\[transformers\]'"):
        list_layers("owner/name")


def test_distilbert_from_the_hub(real_data, tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        classify = transformers.pipeline("text-classification", name, device="cpu")
    except OSError:
        pytest.skip("the hub is out of reach")
    trace = extract(name, real_data / "sst2/test.csv", tmp_path, limit=100)
    answers = pd.DataFrame(classify(pd.read_csv(real_data / "sst2/test.csv")["text"][rows_of(trace)].tolist()))
    assert np.take(trace.classes, trace.readings().prediction[-1]).tolist() == answers["label"].tolist()
    np.testing.assert_allclose(trace.readings().confidence[-1], answers["score"], atol=1e-4)
    assert (trace.readings().label_rank[-1] == 0).mean() > 0.8
