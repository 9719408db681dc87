"""`train`: all exits of a network together, into a checkpoint that can be resumed."""

import glob
import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from layerlens.data.batches import without_unreadable
from layerlens.data.classes import relabel
from layerlens.data.images import Preprocessing, decode
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.data.splits import limited, share_of, split
from layerlens.devices import choose_device
from layerlens.errors import LayerlensError, require_choice
from layerlens.files.access import Damaged, digest, discard_half_written, read_parquet, write_parquet
from layerlens.progress import note
from layerlens.ranks import Ranks, joined
from layerlens.trace.folder.runs import exclusive
from layerlens.training.architectures import ARCHITECTURES, CIFAR_SIZE, IMAGENET_SIZE, build_network
from layerlens.training.checkpoints import Checkpoint, read_checkpoint
from layerlens.training.epochs import Training
from layerlens.training.recipes import Recipe, choose_recipe
from layerlens.training.seeding import seeded
from layerlens.training.stepper import Stepper

# The metadata key under which a history file names its checkpoint.
HISTORY_OF = b"layerlens-history-of"


def train(
    architecture: str,
    data: str | Path,
    output: str | Path,
    *,
    test: str | Path | None = None,
    label: str | None = None,
    limit: int | None = None,
    skip_unreadable: bool = False,
    recipe: str = "short",
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    image_size: int | None = None,
    precision: str = "auto",
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Train an early-exit network on all of its exits together, or resume its training.

    Parameters
    ----------
    architecture : "msdnet-small", "msdnet-medium", "msdnet-large", "vit-small" or "vit-large".
    data : the path of labelled images.
    output : the checkpoint file.
    test : the path of held-out images. By default the test part of `data`, or else 30% of it.
    label : the column of a table that holds the classes.
    limit : take a seeded this many samples from each path.
    skip_unreadable : leave out images that cannot be decoded.
    recipe : "short", or "paper" for the published one.
    epochs, batch_size, learning_rate : changes to the recipe.
    image_size : 32 or 224. By default the one that suits the images.
    precision : "auto" (mixed where that is faster), "float32" or "bfloat16".
    device : "cuda", "cuda:N", "mps" or "cpu". By default the first that works.
    seed : seeds the weights, the splits and the batches.
    overwrite : replace a checkpoint that was made with other settings.

    Returns
    -------
    The history, one row per epoch and exit, which is also saved beside the checkpoint.
    """
    require_choice("architecture", architecture, ARCHITECTURES)
    output, chosen_device = Path(output).expanduser(), choose_device(device)
    changes = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    has_own_gpu = device in (None, "cuda") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    with joined(chosen_device if has_own_gpu and chosen_device.type == "cuda" else None) as ranks, ExitStack() as locks:
        if ranks.size > 1 and chosen_device.type == "mps":
            raise LayerlensError("Processes cannot share a training on MPS. Start one, or pass --device cpu.")
        learns, held_out = _sources(data, test, label, limit, seed, ranks)
        if skip_unreadable:
            (learns, held_out), _ = without_unreadable(learns, held_out)
        size = _suitable_size(learns) if image_size is None else image_size
        plan = _with_changes(choose_recipe(recipe, architecture, size), changes)
        kept_back = share_of(learns, plan.reserve, seed, "reserve")
        reserved, learns = learns.fingerprints[kept_back], learns.subset(~kept_back)
        fresh = _untrained(architecture, size, seed, plan, learns, reserved)
        if ranks.leads:
            locks.enter_context(exclusive(output.with_name(f".{output.name}.lock"), output))
        if min(plan.batch_size, len(learns)) < 2 * ranks.size and ranks.size > 1:
            raise LayerlensError(f"A batch is divided among {ranks.size} processes, so raise --batch-size.")
        checkpoint = _resume_or(fresh, learns, output, overwrite)
        _require_own_history(output)
        if ranks.leads:
            for file in (output, _history_file(output)):
                discard_half_written(file.parent, glob.escape(file.name))

        def save() -> None:
            if ranks.leads:
                checkpoint.save(output)
                _save_history(checkpoint, output)

        if checkpoint.epochs_done < plan.epochs:
            stepper = Stepper(checkpoint.network(output), plan, chosen_device, precision, ranks)
            Training(checkpoint, stepper, learns, held_out, save).run()
        elif ranks.leads:
            _save_history(checkpoint, output)
        ranks.wait()
    return pd.DataFrame(checkpoint.history)


def _untrained(
    architecture: str, size: int, seed: int, plan: Recipe, learns: Source, reserved: np.ndarray
) -> Checkpoint:
    crop = 1.0 if size == CIFAR_SIZE else 0.875
    preprocessing = Preprocessing((3, size, size), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, crop_pct=crop)
    classes = list(learns.classes or ())
    settings = {"architecture": architecture, "image_size": size, "seed": seed, **asdict(plan)}
    settings["data"] = digest(learns.fingerprints, learns.labels, classes)
    with seeded(seed):
        weights = build_network(architecture, len(classes), size).state_dict()
    return Checkpoint(settings, classes, asdict(preprocessing), learns.fingerprints, reserved, weights=weights)


def _sources(
    data: str | Path, test: str | Path | None, label: str | None, limit: int | None, seed: int, ranks: Ranks
) -> tuple[Source, Source]:
    main, separate = open_data(data, test, label=label, to_fit=True)
    if main.kind != "images":
        raise LayerlensError(f"These networks take images, but {main.name} is a table of features.")
    if separate:
        separate = ranks.fingerprinted(limited(relabel(separate, main.classes or ()), limit, seed))
    splits = split(ranks.fingerprinted(limited(main, limit, seed)), separate, seed)
    learns = splits.train.subset(splits.train.labelled)
    if len(np.unique(learns.labels)) < 2:
        raise LayerlensError(f"Training needs labelled images of at least 2 classes, and {main.name} has fewer.")
    return learns, splits.held_out.subset(splits.held_out.labelled)


def _suitable_size(source: Source) -> int:
    first = decode(next(source.records()), source.ids[0])
    return CIFAR_SIZE if min(first.size) <= 2 * CIFAR_SIZE else IMAGENET_SIZE


def _with_changes(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    given = {name: value for name, value in changes.items() if value is not None}
    for name, value in given.items():
        if not value > 0:
            raise LayerlensError(f"--{name.replace('_', '-')} must be above 0, but it is {value}.")
    return replace(recipe, **given)


def _resume_or(fresh: Checkpoint, learns: Source, output: Path, overwrite: bool) -> Checkpoint:
    if output.is_dir():
        raise LayerlensError(f"{output} is a folder, but a checkpoint is one file. Try -o {output}/model.safetensors.")
    if not output.exists():
        return fresh
    try:
        present = read_checkpoint(output)
    except Damaged:
        what = "something other than a whole checkpoint"
    else:
        wanted = fresh.settings | {"data": digest(present.fingerprints_of(learns), learns.labels, fresh.classes)}
        if present.settings == wanted:
            note(f"{output} has {present.epochs_done} of {fresh.settings['epochs']} epochs already.")
            return present
        changed = [key for key, value in wanted.items() if present.settings.get(key) != value]
        what = f"a checkpoint with other {', '.join(changed)}"
    if not overwrite:
        raise LayerlensError(f"{output} holds {what}. Choose another name, or pass --overwrite to replace it.")
    return fresh


def _history_file(output: Path) -> Path:
    return output.with_name(f"{output.name.removesuffix('.safetensors')}.history.parquet")


def _require_own_history(output: Path) -> None:
    """The history file is ours if it names this checkpoint, or only repeats the history that the checkpoint holds."""
    file = _history_file(output)
    if not file.exists():
        return
    with suppress(Damaged):
        stored = read_parquet(file)
        if (stored.schema.metadata or {}).get(HISTORY_OF) == output.name.encode():
            return
        recorded = pa.Table.from_pylist(read_checkpoint(output).history[: len(stored)])
        if stored.to_pandas().equals(recorded.to_pandas()):
            return
    raise LayerlensError(f"{file} is in the way: it is not the history of {output.name}. Move it, or use another -o.")


def _save_history(checkpoint: Checkpoint, output: Path) -> None:
    if checkpoint.history and not checkpoint.begun:
        history = pa.Table.from_pylist(checkpoint.history, metadata={HISTORY_OF: output.name})
        write_parquet(history, _history_file(output))
