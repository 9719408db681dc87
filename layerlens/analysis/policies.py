"""Exit policies. Each is one function here, which fits its rules on the calibration samples.

A rule scores every exit from the evidence so far, and a sample leaves at the first exit whose score
reaches the threshold. Because a deployable score never looks ahead, it can be called on a whole trace or
on the exits that a running model has reached.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerlens.analysis.calibration import bin_index, group_mean, reliability
from layerlens.analysis.decisions import first_layer, run_lengths
from layerlens.analysis.softmax import Evidence, Readings
from layerlens.errors import NotApplicable

PCEE_BINS = 50
PCEE_NEIGHBOURS = 150
WINDOW = 2


@dataclass(frozen=True)
class Rule:
    """`score` maps readings (exits so far, samples) to scores of the same shape.

    A rule of a policy without a threshold returns booleans. `heads` lists the exits that it evaluates.
    """

    score: Callable[[Evidence], np.ndarray]
    setting: float = np.nan
    heads: tuple[int, ...] | None = None

    def exits(self, readings: Readings, threshold: float = 1.0) -> np.ndarray:
        """The exit that each sample takes. The last takes whatever is left."""
        return first_layer(self.score(readings) >= threshold)


@dataclass(frozen=True)
class Calibration:
    """What a policy may learn from: readings (layers, samples) of the labelled `cal` samples, or of all if none is."""

    readings: Readings
    classes: int

    @property
    def layers(self) -> int:
        return len(self.readings.prediction)

    def required(self) -> Readings:
        if not self.readings.prediction.size:
            raise NotApplicable("it is fitted on calibration samples, and the trace has none")
        return self.readings

    def labelled(self) -> Readings:
        if not (self.readings.label_rank >= 0).any():
            raise NotApplicable("it is fitted on labelled calibration samples, and the trace has none")
        return self.readings


Fit = Callable[[Calibration], list[Rule]]


@dataclass(frozen=True)
class PolicyKind:
    """`transform` names the transform of the trace that the policy reads, if not the plain softmax."""

    fit: Fit
    has_threshold: bool
    deployable: bool
    transform: str | None
    needs_logits: bool


POLICIES: dict[str, PolicyKind] = {}


def policy(
    name: str,
    *,
    has_threshold: bool = True,
    deployable: bool = True,
    transform: str | None = None,
    needs_logits: bool = False,
) -> Callable[[Fit], Fit]:
    def register(fit: Fit) -> Fit:
        POLICIES[name] = PolicyKind(fit, has_threshold, deployable, transform, needs_logits)
        return fit

    return register


@policy("ensemble", transform="ensemble")
@policy("laplace", transform="laplace")
@policy("confidence-scaled", transform="scaled")
@policy("confidence")
def _confidence(_: Calibration) -> list[Rule]:
    return [Rule(lambda seen: seen.confidence)]


@policy("entropy", needs_logits=True)
def _entropy(cal: Calibration) -> list[Rule]:
    # Rounding can put a uniform row's entropy a hair above ln K.
    return [Rule(lambda seen: np.maximum(1 - seen.entropy.astype(np.float64) / np.log(cal.classes), 0))]


@policy("pcee")
def _pcee(cal: Calibration) -> list[Rule]:
    readings = cal.labelled()
    return [_accuracy_of_bin(readings.confidence, readings.label_rank == 0)]


@policy("pcee-ws")
def _pcee_smoothed(cal: Calibration) -> list[Rule]:
    readings = cal.labelled()
    smoothed = list(map(neighbour_accuracy, readings.confidence, readings.label_rank == 0))
    return [_accuracy_of_bin(readings.confidence, np.array(smoothed))]


@policy("stability", has_threshold=False)
def _stability(_: Calibration) -> list[Rule]:
    return [Rule(_is_stable, setting=WINDOW)]


@policy("hybrid")
def _hybrid(_: Calibration) -> list[Rule]:
    return [Rule(lambda seen: np.where(_is_stable(seen), seen.confidence, -np.inf), setting=WINDOW)]


@policy("oracle", has_threshold=False, deployable=False)
def _oracle(_: Calibration) -> list[Rule]:
    return [Rule(lambda seen: seen.prediction == seen.prediction[-1])]


@policy("static", has_threshold=False)
def _static(cal: Calibration) -> list[Rule]:
    def cut_at(last: int) -> Rule:
        return Rule(lambda seen: np.indices(seen.prediction.shape)[0] == last, setting=last, heads=(last,))

    return [cut_at(layer) for layer in range(cal.layers)]


@policy("budgeted", has_threshold=False)
def _budgeted(cal: Calibration) -> list[Rule]:
    confidence = cal.required().confidence
    descending = np.argsort(-confidence, axis=1)

    def with_ratio(q: float) -> Rule:
        weights = np.exp(np.arange(cal.layers) * np.log(q) - max(0, cal.layers * np.log(q)))
        quotas = (confidence.shape[1] * weights / weights.sum() + 1e-9).astype(int)
        present, thresholds = np.ones(confidence.shape[1], bool), np.full((cal.layers, 1), np.inf)
        for layer, order in enumerate(descending[:-1]):
            if len(released := order[present[order]][: quotas[layer]]):
                thresholds[layer] = confidence[layer, released[-1]]
                present &= confidence[layer] < thresholds[layer]
        return Rule(lambda seen: seen.confidence >= thresholds[: len(seen.confidence)], setting=q)

    return [with_ratio(step / 20) for step in range(1, 40)]


def _is_stable(seen: Evidence) -> np.ndarray:
    return run_lengths(seen.prediction) > WINDOW


def _accuracy_of_bin(confidence: np.ndarray, correct: np.ndarray) -> Rule:
    diagrams = [reliability(*layer, PCEE_BINS) for layer in zip(confidence, correct, strict=True)]
    # Rounded, so that summation order cannot decide whether 0.6 reaches 0.6. An empty bin never exits.
    accuracy = [np.nan_to_num(diagram.accuracy.round(12), nan=-np.inf) for diagram in diagrams]
    return Rule(
        lambda seen: np.array([accuracy[at][bin_index(row, PCEE_BINS)] for at, row in enumerate(seen.confidence)])
    )


def neighbour_accuracy(confidence: np.ndarray, correct: np.ndarray, count: int = PCEE_NEIGHBOURS) -> np.ndarray:
    """Each sample's mean correctness over the `count` samples nearest in confidence, itself included."""
    count = min(count, len(confidence))
    levels, level_of, ties = np.unique(confidence, return_inverse=True, return_counts=True)
    # Equally confident samples are equally near, so they share their correctness.
    shared = np.repeat(group_mean(level_of, correct, len(levels)), ties)
    ordered = np.repeat(levels, ties)
    # The window moves right for as long as the sample that it gains is nearer than the one that it loses.
    start = np.searchsorted((ordered[: len(ordered) - count] + ordered[count:]) / 2, levels)
    running = np.concatenate([[0], np.cumsum(shared)])
    return np.clip((running[start + count] - running[start]) / count, 0, 1)[level_of]
