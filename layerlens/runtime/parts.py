"""A run's model and heads, loaded and checked against what its trace was made from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from layerlens.errors import LayerlensError
from layerlens.files.weights import weights_hash
from layerlens.heads.modules import Head
from layerlens.models.adapters import load_model
from layerlens.models.adapters.base import Adapter, Origin
from layerlens.models.adapters.user_code import file_and_function
from layerlens.models.description import Description
from layerlens.models.entry import Entry
from layerlens.models.signature import Inputs


@dataclass(frozen=True)
class Parts:
    """`example` is any batch that the model takes. `code` is the `file.py:function` that built it, if one did."""

    run: Path
    description: Description
    entry: Entry
    example: Inputs
    heads: list[Head]
    namings: list[list[str]]
    code: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        """The classes in a user's file cannot be imported by name, so that file builds the model again."""
        if self.code is None:
            return Parts, tuple(vars(self).values())
        return _rebuilt, (vars(self) | {"entry": None}, self.entry.model.state_dict())


def _rebuilt(fields: dict[str, Any], weights: dict[str, Tensor]) -> Parts:
    parts = Parts(**fields)
    entry = Entry(load_model(fields["code"]).module, parts.description.signature, parts.example)
    entry.model.load_state_dict(weights)
    return replace(parts, entry=entry)


def recorded_model(
    run: Path, origin: Origin | None, model: str | Path | nn.Module | None, weights: str | Path | None
) -> Adapter:
    """`model` and `weights` stand in for those that the run records. Only code that the user names is run."""
    if model is None:
        if origin is None:
            raise LayerlensError(
                f"{run} was made from a module in Python. Give it as model=, or as --model file.py:function."
            )
        if file_and_function(origin.model):
            raise LayerlensError(
                f"{run} was made from Python code, which is only run when you name it. "
                f"If you trust it, pass --model {origin.model} (model= in Python)."
            )
        model = origin.model
    if weights is None and origin and not isinstance(model, nn.Module):
        weights = origin.weights
    return load_model(model, weights)


def code_of(adapter: Adapter) -> str | None:
    return adapter.origin.model if adapter.origin and file_and_function(adapter.origin.model) else None


def require_same(run: Path, part: str, module: nn.Module, recorded_hash: str) -> None:
    if weights_hash(module) != recorded_hash:
        raise LayerlensError(f"These are not the {part} that {run} was made with. Restore them, or extract again.")


def changed_code(run: Path) -> LayerlensError:
    return LayerlensError(
        f"The model has the weights that {run} was made with, but gives other outputs, so its code has changed. "
        "Restore it, or extract again."
    )
