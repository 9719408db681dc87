"""The commands that run an exit policy."""

import json
import shlex
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from layerlens.cli.allocator import keep_freed_memory
from layerlens.cli.options import BatchSize, Data, Device, Label, Limit, Overwrite, Run, SkipUnreadable, Text
from layerlens.errors import LayerlensError

Policy = Annotated[str | None, Option(help="A policy file, or a name such as pcee. By default RUN/policy.json.")]
Threshold = Annotated[float | None, Option(help="For a named policy.")]
Setting = Annotated[float | None, Option(help="The layer of `static`, or the q of `budgeted`.")]
OtherModel = Annotated[str | None, Option("--model", metavar="MODEL", help="If it is Python code, or has moved.")]
Audit = Annotated[float, Option(help="The share of samples that also run to the end, as a check. 0 turns it off.")]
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
    again = {"--onnx": output, "--model": model, "--weights": weights, "--label": label, "--text": text}
    options = [str(word) for pair in again.items() if pair[1] for word in pair]
    print(f"Next: layerlens bench {shlex.join([str(run), test or data, *options])}")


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
    audit: Audit = 0.02,
    overwrite: Overwrite = False,
) -> None:
    """Classify new data, leaving early where the policy allows."""
    from layerlens import runtime
    from layerlens.files.access import require_result_path, write_result
    from layerlens.planning.audit import AuditAlarm
    from layerlens.report.speed import describe_predictions

    require_result_path(output, overwrite)
    keep_freed_memory()
    of_a_run: dict[str, Any] = {"policy": policy, "threshold": threshold, "setting": setting, "model": model}
    of_a_run |= {"weights": weights, "device": device}
    loaded: runtime.OnnxModel | runtime.EarlyExitModel
    if run.suffix.lower() == ".onnx" and not run.is_dir():
        if given := [name for name, value in of_a_run.items() if value not in (None, "cpu")]:
            raise LayerlensError(f"An ONNX file has its own model and policy, on the CPU. Drop --{given[0]}.")
        loaded = runtime.load_onnx(run, batch_size=batch_size, audit=audit)
    else:
        loaded = runtime.load(run, **of_a_run, batch_size=batch_size, audit=audit)
    with warnings.catch_warnings(action="ignore", category=AuditAlarm):
        frame = runtime.predict(loaded, data, label=label, text=text or (), skip_unreadable=skip_unreadable)
    write_result(frame, output, overwrite)
    print(describe_predictions(frame, output, loaded.audit))


def bench(
    run: Run,
    data: Data,
    onnx: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="Time this file from `export`, also against int8.")
    ] = None,
    batch_size: BatchSize = None,
    audit: Audit = 0.02,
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
        audit=audit,
    )
    samples: dict[str, Any] = {"limit": limit, "label": label, "text": text or ()}
    if onnx:
        from layerlens import export

        result = export.bench(loaded, onnx, data, batch_size=batch_size, audit=audit, **samples)
    else:
        result = runtime.bench(loaded, data, **samples)
    print(json.dumps(result, indent=1) if as_json else describe_bench(result))
