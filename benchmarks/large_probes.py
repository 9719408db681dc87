"""`extract` with `linear` probes at the timeline paper's size, on a stand-in backbone that costs next to nothing.

    python benchmarks/large_probes.py [LAYERS] [TRAINING_SAMPLES] [CLASSES]

Each tap has 2,048 correlated, non-negative features, and deeper taps show more of the class.
"""

import resource
import sys
import tempfile
from time import perf_counter

import torch
from torch import nn

import layerlens as ll
from layerlens.extract import extract

WIDTH, LATENT, HELD_OUT = 2048, 256, 15_000


class Backbone(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.taps = nn.ModuleList(nn.Sequential(nn.Linear(LATENT, WIDTH), nn.ReLU()) for _ in range(layers))
        self.register_buffer("spectrum", torch.arange(1, LATENT + 1) ** -0.5)
        self.strengths = torch.linspace(0.08, 0.3, layers + 1)[1:].tolist()

    def forward(self, signal, noise):
        mixed = ((strength * signal + noise) * self.spectrum for strength in self.strengths)
        return sum(tap(inputs) for tap, inputs in zip(self.taps, mixed, strict=True))[:, :2]


def batches(count, centres):
    labels = torch.randint(len(centres), (count,))
    return [(centres[part], torch.randn(len(part), LATENT), part) for part in labels.split(500)]


def main(layers="12", samples="35000", classes="1000"):
    torch.manual_seed(0)
    centres, taps = torch.randn(int(classes), LATENT), [f"taps.{at}" for at in range(int(layers))]
    model, train, test = Backbone(len(taps)), batches(int(samples), centres), batches(HELD_OUT, centres)
    with tempfile.TemporaryDirectory() as run:
        started = perf_counter()
        trace = extract(model, train, run, test=test, taps=taps)
        seconds, peak = perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        accuracy = ll.tables.layers(trace)["accuracy"].round(3).tolist()
    print(
        f"{layers} probes, {int(samples):,} x {WIDTH:,}, {classes} classes: {seconds:.0f} s, {peak:.2f} GB. {accuracy}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
