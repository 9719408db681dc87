"""Images per second of `layerlens extract`, beside a plain timm loop with hooks, each in a process of its own.

python benchmarks/extraction.py MODEL DATA [IMAGES]
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import timm
import torch

from layerlens import onednn
from layerlens.cli.allocator import keep_freed_memory
from layerlens.data.images import decode
from layerlens.data.locate import open_data
from layerlens.devices import choose_batch_size, choose_device, to_device
from layerlens.extract.extractor import Extractor
from layerlens.extract.feature_store import FeatureStore
from layerlens.extract.feeds import FileFeed
from layerlens.models.adapters import load_model
from layerlens.models.staged import StagedModel
from layerlens.models.tapped import TappedModel
from layerlens.ranks import Ranks


def sample(data, count):
    source = open_data(data)[0]
    return source.subset(np.sort(np.arange(count) % len(source)))


def ours(name, data, count, own_process=True, private=True):
    """`own_process` tunes the allocator, as the command line does. `private` allows oneDNN's operators."""
    if own_process:
        keep_freed_memory()
    if not private:
        onednn.supports = lambda *_: False
    source, model, device = sample(data, count), load_model(name), choose_device()
    # A small folder is gone through several times, and the cache must not know.
    source = source.with_fingerprints(np.arange(count))
    feed = FileFeed(name, [source], model.preprocessing)
    tapped = TappedModel(model, feed.example(3))
    staged = StagedModel(tapped.entry, tapped.taps, feed.example(3), torch.float32, device)
    extractor, batch_size = Extractor(staged, tapped.sites), choose_batch_size(None, device, tapped.activation_bytes)
    batch = (to_device(feed.example(batch_size)[0], device),)
    extractor(batch)
    with tempfile.TemporaryDirectory() as folder:
        store, started = FeatureStore(Path(folder), extractor, Ranks()), perf_counter()
        feed.fill(source, "layerlens", store, batch_size)
        rate = count / (perf_counter() - started)
        features = [store.read(tap, source.fingerprints).numpy() for tap in range(tapped.probed)]
    started = perf_counter()
    for _ in range(count // batch_size):
        staged.run(batch, lambda *_: None)
    torch.empty(1, device=device).cpu()
    names = [site.name for site in tapped.sites[: tapped.probed]]
    return rate, features, names, count // batch_size * batch_size / (perf_counter() - started)


def plain(name, data, count, taps):
    device = choose_device()
    source, model = sample(data, count), timm.create_model(name, pretrained=True).eval().to(device)
    transform, records = (
        timm.data.create_transform(**timm.data.resolve_data_config(model=model)),
        list(source.records()),
    )
    features = [[] for _ in taps]
    for tap, found in zip(taps[:-1], features, strict=False):

        def hook(_, __, output, found=found):
            found.append((output.mean((2, 3)) if output.ndim == 4 else output[:, 0].clone()).cpu())

        model.get_submodule(tap).register_forward_hook(hook)
    model.get_classifier().register_forward_pre_hook(lambda _, inputs: features[-1].append(inputs[0].cpu()))
    loader = torch.utils.data.DataLoader(
        records, 32, collate_fn=lambda batch: torch.stack([transform(decode(x, "")) for x in batch])
    )
    with torch.inference_mode():
        model(next(iter(loader)).to(device))
        for found in features:
            found.clear()
        started = perf_counter()
        for batch in loader:
            model(batch.to(device))
    return count / (perf_counter() - started), [torch.cat(found).numpy() for found in features]


def main(name, data, count="256"):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rate, features, taps, bare = pool.submit(ours, name, data, int(count)).result()
        peer, expected = pool.submit(plain, name, data, int(count), taps).result()
        hosted = pool.submit(ours, name, data, int(count), own_process=False).result()[0]
        public = pool.submit(ours, name, data, int(count), private=False).result()[0]
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(features, expected, strict=True))
    print(f"layerlens {rate:.1f} images/s, plain timm loop {peer:.1f}: {rate / peer:.2f}x. Bare pass {bare:.1f}.")
    print(f"From Python {hosted:.1f}: {hosted / peer:.2f}x. Public operators only {public:.1f}: {public / peer:.2f}x.")
    print(f"Largest relative difference between the features: {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
