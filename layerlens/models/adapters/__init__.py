"""From a MODEL argument to its adapter, which alone knows that family's loading, inputs, taps and classes."""

from pathlib import Path

from torch import nn

from layerlens.errors import LayerlensError
from layerlens.files.weights import load_weights, read_weights
from layerlens.models.adapters import timm_models, transformers_models, user_code
from layerlens.models.adapters.base import Adapter, Origin
from layerlens.models.adapters.trained import CheckpointAdapter


def load_model(model: str | Path | nn.Module, weights: str | Path | None = None, *, pretrained: bool = True) -> Adapter:
    """`model` is a timm or transformers name, a checkpoint from `train`, `file.py:function`, or a module."""
    if isinstance(model, nn.Module):
        if weights:
            raise LayerlensError("`weights` is for a model given by name. Load them into the module yourself.")
        return _adapted(_unwrapped(model), type(model).__name__, None)
    name, file = str(model), Path(weights).expanduser() if weights else None
    recorded = str(file.absolute()) if file else None
    if code := user_code.file_and_function(name):
        module = _unwrapped(user_code.build(*code))
        if file:
            load_weights(module, read_weights(file), f"{file} does not fit {name}")
        return _adapted(module, name, Origin(f"{code[0].resolve()}:{code[1]}", recorded))
    if transformers_models.is_transformers_name(name):
        if weights:
            raise LayerlensError("A transformers model brings its own weights. Give its folder, and drop --weights.")
        place = str(Path(name).expanduser().absolute()) if Path(name).expanduser().is_dir() else name
        return _adapted(transformers_models.create(place, pretrained), name, Origin(place))
    if Path(name).expanduser().is_file():
        if weights:
            raise LayerlensError(f"{name} is a checkpoint, which holds its own weights. Drop --weights.")
        return CheckpointAdapter(Path(name).expanduser())
    return _adapted(timm_models.create(name, file, pretrained), name, Origin(name, recorded))


def may_take_text(model: str | Path | nn.Module) -> bool:
    """Without loading it. Only a transformers model can, which a user's code may return too."""
    if isinstance(model, nn.Module):
        return transformers_models.is_from_transformers(model)
    return bool(user_code.file_and_function(str(model))) or transformers_models.is_transformers_name(str(model))


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return getattr(module, "_orig_mod", module)


def _adapted(module: nn.Module, name: str, origin: Origin | None) -> Adapter:
    if transformers_models.is_from_transformers(module):
        return transformers_models.TransformersAdapter(module, name, origin)
    return (timm_models.TimmAdapter if timm_models.is_from_timm(module) else Adapter)(module, name, origin)
