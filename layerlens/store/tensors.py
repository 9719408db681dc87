"""torch's own files, read without running any code from them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from layerlens.errors import LayerlensError
from layerlens.store.files import reading


def read_tensors(path: Path) -> Any:
    with reading(path):
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
            raise LayerlensError(
                f"{path} is damaged, or holds more than tensors and would run code as it loads. If you trust it, "
                "load it yourself and save only tensors: a model's state_dict(), or a dict of logits and labels."
            ) from error
