"""Images per second of our training step, beside a plain PyTorch loop, each in a process of its own.

python benchmarks/training.py [ARCH...]
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import torch
from torch.nn.functional import cross_entropy

from layerlens.devices import choose_device
from layerlens.ranks import Ranks
from layerlens.training.architectures import build_network
from layerlens.training.recipes import choose_recipe
from layerlens.training.stepper import Stepper

SECONDS = 4


def rate(step, batch_size, device):
    images, labels = torch.randn(batch_size, 3, 32, 32, device=device), torch.randint(10, (batch_size,), device=device)
    for _ in range(2):
        step(images, labels).cpu()
    started, steps = perf_counter(), 0
    while perf_counter() - started < SECONDS:
        step(images, labels).cpu()
        steps += 1
    return steps * batch_size / (perf_counter() - started)


def ours(architecture):
    recipe, device = choose_recipe("short", architecture, 32), choose_device()
    stepper = Stepper(build_network(architecture, 10), recipe, device, "auto", Ranks())
    return rate(
        lambda x, y: stepper.step(x.contiguous(memory_format=torch.channels_last), y, 0.5)[0], recipe.batch_size, device
    )


def plain(architecture):
    """float32 and SGD at the published batch size."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = build_network(architecture, 10).to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

    def step(images, labels):
        loss = torch.stack([cross_entropy(logits, labels) for logits in network(images)]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return rate(step, 64, device)


def main(*architectures):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in architectures or ["msdnet-small", "msdnet-large", "vit-small"]:
            mine, theirs = (pool.submit(loop, name).result() for loop in (ours, plain))
            print(f"{name}: layerlens {mine:.0f} images/s, plain loop {theirs:.0f}: {mine / theirs:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
