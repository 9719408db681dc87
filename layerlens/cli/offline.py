"""The commands that need no model, and never load torch."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from layerlens.cli.options import Alpha, Overwrite, Runs, Seed, Sequences, numbers

On = Annotated[
    str | None,
    Option(
        metavar="TRANSFORM",
        help="In place of the softmax, use a calibrator (scaled, vector or isotonic), or product, caching, ensemble "
        "or laplace.",
    ),
]


def analyze(
    runs: Runs,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="GROUP",
            help="calibration, calibrators, decisions, policies, anytime or sets. "
            "By default all, but calibrators only on a small run.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Also give results for each class, prediction, or value of a kept column."),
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
    """Compute the tables, and answer the main questions from them. Several runs are compared too."""
    from layerlens import tables
    from layerlens.report.comparison import chance_warnings
    from layerlens.report.summary import summarise, summarise_briefly, summarise_comparison
    from layerlens.tables.saving import distinct_runs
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
        analysis = tables.analyze(trace, only=groups, on=on, by=by, **options)
        is_compared = len(compared) > 1 and trace in compared
        print(summarise_briefly(trace, analysis) if is_compared else summarise(trace, analysis, on))
    if len(compared) > 1:
        named = shlex.join(str(trace.path) for trace in compared)
        print(summarise_comparison(tables.compare(compared), named))


def figures(
    runs: Runs,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="By default RUN/figures.")] = None,
    formats: Annotated[str, Option("--format", metavar="A,B", help="Any of png, pdf and svg.")] = "png,pdf",
    on: On = None,
    no_samples: Annotated[
        bool, Option("--no-samples", help="Leave your samples' ids, pictures, text and metadata out of every file.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Draw every figure, print every table, and write report.html."""
    from layerlens.figures import regenerate
    from layerlens.report.text import wrapped
    from layerlens.report.wording import counted

    results = regenerate(
        runs, output, formats=formats.lower().split(","), on=on, samples=not no_samples, overwrite=overwrite
    )
    made = {name for drawn in results for name in (*drawn.figures, *drawn.tables)}
    lacks = (lack for lack, names in results[0].missing.items() if set(names) - made)
    remedies = dict.fromkeys("a full `layerlens analyze`" if lack.startswith("the table") else lack for lack in lacks)
    if remedies and not no_samples:
        print(wrapped(f"Further figures would need {'; '.join(remedies)}."))
    for drawn in results:
        counts = f"{counted(len(drawn.figures), 'figure')}, {counted(len(drawn.tables), 'table')}"
        print(f"Wrote {counts} and {drawn.folder / 'report.html'}")
