"""Learn-then-Test: candidates are tested in their fixed order, up to the first failure. Any that passed may be used."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound
from layerlens.analysis.parallel import spans
from layerlens.planning.classes import ClassDrop, Guard
from layerlens.planning.division import Division, Variant
from layerlens.planning.goals import AGREEMENT, BUDGET, MAX_DROP, Goal
from layerlens.planning.outcomes import Outcomes, Trial
from layerlens.planning.sequence import Step, leading
from layerlens.planning.standards import MODEL

TESTED_TOGETHER = 1 << 17
# With no choosing samples, this share of the risk is set aside for sequences that end before the last exit.
SPARE_RISK = 0.02


class Passed(NamedTuple):
    """One row of a step, and its mean cost on the certifying samples."""

    step: Step
    row: int
    cost: float

    @property
    def alone(self) -> Step:
        return self.step.rows(np.s_[self.row : self.row + 1])


@dataclass(frozen=True)
class Exam:
    """What a candidate must pass."""

    goal: Goal
    class_drop: ClassDrop | None

    @classmethod
    def of(cls, goal: Goal, class_drop: float | None, standard: str, division: Division) -> "Exam":
        if goal.kind == MAX_DROP and standard == MODEL:
            goal = Goal(AGREEMENT, 1 - goal.value, goal.confidence)
        if class_drop is None or class_drop == 1:
            return cls(goal, None)
        key = division.certifying.key
        classes = np.unique(division.guarding.key.classes)
        return cls(goal, ClassDrop(key, classes, class_drop, goal.confidence, exact=standard == MODEL))

    def passes(self, outcomes: Outcomes, is_full_model: bool) -> np.ndarray:
        """The full model loses nothing against itself, and needs no test of that."""
        if is_full_model:
            return self.goal.passes(outcomes) | self.goal.is_relative
        return self.goal.passes(outcomes) & (self.class_drop is None or self.class_drop.passes(outcomes))

    def at_best_exit(self, trial: Trial) -> tuple["Exam", int]:
        """The exit to end at where no samples were kept to choose it, and the exam that pays for looking.

        Each exit has its own sequence and its own share of the risk, so any of them may be picked afterwards.
        """
        early, risk = len(trial.correct) - 1, 1 - self.goal.confidence
        if not early:
            return self, 0
        confidences = 1 - risk * np.append(np.full(early, SPARE_RISK / early), 1 - SPARE_RISK)
        end = int(binomial_lower_bound(trial.correct.sum(axis=1), len(trial), confidences).argmax())
        return replace(self, goal=replace(self.goal, confidence=float(confidences[end]))), end


def passing(exam: Exam, sequence: Sequence[Step], variants: Sequence[Variant]) -> Iterator[Passed]:
    """The candidates before the first failure."""
    for step in sequence:
        trial = variants[step.variant].certifying
        is_full_model = step.variant == 0 and step.family.layers == (len(trial.correct) - 1,)
        for rows in spans(len(step), max(8, TESTED_TOGETHER // len(trial))):
            outcomes = trial.outcomes(step.family.rows(rows))
            passes = exam.passes(outcomes, is_full_model)
            for row, cost in enumerate(outcomes.mean_cost[: leading(passes)].tolist(), rows.start):
                yield Passed(step, row, cost)
            if not passes.all():
                return


def by_preference(goal: Goal, passed: list[Passed]) -> list[Passed]:
    """The most careful first for a budget, and otherwise the cheapest. At equal cost, the one with fewer exits."""
    latest_first = passed[::-1]
    if goal.kind == BUDGET:
        return latest_first
    return sorted(latest_first, key=lambda each: (round(each.cost, 12), len(each.step.family.layers)))


def first_to_keep_classes(preferred: Iterable[Step], variants: Sequence[Variant]) -> tuple[Step | None, int | None]:
    """The first candidate that the guard accepts, and the class for which it refused the one before."""
    key = variants[0].guarding.key
    guard, protected = Guard(key.classes, key.full_is_right), None
    for step in preferred:
        given_up = guard.given_up(variants[step.variant].guarding.outcomes(step.family).right[0])
        if given_up is None:
            return step, protected
        protected = given_up
    return None, protected
