"""Extraction and the runtime on the default device, each beside a plain timm loop.

    python benchmarks/device.py [DATA [IMAGES]]

Without DATA it draws striped JPEGs. Those show the speed of extraction, but are too easy to say much about exits.
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter

import extraction
import numpy as np
import timm
import torch
from PIL import Image

import layerlens as ll
from layerlens.cli.allocator import keep_freed_memory
from layerlens.devices import describe, synchronise
from layerlens.extract import extract

MODEL = "resnet50.tv_in1k"


def draw(folder, count):
    random, (down, across) = np.random.default_rng(0), np.mgrid[:300, :400]
    for number in range(count):
        angle = number % 10 * np.pi / 10 + random.normal(0, 0.08)
        stripes = 40 * np.sin((down * np.sin(angle) + across * np.cos(angle)) / random.uniform(3, 9))
        pixels = stripes[..., None] + random.integers(60, 190, (300, 400, 3))
        (folder / f"angle{number % 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"angle{number % 10}" / f"{number}.jpg")
    return folder


@torch.inference_mode()
def plain_rate(device, batches=8):
    model, batch = timm.create_model(MODEL, pretrained=True).eval().to(device), torch.randn(32, 3, 224, 224).to(device)
    model(batch)
    synchronise(device)
    started = perf_counter()
    for _ in range(batches):
        model(batch).argmax(dim=1).cpu()
    return batches * len(batch) / (perf_counter() - started)


def main(data=None, count="2048"):
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        data = data or draw(Path(scratch, "images"), int(count))
        extraction.main(MODEL, data, count)
        trace = extract(MODEL, data, Path(scratch, "run"), probe="strong", limit=int(count))
        model = ll.runtime.load(trace.path, ll.plan(trace, max_drop=0.05))
        result, peer = ll.runtime.bench(model, data), plain_rate(model.device)
    print(f"On {describe(model.device)}, in images/s without decoding: a plain timm loop {peer:.1f}, ", end="")
    print(f"our full model {result['full_throughput']:.1f}, with exits {result['throughput']:.1f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
