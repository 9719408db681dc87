"""A certified policy, or any deployable one of the papers', in the one form that the runtime calls."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layerlens.analysis.policies import POLICIES
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.planning.policy import CERTIFIED, Policy
from layerlens.trace import Trace
from layerlens.trace.predictors import Pointwise


@dataclass(frozen=True)
class Decider:
    """Evaluates the heads at `layers`. `leaves` maps their readings so far to the samples that leave now.

    `transform` replaces the logits first. `certified` is the policy behind it, if it came from `plan`.
    """

    name: str
    layers: tuple[int, ...]
    leaves: Callable[[Readings], np.ndarray]
    exits: Callable[[str], np.ndarray]
    threshold: float | None = None
    setting: float | None = None
    transform: Pointwise | None = None
    certified: Policy | None = None


def decider_for(
    trace: Trace, policy: Policy | str | Path | None, threshold: float | None, setting: float | None
) -> Decider:
    """`policy` is a Policy, a file, the name of one of the papers' policies, or None for the run's own."""
    if isinstance(policy, str) and not Path(policy).is_file():
        return _published(trace, policy, threshold, setting)
    if (threshold, setting) != (None, None):
        raise LayerlensError("A certified policy has its own thresholds. Name a policy with --policy to set one.")
    planned = policy if isinstance(policy, Policy) else Policy.load(policy or trace.path or "")
    planned.require_fits(trace)
    if policy is None and planned.bound_to["trace"] != trace.id:
        raise LayerlensError(f"{trace.path} has changed since its policy was planned. Run `layerlens plan` again.")
    return Decider(
        CERTIFIED, planned.layers, planned.leaves, lambda split: planned.exits(trace, split), certified=planned
    )


def _published(trace: Trace, name: str, threshold: float | None, setting: float | None) -> Decider:
    deployable = [known for known, kind in POLICIES.items() if kind.deployable]
    if name not in deployable:
        raise LayerlensError(f"{name} is no policy file, nor a deployable policy: {', '.join(deployable)}.")
    kind = POLICIES[name]
    if kind.has_threshold != (threshold is not None) or not 0 <= (threshold or 0) <= 1:
        raise LayerlensError(
            f"`{name}` takes {'a --threshold from 0 to 1' if kind.has_threshold else 'no --threshold'}."
        )
    try:
        rules = trace.rules(name)
        read = getattr(trace, kind.transform)() if kind.transform else trace
    except NotApplicable as reason:
        raise NotApplicable(f"`{name}` cannot run: {reason}.") from reason
    matching = [rule for rule in rules if setting is None or rule.setting == setting]
    if len(matching) != 1:
        raise LayerlensError(f"`{name}` takes a --setting from: {', '.join(f'{rule.setting:g}' for rule in rules)}.")
    rule, level = matching[0], 1.0 if threshold is None else threshold
    return Decider(
        name=name,
        layers=rule.heads or tuple(range(len(trace.layers))),
        leaves=lambda seen: rule.score(seen)[-1] >= level,
        exits=lambda split: rule.exits(read.readings(split), level),
        threshold=threshold,
        setting=None if np.isnan(rule.setting) else rule.setting,
        transform=read.pointwise,
    )
