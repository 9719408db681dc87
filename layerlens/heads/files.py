"""RUN/heads: each probe's heads, and their Laplace feature factors."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from layerlens.files.access import Damaged, require_known_version
from layerlens.files.arrays import read_description, write_arrays
from layerlens.files.tensors import read_own_tensors
from layerlens.heads.modules import BayesianHead, ConvHead, Head, LinearHead, OutputHead, TokenHead

KEY = "layerlens-heads"
VERSION = 2
KINDS = {kind.__name__: kind for kind in (LinearHead, ConvHead, TokenHead, BayesianHead, OutputHead)}
KINDS["Identity"] = OutputHead  # Its name in version 1.


def heads_file(run: Path, probe: str) -> Path:
    return run / "heads" / f"{probe}.safetensors"


def save_whiteners(whiteners: Sequence[Tensor], run: Path, probe: str) -> None:
    """The Laplace feature factors, which only the `laplace` policy needs at run time."""
    write_arrays(heads_file(run, f"{probe}-laplace"), {str(tap): whitener for tap, whitener in enumerate(whiteners)})


def load_whiteners(run: Path, probe: str) -> list[Tensor]:
    stored = read_own_tensors(heads_file(run, f"{probe}-laplace"))
    return [stored[str(tap)] for tap in range(len(stored))]


def save_heads(heads: Sequence[Head], path: Path, fitted_on: str) -> None:
    """`fitted_on` is a hash of everything that the heads depend on."""
    kinds = [{"kind": type(head).__name__, **head.arguments} for head in heads]
    described = {"version": VERSION, "fitted_on": fitted_on, "heads": kinds}
    write_arrays(path, nn.ModuleList(heads).state_dict(), {KEY: described})


def load_heads(path: Path) -> tuple[list[Head], str]:
    """The heads, and the hash that they were saved with."""
    tensors = read_own_tensors(path)
    if (described := read_description(path, KEY)) is None:
        raise Damaged(f"{path} holds no heads from `layerlens extract`.")
    require_known_version(described["version"], VERSION, path)
    heads: list[Head] = [KINDS[arguments.pop("kind")](**arguments) for arguments in described["heads"]]
    nn.ModuleList(heads).requires_grad_(False).eval().load_state_dict(tensors)
    return heads, described["fitted_on"]
