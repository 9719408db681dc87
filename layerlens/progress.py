"""Progress bars, on stderr."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

LOG_EVERY_SECONDS = 30


class _Rate(TextColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.{1 if speed >= 1 else 3}f} {self.text_format}/s" if speed else "")


def _console() -> Console:
    """Under torchrun, only the first process speaks."""
    return Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


@contextmanager
def progress(description: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Show a bar with the rate and the time left. Yields the function that advances it."""
    console = _console()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        _Rate(unit),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    task = bar.add_task(description, total=total)
    logged = monotonic()

    def advance(steps: int) -> None:
        nonlocal logged
        bar.advance(task, steps)
        # A scheduler's log file cannot be redrawn, so it gets a line now and then.
        if not (console.is_terminal or console.is_jupyter) and monotonic() - logged > LOG_EVERY_SECONDS:
            logged = monotonic()
            console.print(bar.get_renderable())

    with bar:
        yield advance


def note(message: str) -> None:
    _console().print(message, markup=False, highlight=False, soft_wrap=True)
