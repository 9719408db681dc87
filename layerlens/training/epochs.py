"""The training loop. Under torchrun, each rank takes a share of every batch."""

from collections.abc import Callable, Iterable
from math import ceil
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerlens.data.batches import read_batches
from layerlens.data.images import Preprocessing
from layerlens.data.source import Source
from layerlens.devices import to_device
from layerlens.errors import LayerlensError
from layerlens.progress import note, progress
from layerlens.training.architectures import CIFAR_SIZE, IMAGENET_SIZE
from layerlens.training.augmentation import LargeImages, SmallImages
from layerlens.training.checkpoints import Checkpoint
from layerlens.training.stepper import Stepper

# Saves lie at least this far apart, and take at most this share of the time.
SAVE_SECONDS, SAVE_SHARE = 5.0, 0.02


class Training:
    """Brings `checkpoint` to its last epoch, calling `save` at once, after each epoch, and now and then between."""

    def __init__(
        self, checkpoint: Checkpoint, stepper: Stepper, learns: Source, held_out: Source, save: Callable[[], None]
    ) -> None:
        self.checkpoint, self.stepper, self.learns, self.held_out = checkpoint, stepper, learns, held_out
        self.save = save
        self.recipe, self.device, self.ranks = stepper.recipe, stepper.device, stepper.ranks
        self.preprocessing = Preprocessing.from_config(checkpoint.preprocessing)
        stepper.restore_optimizer(checkpoint.optimizer)
        self.tests = held_out.subset(self.ranks.share(len(held_out), 1))
        self.images: SmallImages | LargeImages
        self.test_pixels: list[Tensor] = []
        if checkpoint.settings["image_size"] == CIFAR_SIZE:
            self.images = SmallImages(learns, self.preprocessing, self.recipe.shift, self.device)
            self.test_pixels = list(self._test_batches())
        else:
            self.images = LargeImages(learns, IMAGENET_SIZE)
        self._save(checkpoint.begun)

    def run(self) -> None:
        for epoch in range(self.checkpoint.epochs_done, self.recipe.epochs):
            totals, seconds = self._learn(epoch)
            losses, errors = (totals / len(self.learns)).tolist()
            tested = (self.ranks.total(self._mistakes(len(losses))).cpu().double() / len(self.held_out)).tolist()
            note(f"Error at the last exit: {errors[-1]:.1%} in training, {tested[-1]:.1%} on held-out images.")
            for layer, (loss, error, test_error) in enumerate(zip(losses, errors, tested, strict=True)):
                row = {"train_loss": loss, "train_error": error, "test_error": test_error, "seconds": seconds}
                self.checkpoint.history.append({"epoch": epoch + 1, "layer": layer, **row})
            self._save({})

    def _learn(self, epoch: int) -> tuple[Tensor, float]:
        """What is left of an epoch. Returns each exit's summed loss and errors, and the seconds taken."""
        ranks, steps = self.ranks, ceil(len(self.learns) / self.recipe.batch_size)
        # Seeded by epoch, so that a resumed run draws the same batches as an uninterrupted one.
        random = np.random.default_rng([self.checkpoint.settings["seed"], epoch])
        rows = [batch[ranks.turns] for batch in np.array_split(random.permutation(len(self.learns)), steps)]
        random = random.spawn(ranks.size)[ranks.rank] if ranks.rank else random
        begun = {"steps": 0, "seconds": 0.0, "totals": 0.0} | self.checkpoint.begun
        done, started = int(begun["steps"]), perf_counter() - begun["seconds"]
        totals = torch.tensor(begun["totals"], device=self.device) * ranks.leads
        labels = torch.from_numpy(self.learns.labels).to(self.device)
        self.stepper.network.train()
        with progress(f"Epoch {epoch + 1} of {self.recipe.epochs}", sum(map(len, rows[done:])), "images") as advance:
            for step, pixels in enumerate(self.images.batches(rows, random, skip=done), done):
                inputs = self.preprocessing.normalise(to_device(pixels, self.device))
                share = (epoch + (step + 0.5) / steps) / self.recipe.epochs
                totals = totals + torch.stack(self.stepper.step(inputs, labels[rows[step]], share))
                advance(len(pixels))
                if step + 1 < steps and ranks.agree(perf_counter() > self.next_save):
                    so_far = self._finite(totals, epoch).tolist()
                    self._save({"steps": step + 1, "seconds": perf_counter() - started, "totals": so_far})
        return self._finite(totals, epoch), perf_counter() - started

    def _finite(self, totals: Tensor, epoch: int) -> Tensor:
        """The totals over all ranks."""
        totals = self.ranks.total(totals.clone())
        if not totals.isfinite().all():
            raise LayerlensError(f"The loss became infinite in epoch {epoch + 1}. Lower --learning-rate.")
        return totals

    def _save(self, begun: dict[str, Any]) -> None:
        checkpoint = self.checkpoint
        checkpoint.begun, checkpoint.weights = begun, self.stepper.network.state_dict()
        checkpoint.optimizer = self.stepper.optimizer_tensors() if checkpoint.epochs_done < self.recipe.epochs else {}
        started = perf_counter()
        self.save()
        self.next_save = started + max(SAVE_SECONDS, (perf_counter() - started) / SAVE_SHARE)

    def _test_batches(self) -> Iterable[Tensor]:
        return self.test_pixels or read_batches(self.tests, self.preprocessing, self.recipe.batch_size)

    @torch.no_grad()
    def _mistakes(self, exits: int) -> Tensor:
        self.stepper.network.eval()
        totals = torch.zeros(exits, device=self.device)
        remaining = torch.from_numpy(self.tests.labels).to(self.device)[:, None]
        for pixels in self._test_batches():
            logits = self.stepper.logits(self.preprocessing.normalise(to_device(pixels, self.device)))
            totals += (logits.argmax(dim=1) != remaining[: len(pixels)]).sum(dim=0)
            remaining = remaining[len(pixels) :]
        return totals
