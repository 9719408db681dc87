"""From a MODEL argument to a module, with what is known about its inputs and classes."""

import difflib
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.models import is_model, split_model_name_tag
from torch import nn

from layerlens.data.hub import downloading
from layerlens.data.images import Preprocessing
from layerlens.errors import LayerlensError
from layerlens.files.weights import load_weights, read_weights, without_wrappers
from layerlens.training.checkpoints import Checkpoint, read_checkpoint


@dataclass(frozen=True)
class Model:
    """`namings` lists the model's own classes, once for each way of naming them, the most readable first.

    It is None for weights that say nothing about their classes.
    """

    module: nn.Module
    name: str
    preprocessing: Preprocessing
    namings: list[list[str]] | None = None
    checkpoint: Checkpoint | None = None
    # The arguments that load it again from any folder. A module that was passed in has none.
    source: dict[str, str | None] | None = None


def load_model(model: str | Path | nn.Module, weights: str | Path | None = None, *, pretrained: bool = True) -> Model:
    """`model` is a timm name, a checkpoint from `train`, `file.py:function`, or a module."""
    name = str(model) if isinstance(model, str | Path) else type(model).__name__
    file, _, function = name.rpartition(":")
    source: dict[str, str | None] | None = {"model": name, "weights": str(Path(weights).resolve()) if weights else None}
    if isinstance(model, nn.Module):
        source = None
        if weights:
            raise LayerlensError("`weights` is for a model given by name. Load them into the module yourself.")
        module = _unwrapped(model)
    elif file.endswith(".py") or name.endswith(".py"):
        module = _unwrapped(_from_code(Path(file or name).expanduser(), function if file else ""))
        source = {**(source or {}), "model": f"{Path(file).expanduser().resolve()}:{function}"}
        if weights:
            load_weights(module, read_weights(Path(weights)), f"{weights} does not fit {name}")
    elif (path := Path(name).expanduser()).is_file():
        return _from_checkpoint(path, weights)
    else:
        module = _from_timm(name, Path(weights) if weights else None, pretrained)
    described = getattr(module, "pretrained_cfg", None)
    preprocessing = Preprocessing.from_config(resolve_data_config(model=module) if described else {})
    return Model(module, name, preprocessing, _namings(module) if described else None, source=source)


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return getattr(module, "_orig_mod", module)


def _from_checkpoint(path: Path, weights: str | Path | None) -> Model:
    if weights:
        raise LayerlensError(f"{path} is a checkpoint, which holds its own weights. Drop --weights.")
    checkpoint = read_checkpoint(path)
    if checkpoint.epochs_done < checkpoint.settings["epochs"]:
        raise LayerlensError(
            f"{path} is unfinished, at epoch {checkpoint.epochs_done} of {checkpoint.settings['epochs']}. "
            "Run the same `layerlens train` again to finish it."
        )
    preprocessing = Preprocessing.from_config(checkpoint.preprocessing)
    name = checkpoint.settings["architecture"]
    return Model(
        checkpoint.network(path), name, preprocessing, [checkpoint.classes], checkpoint, {"model": str(path.resolve())}
    )


def _from_code(file: Path, function: str) -> nn.Module:
    if not file.is_file():
        raise LayerlensError(f"There is no file at {file}.")
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, str(file.resolve().parent))
    try:
        build = runpy.run_path(str(file), run_name=file.stem).get(function)
        # Seeded, so that layers which the function leaves untrained are the same when a run is resumed.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = build() if callable(build) else None
    except Exception as error:  # The user's code can raise anything.
        raise LayerlensError(f"{file}:{function} failed. {type(error).__name__}: {error}") from error
    if not callable(build):
        raise LayerlensError(f"{file} has no function {function!r}. Write {file}:NAME, where NAME() returns the model.")
    if not isinstance(module, nn.Module):
        raise LayerlensError(f"{file}:{function} must return a torch.nn.Module, but returned {type(module).__name__}.")
    return module


def _from_timm(name: str, weights: Path | None, pretrained: bool) -> nn.Module:
    name = name.removeprefix("timm/")
    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        architecture, tag = split_model_name_tag(name)
        if not is_model(architecture) or (tag and name not in timm.list_pretrained()):
            near = difflib.get_close_matches(name, timm.list_pretrained())
            raise LayerlensError(
                f"{name} is not a timm model, a checkpoint file or file.py:function."
                + (f" The nearest timm names: {', '.join(near)}." if near else "")
            )
    if weights:
        return _with_local_weights(name, weights)
    with downloading(f"the weights of {name}", "You can give a local file with --weights."):
        return timm.create_model(name, pretrained=pretrained)


def _with_local_weights(name: str, file: Path) -> nn.Module:
    weights = without_wrappers(read_weights(file))
    module: Any = timm.create_model(name)
    classifier = module.pretrained_cfg.get("classifier")
    own = weights.get(f"{classifier if isinstance(classifier, str) else classifier and classifier[0]}.weight")
    if own is not None and len(own) != module.num_classes:
        module.reset_classifier(len(own))
    load_weights(module, weights, f"{file} does not fit {name}")
    return module


def _namings(module: Any) -> list[list[str]] | None:
    config, count = module.pretrained_cfg, getattr(module, "num_classes", None)
    if len(names := config.get("label_names") or ()) == count and count:
        return [list(names)]
    if not count or count != config.get("num_classes") or not (subset := infer_imagenet_subset(module)):
        return None
    info = ImageNetInfo(subset)
    described = [[info.index_to_description(label, full) for label in range(count)] for full in (False, True)]
    return [[text.split(",")[0] for text in described[0]], *described, info.label_names()]
