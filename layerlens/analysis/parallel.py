"""Cache-sized tiles, spread over the cores. NumPy releases the GIL, so threads are enough."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, TypeVar

from layerlens.errors import LayerlensError

Item = TypeVar("Item")
Result = TypeVar("Result")

TILE_VALUES = 1 << 17
MAX_THREADS = 32


class _Thread(threading.local):
    is_worker = False


_this_thread = _Thread()


def thread_count() -> int:
    """The cores that this process may use, or LAYERLENS_THREADS. Inside a worker it is 1."""
    if _this_thread.is_worker:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("LAYERLENS_THREADS") or str(min(cores, MAX_THREADS))
    if not wanted.isdecimal() or not int(wanted):
        raise LayerlensError(f"LAYERLENS_THREADS must be a whole number above 0, but it is {wanted!r}.")
    return int(wanted)


@lru_cache(maxsize=2)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Kept, since starting threads takes as long as a small analysis. A forked `process` needs its own."""
    return ThreadPoolExecutor(threads, initializer=setattr, initargs=(_this_thread, "is_worker", True))


def _settle(futures: Iterable[Future[Any]]) -> None:
    # The garbage collector can close an abandoned map inside a worker, which must not wait for itself.
    if (running := [future for future in futures if not future.cancel()]) and not _this_thread.is_worker:
        wait(running)


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Like `map`, on threads, holding only a few results at a time. Nested calls run in place."""
    if (threads := threads or thread_count()) == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(_pool(threads, os.getpid()).submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        _settle(pending)


def spans(count: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `range(count)`."""
    step = max(1, step)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def map_tiles(function: Callable[[slice], Result], rows: int, width: int) -> list[Result]:
    """Apply `function` to slices of rows small enough to stay in cache. The calling thread takes its share."""
    tiles = spans(rows, TILE_VALUES // width)
    if len(tiles) < 4 or (threads := thread_count()) == 1:
        return list(map(function, tiles))
    results: list[Any] = [None] * len(tiles)
    waiting = enumerate(tiles)

    def work() -> None:
        try:
            for at, tile in waiting:
                results[at] = function(tile)
        finally:
            deque(waiting, 0)  # After an error, the other threads stop too.

    helpers = [_pool(threads, os.getpid()).submit(work) for _ in range(min(threads, len(tiles) // 2) - 1)]
    _this_thread.is_worker = True
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        _this_thread.is_worker = False
    return results
