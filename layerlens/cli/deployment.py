"""The commands that run an exit policy."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from layerlens.cli.allocator import keep_freed_memory
from layerlens.cli.options import BatchSize, Data, Device, Label, Limit, Overwrite, Run, SkipUnreadable, Text

Policy = Annotated[str | None, Option(help="A policy file, or a name such as pcee. By default RUN/policy.json.")]
Threshold = Annotated[float | None, Option(help="For a named policy.")]
Setting = Annotated[float | None, Option(help="The layer of `static`, or the q of `budgeted`.")]
OtherModel = Annotated[str | None, Option("--model", metavar="MODEL", help="If it is Python code, or has moved.")]
OtherWeights = Annotated[Path | None, Option("--weights", metavar="FILE", help="If the run's own have moved.")]


def export(
    run: Run,
    data: Annotated[str, Argument(help="The data that the run was made from.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    int8: Annotated[bool, Option("--int8", help="Quantise as much of the model as the goal allows.")] = False,
    batch_size: Annotated[int | None, Option(metavar="N", help="The batch size that will be served.")] = None,
    test: Annotated[str | None, Option(metavar="DATA", help="As it was given to `extract`.")] = None,
    model: OtherModel = None,
    weights: OtherWeights = None,
    label: Label = None,
    text: Text = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX file that exits early, certified for the goal of the run's policy."""
    from layerlens.export import export
    from layerlens.export.verdict import describe_export

    exported = export(
        run,
        data,
        output,
        int8=int8,
        batch_size=batch_size,
        test=test,
        label=label,
        text=text or (),
        model=model,
        weights=weights,
        overwrite=overwrite,
    )
    print(describe_export(exported))
    print(f"Next: layerlens bench {run} {data} --onnx {output}")


def predict(
    run: Annotated[Path, Argument(metavar="RUN|FILE.onnx", help="A run folder, or a file from `export`.")],
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The Parquet file to write.")],
    policy: Policy = None,
    threshold: Threshold = None,
    setting: Setting = None,
    model: OtherModel = None,
    weights: OtherWeights = None,
    label: Label = None,
    text: Text = None,
    device: Device = None,
    skip_unreadable: SkipUnreadable = False,
    batch_size: BatchSize = None,
    overwrite: Overwrite = False,
) -> None:
    """Classify new data, leaving early where the policy allows."""
    from layerlens import runtime
    from layerlens.files.access import require_result_path, write_result

    require_result_path(output, overwrite)
    keep_freed_memory()
    loaded = runtime.load(
        run,
        policy,
        threshold=threshold,
        setting=setting,
        model=model,
        weights=weights,
        device=device,
        batch_size=batch_size,
    )
    write_result(
        frame := runtime.predict(loaded, data, label=label, text=text or (), skip_unreadable=skip_unreadable),
        output,
        overwrite,
    )
    shares = frame.sort_values("layer")["name"].value_counts(normalize=True, sort=False)
    left = ", ".join(f"{share:.0%} at {name}" for name, share in shares.items())
    print(f"Wrote {len(frame):,} predictions to {output}. Exits: {left}.")


def bench(
    run: Run,
    data: Data,
    batch_size: BatchSize = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    limit: Limit = None,
    policy: Policy = None,
    threshold: Threshold = None,
    setting: Setting = None,
    model: OtherModel = None,
    weights: OtherWeights = None,
    label: Label = None,
    text: Text = None,
    device: Device = None,
) -> None:
    """Time a policy against the full model and a plain cut."""
    from layerlens import runtime
    from layerlens.report.speed import describe_bench

    keep_freed_memory()
    loaded = runtime.load(
        run,
        policy,
        threshold=threshold,
        setting=setting,
        model=model,
        weights=weights,
        device=device,
        batch_size=batch_size,
    )
    result = runtime.bench(loaded, data, limit=limit, label=label, text=text or ())
    print(json.dumps(result, indent=1) if as_json else describe_bench(result))
