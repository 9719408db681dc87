"""The commands that show single samples."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from layerlens.cli.options import Alpha, Overwrite, Run, Seed, Sequences


def sets(
    run: Run,
    samples: Annotated[list[str] | None, Argument(metavar="[SAMPLE_ID]...", help="By default, all of test.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write Parquet instead.")] = None,
    method: Annotated[str, Option(help="nested, avcs or raps; for regression, nested, avcs or bayes.")] = "nested",
    alpha: Alpha = 0.05,
    sequences: Sequences = 1,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Show samples' prediction sets, or intervals, at each layer."""
    from layerlens.files.access import write_result
    from layerlens.report.text import show_sets
    from layerlens.sets import prediction_sets
    from layerlens.trace import load

    frame = prediction_sets(load(run), method, alpha=alpha, sequences=sequences, seed=seed).frame(samples or None)
    if output:
        write_result(frame, output, overwrite)
    print(f"Wrote {len(frame):,} rows to {output}" if output else show_sets(frame, None if samples else 3))
