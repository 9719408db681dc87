"""The commands that run a model, and so load torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from layerlens.cli import importing, offline
from layerlens.cli.allocator import keep_freed_memory
from layerlens.cli.options import (
    BatchSize,
    Data,
    Device,
    Group,
    Keep,
    Label,
    Limit,
    Model,
    OutputRun,
    Overwrite,
    Seed,
    SkipUnreadable,
    Taps,
    Test,
    Text,
    numbers,
)


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The run folder.")] = Path("runs/demo"),
    overwrite: Overwrite = False,
) -> None:
    """Train a small network on digits, then extract, analyze and draw."""
    from layerlens.demo import TARGET, extract_digits
    from layerlens.planning import plan
    from layerlens.tables.saving import save_policy

    trace = extract_digits(output, overwrite=overwrite)
    save_policy(plan(trace, accuracy=TARGET, cost="macs"), trace)
    offline.analyze([output])
    offline.figures([output], overwrite=overwrite)
    print("Next, for your own model: layerlens extract MODEL DATA -o RUN")


def layers(
    model: Model,
    taps: Taps = None,
    shape: Annotated[str | None, Option(metavar="C,H,W", help="One input's shape, if the model gives none.")] = None,
) -> None:
    """List a model's tap points, shapes and cumulative cost."""
    from layerlens.extract import list_layers
    from layerlens.report.text import grid

    frame = list_layers(model, taps=taps, shape=numbers(shape, int))
    frame = frame.assign(shape=[" x ".join(map(str, shape)) for shape in frame["shape"]], macs=frame["macs"] / 1e6)
    formats = {"layer": ("layer", "d"), "name": ("name", "s"), "shape": ("channels x positions", "s")}
    print(grid(frame, formats | {"macs": ("million MACs", ",.2f"), "cost": ("cost", ".1%")}))


def extract(
    model: Model,
    data: Data,
    output: OutputRun,
    test: Test = None,
    limit: Limit = None,
    probe: Annotated[str | None, Option(help="linear (the default), paper or strong.")] = None,
    taps: Taps = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="Local weights, in place of the hub's.")] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, in the order of the model's outputs.")
    ] = None,
    classifier: Annotated[
        bool, Option(help="End in the model's own classifier, if its classes are the data's.")
    ] = True,
    fit_to: Annotated[
        str | None, Option(help="labels, or model for its own answers. By default labels, if any.")
    ] = None,
    text: Text = None,
    max_length: Annotated[int | None, Option(metavar="TOKENS", help="By default, as many as the model takes.")] = None,
    label: Label = None,
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to regress on.")] = None,
    keep: Keep = None,
    group: Group = None,
    folds: Annotated[
        int | None, Option(metavar="K", help="Let `samples` rank the training samples too, in K parts. Try 5.")
    ] = None,
    previews: Annotated[bool, Option(help="Keep small pictures or texts of the samples that rank worst.")] = True,
    corrupt: Annotated[
        list[str] | None,
        Option(metavar="KIND:LEVELS", help="Also test under noise, blur, brightness or all, as in blur:1,2."),
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    image_size: Annotated[int | None, Option(metavar="PIXELS", help="By default, the model's own.")] = None,
    crop: Annotated[float | None, Option(help="The share of the short side to keep. By default, the model's.")] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Of pixels in 0..1. One number reads images as grey.")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="As --mean.")] = None,
    interpolation: Annotated[
        str | None, Option(metavar="NAME", help="bilinear, bicubic... By default, the model's.")
    ] = None,
    precision: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    device: Device = None,
    batch_size: BatchSize = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Run a model once, and save its logits at every layer."""
    from layerlens.extract import extract
    from layerlens.importers.class_files import read_class_file

    keep_freed_memory()
    trace = extract(
        model,
        data,
        output,
        test=test,
        limit=limit,
        probe=probe,
        taps=taps,
        weights=weights,
        classes=read_class_file(classes, None, None).names if classes else None,
        classifier=classifier,
        fit_to=fit_to,
        text=text or (),
        max_length=max_length,
        label=label,
        target=target,
        keep=keep or (),
        group=group,
        folds=folds,
        previews=previews,
        corrupt=corrupt or (),
        skip_unreadable=skip_unreadable,
        image_size=image_size,
        crop=crop,
        mean=numbers(mean, float),
        std=numbers(std, float),
        interpolation=interpolation,
        precision=precision,
        device=device,
        batch_size=batch_size,
        seed=seed,
        overwrite=overwrite,
    )
    importing.announce(trace)


def train(
    architecture: Annotated[
        str, Argument(metavar="ARCH", help="msdnet-small, -medium or -large; vit-small or -large.")
    ],
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="CHECKPOINT", help="The file to write or resume.")],
    test: Test = None,
    label: Label = None,
    limit: Limit = None,
    recipe: Annotated[str, Option(help="short, or paper for the published one.")] = "short",
    epochs: Annotated[int | None, Option(metavar="N", help="By default, the recipe's.")] = None,
    batch_size: BatchSize = None,
    learning_rate: Annotated[float | None, Option(help="By default, the recipe's.")] = None,
    skip_unreadable: SkipUnreadable = False,
    image_size: Annotated[int | None, Option(metavar="PIXELS", help="32 or 224. By default, by the data.")] = None,
    precision: Annotated[str, Option(help="auto (mixed where that is faster), float32 or bfloat16.")] = "auto",
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train an early-exit network on all of its exits together."""
    options = {**locals()}
    from layerlens.training import train

    keep_freed_memory()
    last = train(**options).query("epoch == epoch.max()")
    accuracies = ", ".join(f"{1 - error:.1%}" for error in last["test_error"])
    print(f"Wrote {output}. Held-out accuracy by exit: {accuracies}.")
    print(f"Next: layerlens extract {output} {data}{f' --test {test}' if test else ''} -o RUN")
