"""A gate in ONNX's operators. `analysis/gate.py` defines it, and a test holds the two together."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from layerlens.analysis.gate import CONFIDENCE_WEIGHTS, FEATURES, MAX_ODDS
from layerlens.export.graphs import Builder
from layerlens.planning.policy import Gate

TINY = 1e-30


class Reading(NamedTuple):
    """Float tensors with a row per sample."""

    prediction: str
    confidence: str
    probabilities: str


class History(NamedTuple):
    """What the earlier `exits` said, in tensors of shape (samples, exits)."""

    predictions: str
    confidences: str
    exits: int


def read_logits(add: Builder, logits: str) -> Reading:
    probabilities = add("Softmax", logits, axis=1)
    prediction = add("Cast", add("ArgMax", logits, axis=1), to=TensorProto.FLOAT)
    return Reading(prediction, add("ReduceMax", probabilities, [1]), probabilities)


def reads_history(gate: Gate) -> bool:
    return any(gate.weights[FEATURES.index("agrees") :])


def extended(add: Builder, history: History | None, now: Reading) -> History:
    if history is None:
        return History(now.prediction, now.confidence, 1)
    predictions = add("Concat", history.predictions, now.prediction, axis=1)
    return History(predictions, add("Concat", history.confidences, now.confidence, axis=1), history.exits + 1)


def leaves(add: Builder, gate: Gate, now: Reading, history: History | None) -> str:
    """Booleans of shape (samples, 1). The score is linear in a few tensors, which one product weighs."""
    weight = dict(zip(FEATURES, gate.weights, strict=True))
    if gate.weights == tuple(CONFIDENCE_WEIGHTS) and gate.threshold < 1 - 1 / MAX_ODDS:
        # The score is the confidence itself. One sample at a time, every operator that is saved shows.
        return add("GreaterOrEqual", now.confidence, float(gate.threshold))
    doubt = add("Max", add("Sub", 1.0, now.confidence), 1 / MAX_ODDS)
    terms = {add("Log", add("Div", now.confidence, doubt)): [weight["log_odds"]]}
    if weight["margin"]:
        top, _ = add.several("TopK", [f"{add.scope}top", f"{add.scope}top_classes"], now.probabilities, [2], axis=1)
        terms[top] = [weight["margin"], -weight["margin"]]
    if weight["entropy"]:
        summands = add("Mul", now.probabilities, add("Log", add("Max", now.probabilities, TINY)))
        terms[add("ReduceSum", summands, [1])] = [-weight["entropy"]]
    if history:
        previous = np.eye(history.exits)[-1]
        agrees = add("Cast", add("Equal", history.predictions, now.prediction), to=TensorProto.FLOAT)
        terms[agrees] = weight["agrees"] * previous
        terms[history.confidences] = -weight["signed_previous"] * previous
        support = add("Mul", agrees, history.confidences)
        terms[support] = 2 * weight["signed_previous"] * previous + weight["support"] / history.exits
    score = add("MatMul", add("Concat", *terms, axis=1), np.concatenate(list(terms.values()), dtype=float)[:, None])
    return add("GreaterOrEqual", score, _log_odds(gate.threshold) - weight["bias"])


def _log_odds(threshold: float) -> float:
    return -np.inf if threshold <= 0 else np.inf if threshold >= 1 else float(np.log(threshold / (1 - threshold)))
