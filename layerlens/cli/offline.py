"""The commands that need no model, and never load torch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from layerlens.cli.options import Alpha, On, OutputRun, Overwrite, Run, Runs, Seed, Sequences, numbers

if TYPE_CHECKING:
    from layerlens.trace import BaseTrace


def announce(trace: "BaseTrace", understood: Sequence[str] = ()) -> None:
    from layerlens.tables.summary import chance_warning, headline

    lines = [chance_warning(trace), *understood, f"Wrote {trace.path}: {headline(trace)}."]
    text = "\n".join([*filter(None, lines), f"Next: layerlens analyze {trace.path}"])
    # The run is written by now, so a class name that the terminal lacks must not end in an error.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def import_(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help=".npz, .npy, .pt, .safetensors or a table: one, or one per layer.")
    ],
    output: OutputRun,
    labels: Annotated[str | None, Option(metavar="FILE", help="If they are in a file of their own, or `none`.")] = None,
    classes: Annotated[Path | None, Option(metavar="FILE", help="Class names, in the order of the logits.")] = None,
    key: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="Name a key or column, as in labels=truth.")
    ] = None,
    match: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Match the labels' rows by this column, by OUTPUTS=LABELS, or by `position`."),
    ] = None,
    labels_are: Annotated[str | None, Option(help="names or indices, if the labels could be either.")] = None,
    layers: Annotated[str | None, Option(metavar="A,B,...", help="The layers' names, in order.")] = None,
    cost: Annotated[str | None, Option(metavar="C,...", help="Each layer's cumulative cost.")] = None,
    split: Annotated[str | None, Option(help="Put every sample in `test`, or in `cal`.")] = None,
    probabilities: Annotated[
        bool | None, Option("--probabilities/--logits", help="What the values are, if their names do not tell.")
    ] = None,
    logs: Annotated[bool, Option("--log-probabilities", help="The values are log-probabilities.")] = False,
    order: Annotated[str | None, Option(help="layers-first or samples-first, if the shape cannot tell.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Make a run from logits, or predictions, cached elsewhere."""
    from layerlens.importers.reading import Options, import_files

    options = Options(
        labels=labels,
        classes=classes,
        keys={role: name for role, _, name in (pair.partition("=") for pair in key or ())},
        layers=layers.split(",") if layers else None,
        match=match,
        labels_are=labels_are,
        cost=numbers(cost, float),
        split=split,
        probabilities=probabilities,
        raw=False if logs else None,
        order=order,
        seed=seed,
    )
    imported = import_files(files, options)
    saved = imported.trace.save(output, overwrite=overwrite)
    announce(saved, imported.lines(saved))


def analyze(
    runs: Runs,
    only: Annotated[
        list[str] | None, Option(metavar="GROUP", help="calibration, decisions, policies, anytime or sets.")
    ] = None,
    on: On = None,
    bins: Annotated[int, Option(min=1, max=10_000, help="Bins for ECE and reliability diagrams.")] = 15,
    binning: Annotated[str, Option(help="Bins of equal width or equal mass.")] = "width",
    alpha: Alpha = 0.05,
    sequences: Sequences = 1,
    product_weights: Annotated[
        str | None, Option(metavar="W,...", help="One weight, or one per exit. By default j / E.")
    ] = None,
    product_clip: Annotated[float | None, Option(help="The product's upper limit on a logit.")] = None,
    product_softplus: Annotated[bool, Option("--product-softplus", help="Softplus in place of ReLU.")] = False,
    seed: Seed = 0,
) -> None:
    """Compute the tables, and print what they show. Several runs are compared too."""
    from layerlens import tables
    from layerlens.tables.saving import distinct_runs
    from layerlens.tables.summary import chance_warnings, headline, summarise, summarise_comparison
    from layerlens.trace import Trace, load

    product = {"weights": numbers(product_weights, float), "clip": product_clip, "softplus": product_softplus}
    options = {
        "bins": bins,
        "binning": binning,
        "alpha": alpha,
        "sequences": sequences,
        "seed": seed,
        "product": product,
    }
    groups = [group for text in only for group in text.split(",")] if only else None
    traces = [load(run) for run in distinct_runs(runs)]
    compared = [trace for trace in traces if isinstance(trace, Trace) and on is None]
    for warning in chance_warnings(traces) if len(compared) > 1 else ():
        print(warning)
    for trace in traces:
        analysis = tables.analyze(trace, only=groups, on=on, **options)
        print(f"{trace.path}: {headline(trace)}" if len(compared) > 1 else summarise(trace, analysis))
    if len(compared) > 1:
        print(f"\n{summarise_comparison(tables.compare(compared))}")


def figures(
    runs: Runs,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="By default RUN/figures.")] = None,
    formats: Annotated[str, Option("--format", metavar="A,B", help="Any of png, pdf and svg.")] = "png,pdf",
    on: On = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw every figure, print every table, and write report.html."""
    from layerlens.figures import regenerate

    results = regenerate(runs, output, formats=formats.lower().split(","), on=on, overwrite=overwrite)
    made = {name for drawn in results for name in (*drawn.figures, *drawn.tables)}
    for drawn in results:
        print(f"Wrote {len(drawn.figures)} figures, {len(drawn.tables)} tables and {drawn.folder / 'report.html'}")
    for lack, names in results[0].missing.items():
        if absent := sorted(set(names) - made):
            print(f"Not made without {lack}: {', '.join(absent)}")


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
    from layerlens.sets import prediction_sets
    from layerlens.tables.text import show_sets
    from layerlens.trace import load

    frame = prediction_sets(load(run), method, alpha=alpha, sequences=sequences, seed=seed).frame(samples or None)
    if output:
        write_result(frame, output, overwrite)
    print(f"Wrote {len(frame):,} rows to {output}" if output else show_sets(frame, None if samples else 3))
