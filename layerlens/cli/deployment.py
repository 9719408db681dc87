"""The commands that plan an exit policy and run it."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from layerlens.cli.allocator import keep_freed_memory
from layerlens.cli.options import BatchSize, Data, Device, Label, Limit, Overwrite, Run, Seed, SkipUnreadable, Text

Policy = Annotated[str | None, Option(help="A policy file, or a name such as pcee. By default RUN/policy.json.")]
Threshold = Annotated[float | None, Option(help="For a named policy.")]
Setting = Annotated[float | None, Option(help="The layer of `static`, or the q of `budgeted`.")]
OtherModel = Annotated[str | None, Option("--model", metavar="MODEL", help="If it is Python code, or has moved.")]
OtherWeights = Annotated[Path | None, Option("--weights", metavar="FILE", help="If the run's own have moved.")]


def plan(
    run: Run,
    accuracy: Annotated[float | None, Option(help="The accuracy to reach, such as 0.85.")] = None,
    agreement: Annotated[
        float | None, Option(help="The share of answers to keep as the full model's, such as 0.97. Needs no labels.")
    ] = None,
    max_drop: Annotated[float | None, Option(help="The most to lose against the full model, such as 0.01.")] = None,
    budget: Annotated[float | None, Option(help="The most to spend, as a fraction of the plain model.")] = None,
    confidence: Annotated[float, Option(help="The chance that the promise holds.")] = 0.95,
    cost: Annotated[str | None, Option(help="time or macs. By default time, if the run measured it.")] = None,
    seed: Seed = 0,
) -> None:
    """Certify an exit policy, and write RUN/policy.json."""
    options = {key: value for key, value in locals().items() if key != "run"}
    from layerlens.planning import plan
    from layerlens.tables.saving import save_policy
    from layerlens.tables.verdicts import describe_plan, describe_untested
    from layerlens.trace import load

    policy = plan(trace := load(run), **options)  # type: ignore[arg-type]
    tables = save_policy(policy, trace)  # type: ignore[arg-type]
    verdict = describe_plan(tables) if tables else describe_untested(policy, trace)
    print(f"{verdict}\n\nWrote {run / 'policy.json'}")


def predict(
    run: Run,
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
    from layerlens.tables.verdicts import describe_bench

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
