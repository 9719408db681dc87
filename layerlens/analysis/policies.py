"""Exit policies. Each is one function here, which fits its rules on the calibration samples.

A rule scores every exit from the evidence so far, and a sample leaves at the first exit whose score
reaches the threshold. Because a deployable score never looks ahead, it can be called on a whole trace or
on the exits that a running model has reached.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from layerlens.analysis.calibration import bin_index, group_mean, reliability
from layerlens.analysis.decisions import first_layer, run_lengths
from layerlens.analysis.seen import Seen, checked_scores
from layerlens.analysis.softmax import Evidence, Readings
from layerlens.errors import LayerlensError, NotApplicable

PCEE_BINS = 50
PCEE_NEIGHBOURS = 150
WINDOW = 2
SEEN = "prediction, confidence, entropy, margin, logits and probabilities"


@dataclass(frozen=True, eq=False)
class Rule:
    """`score` maps readings (exits so far, samples) to scores of the same shape.

    A rule of a policy without a threshold returns booleans. A plain cut has its one exit in `heads`.
    """

    score: Callable[[Evidence], np.ndarray]
    setting: float = np.nan
    heads: tuple[int, ...] | None = None

    def exits(self, readings: Readings, threshold: float = 1.0) -> np.ndarray:
        """The exit that each sample takes. The last takes whatever is left."""
        return first_layer(self.score(readings) >= threshold)


@dataclass(frozen=True)
class Calibration:
    """What a policy may learn from: readings (layers, samples) of the labelled `cal` samples, or of all if none is.

    `read_logits()` gives their logits, of shape (layers, samples, classes).
    """

    readings: Readings
    classes: int
    read_logits: Callable[[], np.ndarray] | None = None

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
Function = TypeVar("Function", bound=Callable[[Any], Any])


@dataclass(frozen=True, eq=False)
class PolicyKind:
    """`transform` names the transform of the trace that the policy reads, if not the plain softmax.

    `is_own` marks a user's. It is `deployable` only until `fit_policy` finds otherwise.
    """

    fit: Fit
    has_threshold: bool
    deployable: bool
    transform: str | None
    needs_logits: bool
    is_own: bool


POLICIES: dict[str, PolicyKind] = {}


def policy(
    name: str,
    *,
    has_threshold: bool = True,
    deployable: bool = True,
    transform: str | None = None,
    needs_logits: bool = False,
) -> Callable[[Function], Function]:
    """Add an exit policy to every table, for the rest of this process. Defining it again replaces it.

    The function takes `seen`, with the `prediction`, `confidence`, `entropy` and `margin` of the exits so far, each of
    shape (exits, samples), and their `logits` and `probabilities`. It returns scores of that shape, or of shape
    (samples,) for the latest exit. A sample leaves at the first exit whose score reaches the threshold, or is True.

        @ll.policy("margin")
        def margin(seen):
            return seen.margin

    A policy that must be fitted takes `cal`, a Calibration, and returns such a function, or a list of Rules.

    Parameters
    ----------
    name : str
        Its name in tables and figures.
    has_threshold : bool
        False if it returns booleans. That is also recognised.
    deployable : bool
        False if a running model could not follow it. Reading the label and looking ahead are also recognised.
    transform : str, optional
        The transform of the trace that it reads, such as `scaled`, or a calibrator.
    needs_logits : bool
        Leave it out for a trace with only predictions and confidences, whose entropy and margin are unknown.
    """
    if not isinstance(name, str) or not name:
        raise LayerlensError('A policy needs a name, as in `@ll.policy("margin")`.')

    def register(function: Function) -> Function:
        is_own = getattr(function, "__module__", None) != __name__
        if is_own and (name == "certified" or (name in POLICIES and not POLICIES[name].is_own)):
            raise LayerlensError(f"`{name}` is a policy of layerlens. Give yours another name.")
        fit = partial(_own_rules, name, function) if is_own else function
        POLICIES[name] = PolicyKind(fit, has_threshold, deployable, transform, needs_logits, is_own)
        return function

    return register


def _own_rules(name: str, function: Callable[[Any], Any], cal: Calibration) -> list[Rule]:
    """A function that asks `cal` for what only `seen` has is itself the score."""
    try:
        fitted = function(cal)
    except AttributeError as error:
        if error.obj is not cal:
            raise
        if not hasattr(Seen, error.name or ""):
            raise LayerlensError(
                f"The policy `{name}` asks for `{error.name}`. A score can read {SEEN}. "
                "A policy that is fitted can read readings, layers, classes, labelled() and read_logits()."
            ) from error
        fitted = function
    rules = list(fitted) if isinstance(fitted, list | tuple) else [fitted]
    if not rules or not all(isinstance(rule, Rule) or callable(rule) for rule in rules):
        raise LayerlensError(
            f"The policy `{name}` must return scores that it reads from its argument, as `seen.confidence` is. "
            f"If it is fitted, it returns a function that does. It returned {type(fitted).__name__}."
        )
    rules = [rule if isinstance(rule, Rule) else Rule(rule) for rule in rules]
    if any(rule.heads is not None and len(rule.heads) != 1 for rule in rules):
        raise LayerlensError(f"A rule of `{name}` lists several heads. To skip an exit, give it a score of -inf.")
    return [replace(rule, score=partial(checked_scores, name, rule.score)) for rule in rules]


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
        def is_last(seen: Evidence) -> np.ndarray:
            return np.broadcast_to(np.arange(len(seen.prediction))[:, None] == last, seen.prediction.shape)

        return Rule(is_last, setting=last, heads=(last,))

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
