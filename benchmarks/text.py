"""A transformers text classifier: extraction beside a plain loop, and a planned run beside `pipeline`.

python benchmarks/text.py MODEL DATA [RUN]
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import transformers

from layerlens import runtime
from layerlens.cli.allocator import keep_freed_memory
from layerlens.data.locate import open_data
from layerlens.data.texts import texts_of
from layerlens.devices import CPU, choose_batch_size
from layerlens.extract.extractor import Extractor
from layerlens.extract.feature_store import FeatureStore
from layerlens.extract.feeds import TextFeed
from layerlens.models.adapters import load_model
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel
from layerlens.ranks import Ranks

BATCH = 32


def ours(name, source):
    model = load_model(name)
    feed = TextFeed(name, [source], model.tokenizing(None))
    tapped = TappedModel(model, feed.example(3), signature=model.signature(feed.example(3), feed.keywords, None))
    staged = StagedModel(tapped.entry, tapped.taps, feed.example(3), torch.float32, CPU)
    extractor, batch_size = Extractor(staged, tapped.sites), choose_batch_size(None, CPU, tapped.activation_bytes)
    with tempfile.TemporaryDirectory() as folder:
        store, started = FeatureStore(Path(folder), extractor, Ranks()), perf_counter()
        feed.fill(source, "layerlens", store, batch_size)
        rate = len(source) / (perf_counter() - started)
        return rate, [store.read(tap, source.fingerprints).numpy() for tap in range(tapped.probed - 1)]


@torch.inference_mode()
def plain(name, texts):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer, features, started = transformers.AutoTokenizer.from_pretrained(name), [], perf_counter()
    for start in range(0, len(texts), BATCH):
        batch = tokenizer(texts[start : start + BATCH], padding=True, truncation=True, return_tensors="pt")
        mask, states = batch["attention_mask"][..., None], model(**batch, output_hidden_states=True).hidden_states
        features.append(torch.stack([(state * mask).sum(1) / mask.sum(1) for state in states[:-1]]))
    return len(texts) / (perf_counter() - started), torch.cat(features, dim=1).numpy()


def rate_of(call, count):
    started = perf_counter()
    call()
    return count / (perf_counter() - started)


def main(name, data, run=None):
    keep_freed_memory()
    source = open_data(data, text=[])[0]
    texts = [texts_of(record)[0] for record in source.records()]
    (rate, features), (peer, expected) = ours(name, source), plain(name, texts)
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(features, expected, strict=True))
    print(f"layerlens {rate:.0f} texts/s, plain loop {peer:.0f}: {rate / peer:.2f}x. Features differ by {error:.1e}.")
    if run:
        model, pipeline = runtime.load(run), transformers.pipeline("text-classification", name, device="cpu")
        rate = rate_of(lambda: runtime.predict(model, data), len(texts))
        default = rate_of(lambda: pipeline(texts[:300]), len(texts[:300]))
        batched = rate_of(lambda: pipeline(texts, batch_size=BATCH), len(texts))
        print(f"predict {rate:.0f} texts/s; pipeline {default:.0f} as it comes, {batched:.0f} at batch {BATCH}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
