"""The order in which candidates are tested, careful to cheap. It is fixed before any of them meets its test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from layerlens.planning.candidates import FINE_LEVELS, LEVELS, PRICES, Family, GateFitter, confidence_family, plain_cut
from layerlens.planning.division import Chooser
from layerlens.planning.goals import ACCURACY, AGREEMENT, BUDGET, Goal

# A candidate is safe if it would pass with this many times the usual margin.
SAFE = 3


@dataclass(frozen=True)
class Step:
    """Candidates that follow one another, on one variant of the model."""

    variant: int
    family: Family

    def __len__(self) -> int:
        return len(self.family.thresholds)

    def rows(self, index: np.ndarray | slice) -> "Step":
        return replace(self, family=self.family.rows(index))


def leading(passes: np.ndarray) -> int:
    """How many pass before the first failure."""
    return int(np.logical_and.accumulate(passes).sum())


def sequence_for(goal: Goal, choosers: Sequence[Chooser], end: int, from_full_model: bool) -> list[Step]:
    """For a budget it runs cheap to careful. With no choosing samples, candidates go no deeper than `end`."""
    if len(choosers[0].trial):
        steps = _Orderer(goal, choosers, from_full_model).steps()
    else:
        last = len(choosers) - 1
        thresholds = confidence_family(end + 1, FINE_LEVELS if goal.kind == AGREEMENT else LEVELS)
        steps = [Step(variant, plain_cut(end)) for variant in sorted({0, last})] + [Step(last, thresholds)]
    return _in_testing_order(goal, [step for step in steps if len(step)])


def forecast(goal: Goal, chooser: Chooser, is_exact: bool) -> float:
    """The cost that one variant should certify, as a fraction of the full model's. Infinite if it should fail."""
    orderer = _Orderer(goal, [chooser], from_full_model=False)
    return orderer.forecast(orderer.steps(), is_exact)


def _in_testing_order(goal: Goal, steps: list[Step]) -> list[Step]:
    return [step.rows(np.s_[::-1]) for step in reversed(steps)] if goal.kind == BUDGET else steps


@dataclass(frozen=True)
class _Orderer:
    """Everything here is decided on the choosing samples alone."""

    goal: Goal
    choosers: Sequence[Chooser]
    from_full_model: bool

    def steps(self) -> list[Step]:
        steps = self._of_variant(0)
        for variant in range(1, len(self.choosers)):
            later = self._of_variant(variant)
            # Ordered by risk, so that a dear candidate seldom ends the sequence before a cheap one has been tried.
            careful = self._more_accurate(steps, than=later[0])
            if self.goal.kind == BUDGET:
                steps = careful + later
            elif self.forecast(later) <= self.forecast(steps, is_exact=True):
                steps = [steps[0], *self._safe_then_cheaper(careful[1:], later)]
        return steps

    def forecast(self, steps: list[Step], is_exact: bool = False) -> float:
        steps = _in_testing_order(self.goal, steps)
        passes, costs = self._expected(steps)
        passes[0] |= is_exact and self.goal.is_relative
        passing = costs[: leading(passes)]
        return float(passing[-1] if self.goal.kind == BUDGET else passing.min()) if len(passing) else np.inf

    def _of_variant(self, variant: int) -> list[Step]:
        chooser = self.choosers[variant]
        to_the_end = Step(variant, plain_cut(len(chooser.trial.correct) - 1))
        main = self._for_goal(variant, chooser.for_right)
        if self.goal.kind == BUDGET:
            return [main]
        if self.goal.kind == AGREEMENT:
            return [to_the_end, main]
        if self.goal.kind == ACCURACY:
            # The same opening for every target, so that its first lower bound is a target that will pass.
            fitter = chooser.for_right
            most_accurate = Step(variant, fitter.family(fitter.worthwhile_layers(PRICES[0]))).rows(np.s_[:1])
            is_clearly_better = bool(self._more_accurate([most_accurate], than=to_the_end))
            opening = [] if is_clearly_better and not self.from_full_model else [to_the_end]
            return [*opening, most_accurate, main]
        # Exits that seldom lose what the last one gets right are the easiest to certify, though they save less.
        harmless = self._for_goal(variant, chooser.for_harmless)
        if self.forecast([harmless]) <= self.forecast([main]):
            return [to_the_end, harmless]
        return [to_the_end, *self._safe_then_cheaper([harmless], [main])]

    def _for_goal(self, variant: int, fitter: GateFitter) -> Step:
        """The family on the exits that pay at the goal's price of compute."""
        (on_all,) = _in_testing_order(self.goal, [Step(variant, fitter.family(fitter.shortlist))])
        passing = leading(self._expected([on_all])[0])
        return Step(variant, fitter.family(fitter.worthwhile_layers(on_all.family.prices[max(passing - 1, 0)])))

    def _safe_then_cheaper(self, earlier: list[Step], later: list[Step]) -> list[Step]:
        if not earlier:
            return later
        passes, costs = self._expected(earlier, caution=SAFE)
        safe = leading(passes)
        cheaper = self._expected(later)[1] < costs[:safe].min(initial=np.inf)
        return _kept(earlier, np.arange(len(passes)) < safe) + _kept(later, cheaper)

    def _more_accurate(self, steps: list[Step], than: Step) -> list[Step]:
        """The leading candidates that are clearly more accurate than the first of `than`."""
        right = np.concatenate([self._right(step) for step in steps])
        gain = right.astype(np.int8) - self._right(than)[0]
        is_clear = gain.sum(axis=1) > SAFE * np.sqrt(np.count_nonzero(gain, axis=1))
        return _kept(steps, np.arange(len(gain)) < leading(is_clear))

    def _right(self, step: Step) -> np.ndarray:
        return self.choosers[step.variant].trial.outcomes(step.family).right

    def _expected(self, steps: list[Step], caution: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """For each candidate, whether it should pass, and its cost."""
        outcomes = [self.choosers[step.variant].trial.outcomes(step.family) for step in steps]
        passes = [self.goal.should_pass(each, self.choosers[0].count, caution) for each in outcomes]
        return np.concatenate(passes), np.concatenate([each.mean_cost for each in outcomes])


def _kept(steps: list[Step], keep: np.ndarray) -> list[Step]:
    """`keep` has one value for each candidate of the steps."""
    masks = np.split(keep, np.cumsum([len(step) for step in steps])[:-1])
    return [step.rows(mask) for step, mask in zip(steps, masks, strict=True) if mask.any()]
