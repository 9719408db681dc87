"""When to leave: a certified policy, a plain cut, or one of the papers' policies, as the runtime asks them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.analysis.policies import POLICIES
from layerlens.analysis.softmax import Evidence
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.planning.audit import disagreement_bound
from layerlens.planning.policy import Policy
from layerlens.trace import Trace, load
from layerlens.trace.fitted_policy import FittedPolicy, fit_policy
from layerlens.trace.folder.latency import CERTIFIED
from layerlens.trace.full_model import full_predictions, with_classifier
from layerlens.trace.predictors import Pointwise


class Decider(ABC):
    """Evaluates the heads at `layers`. `transform` replaces their logits before they are read."""

    name: str
    layers: tuple[int, ...]
    threshold: float | None = None
    setting: float | None = None
    transform: Pointwise | None = None
    reads_logits: bool = False

    @abstractmethod
    def leaves(self, seen: Evidence) -> np.ndarray:
        """Which samples leave now, given what the exits so far said: arrays of (exits, samples)."""

    @abstractmethod
    def exits(self, trace: Trace, split: str) -> np.ndarray:
        """The layer that each sample of a split would leave at."""

    def disagreement_bound(self, trace: Trace) -> float:
        """The share of answers unlike the full model's that the audit takes as normal, from the `cal` samples."""
        rows = trace.required_rows("cal")
        draws = np.unique(trace.units()[rows], return_index=True)[1]
        answers = self._as_read(trace).readings("cal").prediction[self.exits(trace, "cal")[draws], draws]
        return disagreement_bound(answers != full_predictions(trace, "cal")[draws])

    def _as_read(self, trace: Trace) -> Trace:
        return with_classifier(trace)


class Certified(Decider):
    name = CERTIFIED

    def __init__(self, policy: Policy) -> None:
        self.policy, self.layers = policy, policy.layers

    def leaves(self, seen: Evidence) -> np.ndarray:
        return self.policy.leaves(seen)

    def exits(self, trace: Trace, split: str) -> np.ndarray:
        return self.policy.exits(trace, split)


class PlainCut(Decider):
    name = "static"

    def __init__(self, layer: int) -> None:
        self.layers, self.setting = (layer,), layer

    def leaves(self, seen: Evidence) -> np.ndarray:
        return np.ones(seen.confidence.shape[1], bool)

    def exits(self, trace: Trace, split: str) -> np.ndarray:
        return np.full(len(trace.rows(split)), self.layers[0])


class Published(Decider):
    """It is fitted on the `cal` split of the run's trace, so unlike a certified policy it needs that."""

    def __init__(self, run: Path, name: str, threshold: float | None, setting: float | None) -> None:
        deployable = [known for known, kind in POLICIES.items() if kind.deployable]
        if name not in deployable:
            raise LayerlensError(f"{name} is no policy file, nor a deployable policy: {', '.join(deployable)}.")
        self.run, self.name, self.threshold, trace = run.resolve(), name, threshold, load(run)
        assert isinstance(trace, Trace)
        try:
            fitted = fit_policy(trace, name)
            if fitted.obstacle:
                raise NotApplicable(fitted.obstacle)
            if fitted.kind.transform and not fitted.trace.pointwise:
                raise NotApplicable(f"a running model cannot apply `{fitted.kind.transform}`")
        except NotApplicable as reason:
            raise NotApplicable(f"`{name}` cannot run: {reason}.") from reason
        _require_threshold(fitted, threshold)
        self.transform, self.reads_logits, rules = fitted.trace.pointwise, fitted.reads_logits, fitted.rules
        matching = [rule for rule in rules if setting in (None, rule.setting)]
        if len(matching) != 1:
            raise LayerlensError(
                f"`{name}` takes a --setting from: {', '.join(f'{rule.setting:g}' for rule in rules)}."
            )
        self.fitted, self.rule, self.level = fitted, matching[0], 1.0 if threshold is None else threshold
        self.layers = self.rule.heads or tuple(range(len(trace.layers)))
        self.setting = None if np.isnan(self.rule.setting) else self.rule.setting

    def __reduce__(self) -> tuple[Any, ...]:
        return Published, (self.run, self.name, self.threshold, self.setting)

    def _as_read(self, trace: Trace) -> Trace:
        transform = self.fitted.kind.transform
        return getattr(trace, transform)() if transform else trace

    def leaves(self, seen: Evidence) -> np.ndarray:
        return self.rule.score(seen)[-1] >= self.level

    def exits(self, trace: Trace, split: str) -> np.ndarray:
        return replace(self.fitted, trace=self._as_read(trace)).exits(self.rule, split, self.level)


def _require_threshold(fitted: FittedPolicy, threshold: float | None) -> None:
    """A user's own scores may have any scale."""
    lowest, highest = (-np.inf, np.inf) if fitted.kind.is_own else (0, 1)
    if fitted.has_threshold != (threshold is not None) or not lowest <= (threshold or 0) <= highest:
        takes = "a --threshold" if fitted.kind.is_own else "a --threshold from 0 to 1"
        raise LayerlensError(f"`{fitted.name}` takes {takes if fitted.has_threshold else 'no --threshold'}.")
