"""The training loop. Under torchrun, each rank takes a share of every batch."""

from collections.abc import Iterable, Iterator
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from layerlens.data.batches import read_batches
from layerlens.data.images import Preprocessing
from layerlens.data.source import Source
from layerlens.errors import LayerlensError
from layerlens.networks.architectures import CIFAR_SIZE, IMAGENET_SIZE
from layerlens.networks.checkpoints import Checkpoint
from layerlens.networks.devices import to_device
from layerlens.progress import note, progress
from layerlens.training.augmentation import LargeImages, SmallImages
from layerlens.training.stepper import Stepper


def run_epochs(
    checkpoint: Checkpoint, stepper: Stepper, learns: Source, held_out: Source, preprocessing: Preprocessing
) -> Iterator[None]:
    """Yields each time that it has brought `checkpoint` one epoch further."""
    recipe, device, ranks = stepper.recipe, stepper.device, stepper.ranks
    stepper.restore_optimizer(checkpoint.optimizer)
    small = checkpoint.settings["image_size"] == CIFAR_SIZE
    images = SmallImages(learns, preprocessing, recipe.shift, device) if small else LargeImages(learns, IMAGENET_SIZE)
    tests = held_out.subset(ranks.share(len(held_out), 1))
    test_pixels = list(read_batches(tests, preprocessing, recipe.batch_size)) if small else None
    labels, steps = torch.from_numpy(learns.labels).to(device), -(-len(learns) // recipe.batch_size)

    for epoch in range(checkpoint.epochs_done, recipe.epochs):
        # Seeded by epoch, so that a resumed run draws the same batches as an uninterrupted one.
        random = np.random.default_rng([checkpoint.settings["seed"], epoch])
        rows = [batch[ranks.turns] for batch in np.array_split(random.permutation(len(learns)), steps)]
        random = random.spawn(ranks.size)[ranks.rank] if ranks.rank else random
        started, totals = perf_counter(), torch.zeros((), device=device)
        stepper.network.train()
        with progress(f"Epoch {epoch + 1} of {recipe.epochs}", sum(map(len, rows)), "images") as advance:
            for step, (batch, pixels) in enumerate(zip(rows, images.batches(rows, random), strict=True)):
                inputs = preprocessing.normalise(to_device(pixels, device))
                done = (epoch + (step + 0.5) / steps) / recipe.epochs
                totals = totals + torch.stack(stepper.step(inputs, labels[batch], done))
                advance(len(batch))
        (losses, errors), seconds = (ranks.total(totals) / len(learns)).tolist(), perf_counter() - started
        if not np.isfinite(losses).all():
            raise LayerlensError(f"The loss became infinite in epoch {epoch + 1}. Lower --learning-rate.")
        batches = test_pixels or read_batches(tests, preprocessing, recipe.batch_size)
        mistakes = _mistakes(stepper, preprocessing, batches, tests.labels, torch.zeros_like(totals[0]))
        tested = (ranks.total(mistakes).cpu().double() / len(held_out)).tolist()
        note(f"Error at the last exit: {errors[-1]:.1%} in training, {tested[-1]:.1%} on held-out images.")
        for layer, measured in enumerate(zip(losses, errors, tested, strict=True)):
            row = dict(zip(("train_loss", "train_error", "test_error"), measured, strict=True))
            checkpoint.history.append({"epoch": epoch + 1, "layer": layer, **row, "seconds": seconds})
        checkpoint.weights = stepper.network.state_dict()
        checkpoint.optimizer = stepper.optimizer_tensors() if epoch + 1 < recipe.epochs else {}
        yield


@torch.no_grad()
def _mistakes(
    stepper: Stepper, preprocessing: Preprocessing, batches: Iterable[Tensor], labels: np.ndarray, totals: Tensor
) -> Tensor:
    stepper.network.eval()
    remaining = torch.from_numpy(labels).to(stepper.device)[:, None]
    for pixels in batches:
        predictions = stepper.logits(preprocessing.normalise(to_device(pixels, stepper.device))).argmax(dim=1)
        totals += (predictions != remaining[: len(pixels)]).sum(dim=0)
        remaining = remaining[len(pixels) :]
    return totals
