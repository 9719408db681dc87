"""A model that a function in the user's own file builds: `file.py:function`."""

import runpy
import sys
from pathlib import Path

from torch import nn

from layerlens.errors import LayerlensError
from layerlens.training.seeding import seeded


def file_and_function(name: str) -> tuple[Path, str] | None:
    """None if `name` names no Python file."""
    file, _, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    return (Path(file).expanduser(), function) if file.endswith(".py") else None


def build(file: Path, function: str) -> nn.Module:
    if not file.is_file():
        raise LayerlensError(f"There is no file at {file}.")
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, folder := str(file.resolve().parent))
    try:
        make = runpy.run_path(str(file), run_name=file.stem).get(function)
        # Seeded, so that layers which the function leaves untrained are the same when a run is resumed.
        with seeded(0):
            module = make() if callable(make) else None
    except Exception as error:  # The user's code can raise anything.
        raise LayerlensError(f"{file}:{function} failed. {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not callable(make):
        raise LayerlensError(f"{file} has no function {function!r}. Write {file}:NAME, where NAME() returns the model.")
    if not isinstance(module, nn.Module):
        raise LayerlensError(f"{file}:{function} must return a torch.nn.Module, but returned {type(module).__name__}.")
    return module
