"""Cache-sized tiles, spread over the cores. NumPy releases the GIL, so threads are enough."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TILE_VALUES = 1 << 17
MAX_THREADS = 32

_this_thread = threading.local()


def thread_count() -> int:
    """The cores that this process may use, or LAYERLENS_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("LAYERLENS_THREADS", min(cores, MAX_THREADS)))


def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Like `map`, on threads, holding only a few results at a time. Nested calls run in place."""
    threads = threads or thread_count()
    if threads == 1 or getattr(_this_thread, "is_worker", False):
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_this_thread, "is_worker", True))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def spans(count: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover `range(count)`."""
    step = max(1, step)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def map_tiles(function: Callable[[slice], Result], rows: int, width: int) -> list[Result]:
    """Apply `function` to slices of rows small enough to stay in cache."""
    tiles = spans(rows, TILE_VALUES // width)
    threads = max(1, min(thread_count(), len(tiles) // 2))
    batches = spans(len(tiles), -(-len(tiles) // (4 * threads)))
    done = thread_map(lambda batch: [function(tile) for tile in tiles[batch]], batches, threads)
    return [result for batch in done for result in batch]
