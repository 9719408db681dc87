"""The demo: a small network trained on scikit-learn's digits, then probed like any pretrained model."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from layerlens.analysis.seeding import seeded_share
from layerlens.extract import extract
from layerlens.progress import progress
from layerlens.trace import Trace

BLOCKS, WIDTH, EPOCHS, BATCH = 8, 24, 12, 32
NOISE = 0.15
TARGET = 0.93


class DigitsNet(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        for block in range(BLOCKS):
            convolution = nn.Conv2d(WIDTH if block else 1, WIDTH, 3, stride=2 if block == BLOCKS // 2 else 1, padding=1)
            self.add_module(f"block{block}", nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU()))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10))


def extract_digits(output: str | Path, *, overwrite: bool = False) -> Trace:
    """Half of the 1,797 digits train the network and its probes. The other half are `cal` and `test`."""
    digits = load_digits()
    # Clean digits are too easy for any layer to be interestingly wrong.
    noisy = digits.images / 16 + np.random.default_rng(0).normal(0, NOISE, digits.images.shape)
    pixels = (255 * noisy.clip(0, 1)).round().astype(np.uint8)
    trains = seeded_share(np.arange(len(pixels)), 0.5, 0, "demo")
    network = _trained(torch.from_numpy(pixels[trains, None]) / 255, torch.from_numpy(digits.target[trains]))
    with tempfile.TemporaryDirectory() as temporary:
        for row, (image, label) in enumerate(zip(pixels, digits.target, strict=True)):
            folder = Path(temporary, "digits", "train" if trains[row] else "test", str(label))
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{row}.png")
        trace = extract(
            network, Path(temporary, "digits"), output, image_size=8, mean=[0], std=[1], overwrite=overwrite
        )
    assert isinstance(trace, Trace)
    return trace


def _trained(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    with torch.random.fork_rng(devices=[]), progress("Training on digits", EPOCHS, "epochs") as advance:
        torch.default_generator.manual_seed(0)
        network = DigitsNet()
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * -(-len(images) // BATCH))
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(images)).split(BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
                optimizer.step()
                schedule.step()
            advance(1)
    return network
