"""The commands that need no model, and never load torch."""

from pathlib import Path
from typing import Annotated

from typer import Option

from layerlens.cli.options import Alpha, On, Overwrite, Runs, Seed, Sequences, numbers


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
    from layerlens.report.summary import chance_warnings, headline, summarise, summarise_comparison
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
