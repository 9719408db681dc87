"""The command that plans an exit policy."""

from typing import Annotated

from typer import Option

from layerlens.cli.options import Run, Seed


def plan(
    run: Run,
    accuracy: Annotated[float | None, Option(help="The accuracy to reach, such as 0.85.")] = None,
    agreement: Annotated[
        float | None, Option(help="The share of answers to keep as the full model's, such as 0.97. Needs no labels.")
    ] = None,
    max_drop: Annotated[float | None, Option(help="The most to lose against the full model, such as 0.01.")] = None,
    budget: Annotated[float | None, Option(help="The most to spend, as a share of the full model's cost.")] = None,
    class_drop: Annotated[
        float | None,
        Option(help="Also certify that no class loses more than this, such as 0.05. 1 turns off the guard on classes."),
    ] = None,
    confidence: Annotated[float, Option(help="The chance that the promise holds.")] = 0.95,
    cost: Annotated[str | None, Option(help="time or macs. By default time, if the run measured it.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="How many samples you will serve at once. By default, as extracted.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Certify an exit policy, and write RUN/policy.json."""
    options = {key: value for key, value in locals().items() if key != "run"}
    from layerlens.planning import plan
    from layerlens.report.verdicts import describe_plan, describe_untested
    from layerlens.tables.saving import save_policy
    from layerlens.trace import load

    policy = plan(trace := load(run), **options)  # type: ignore[arg-type]
    tables = save_policy(policy, trace)  # type: ignore[arg-type]
    verdict = describe_plan(tables) if tables else describe_untested(policy, trace)
    print(f"{verdict}\n\nWrote {run / 'policy.json'}")
