"""Saving a long fit now and then, so that a killed one goes on from there."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from layerlens.store.arrays import read_description, write_arrays
from layerlens.store.files import Damaged
from layerlens.store.tensors import read_own_tensors

KEY = "layerlens-snapshot"
SNAPSHOT_SECONDS, SNAPSHOT_SHARE = 3.0, 0.2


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
    """One head's fit. `state` starts as what an interrupted one last saved in `file`, on the CPU, or else empty."""

    def __init__(self, file: Path) -> None:
        self.file, self.clock = file, SaveClock(SNAPSHOT_SECONDS, SNAPSHOT_SHARE)
        self.state: dict[str, Any] = {}
        with suppress(Damaged):
            tensors, (structure, plain) = read_own_tensors(file), read_description(file, KEY)
            leaves = [tensors.get(str(at), value) for at, value in enumerate(plain)]
            self.state = tree_unflatten(leaves, treespec_loads(structure))

    def restore(self, **parts: Any) -> None:
        """Modules, optimisers or schedules, as they were kept."""
        for name in parts.keys() & self.state.keys():
            parts[name].load_state_dict(self.state.pop(name))

    def keep(self, **current: Any) -> None:
        """If it is time, save `state` and what is `current`: whatever has a state dict, or could be in one."""
        if self.clock.is_due:
            with self.clock.saving():
                stated = {name: part.state_dict() for name, part in current.items() if hasattr(part, "state_dict")}
                leaves, structure = tree_flatten(self.state | current | stated)
                tensors = {str(at): leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
                plain = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                write_arrays(self.file, tensors, {KEY: [treespec_dumps(structure), plain]})
