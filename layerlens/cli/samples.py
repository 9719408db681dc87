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
    from layerlens.report.wording import counted
    from layerlens.sets import prediction_sets
    from layerlens.trace import load

    frame = prediction_sets(load(run), method, alpha=alpha, sequences=sequences, seed=seed).frame(samples or None)
    if output:
        write_result(frame, output, overwrite)
    print(f"Wrote {counted(len(frame), 'row')} to {output}" if output else show_sets(frame, None if samples else 3))


def samples(
    run: Run,
    sort: Annotated[
        str | None, Option(help="suspect, hard, unsure or wrong. By default suspect, or unsure without labels.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write .parquet, .csv, or a page: .html.")
    ] = None,
    top: Annotated[
        int | None, Option(metavar="N", min=1, help="By default 20 in the terminal, 100 on a page, and all in a table.")
    ] = None,
    split: Annotated[str | None, Option(help="Only train, cal or test.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="DATA", help="Where to find the pictures or texts that the run lacks.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Rank suspect labels, and hard, unsure or confidently wrong samples."""
    from layerlens.report.sample_page import listing, require_writable, write_ranking
    from layerlens.report.wording import counted
    from layerlens.tables.samples import ranking
    from layerlens.trace import load

    is_page = output is not None and require_writable(output, overwrite) == ".html"
    trace, find = load(run), None
    if data:
        from layerlens.data.previews import preview_finder

        find = preview_finder(trace, data)
    top = top or (100 if is_page else None if output else 20)
    frame = ranking(trace, sort, top=top, split=split, paths=is_page, find=find)
    if output:
        write_ranking(frame, trace, output)
    print(f"Wrote {counted(len(frame), 'sample')} to {output}" if output else listing(frame))
