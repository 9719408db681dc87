"""Saving a long fit now and then, so that a killed one goes on from there."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten, treespec_dumps, treespec_loads

from layerlens.files.access import Damaged
from layerlens.files.arrays import read_description, write_arrays
from layerlens.files.tensors import read_own_tensors

KEY = "layerlens-snapshot"
SNAPSHOT_SECONDS, SNAPSHOT_SHARE = 2.5, 0.4

# The number of a file, and a tensor's name in it.
Place = tuple[int, str]


class SaveClock:
    """Saves lie at least `seconds` apart, and take at most `share` of the time."""

    def __init__(self, seconds: float, share: float) -> None:
        self.seconds, self.share, self.next_save = seconds, share, perf_counter() + seconds

    @property
    def is_due(self) -> bool:
        return perf_counter() > self.next_save

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self.next_save = started + max(self.seconds, (perf_counter() - started) / self.share)


class Snapshot:
    """One head's fit. `state` starts as what an interrupted one last saved in `folder`, on the CPU, or else empty.

    Each save is a numbered file. It has the tensors that are new, and says which earlier files have the others.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.clock = folder, SaveClock(SNAPSHOT_SECONDS, SNAPSHOT_SHARE)
        self.state: dict[str, Any] = {}
        self._saved: dict[Tensor, Place] = {}
        self._last = max(self._numbers(), default=0)
        with suppress(Damaged):
            files = {self._last: read_own_tensors(self._file(self._last))}
            structure, plain, places = read_description(self._file(self._last), KEY)
            files |= {at: read_own_tensors(self._file(at)) for at in {at for at, _ in places.values()} - {self._last}}
            for leaf, (number, name) in places.items():
                plain[int(leaf)] = files[number][name]
                self._saved[files[number][name]] = (number, name)
            self.state = tree_unflatten(plain, treespec_loads(structure))

    def restore(self, **parts: Any) -> None:
        """Modules, optimisers or schedules, as they were kept."""
        for name in parts.keys() & self.state.keys():
            parts[name].load_state_dict(self.state.pop(name))

    def keep(self, **current: Any) -> None:
        """If it is time, save `state` and what is `current`. Only what has a state dict may change in place."""
        if self.clock.is_due:
            with self.clock.saving():
                changing = {name: part.state_dict() for name, part in current.items() if hasattr(part, "state_dict")}
                # A detached tensor is a new object, so it never passes for one that has been saved.
                self._save(self.state | current | tree_map_only(Tensor, Tensor.detach, changing))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _save(self, state: dict[str, Any]) -> None:
        self._last += 1
        leaves, structure = tree_flatten(state)
        tensors = {str(at): leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        new = {name: tensor for name, tensor in tensors.items() if tensor not in self._saved}
        places = {name: self._saved.get(tensor, (self._last, name)) for name, tensor in tensors.items()}
        plain = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        write_arrays(self._file(self._last), new, {KEY: [treespec_dumps(structure), plain, places]})
        self._saved = {tensor: places[name] for name, tensor in tensors.items()}
        for number in self._numbers() - {self._last, *(at for at, _ in places.values())}:
            self._file(number).unlink()

    def _numbers(self) -> set[int]:
        return {int(file.stem) for file in self.folder.glob("[0-9]*.safetensors")}

    def _file(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"
