"""The command that makes a run from other people's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from layerlens.cli.options import Group, Keep, OutputRun, Overwrite, Seed, numbers

if TYPE_CHECKING:
    from layerlens.trace import BaseTrace


def announce(trace: "BaseTrace", understood: Sequence[str] = ()) -> None:
    from layerlens.report.summary import chance_warning, headline

    lines = [chance_warning(trace), *understood, f"Wrote {trace.path}: {headline(trace)}."]
    print("\n".join([*filter(None, lines), f"Next: layerlens analyze {trace.path}"]))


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
    keep: Keep = None,
    group: Group = None,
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
        keep=keep or (),
        group=group,
        seed=seed,
    )
    imported = import_files(files, options)
    saved = imported.trace.save(output, overwrite=overwrite)
    announce(saved, imported.lines(saved))
