"""The gate of a certified policy: each exit's chance of being right, and the thresholds to set on it."""

from collections.abc import Sequence

import numpy as np

from layerlens.analysis.softmax import Evidence

FEATURES = ("bias", "log_odds", "margin", "entropy", "agrees", "signed_previous", "support")
# These weights make the gate's score the confidence itself.
CONFIDENCE_WEIGHTS = np.array([name == "log_odds" for name in FEATURES], float)
RIDGE, LEAST_RIDGE, NEWTON_STEPS, MAX_ODDS = 10.0, 1e-3, 10, 1e6
# Samples that have left still count a little, so that an exit that few reach gets a sensible threshold.
LEFT_WEIGHT = 0.02


def gate_features(seen: Evidence, support: np.ndarray | None = None) -> np.ndarray:
    """Of shape (features, samples), for the last of the exits in `seen` (exits so far, samples).

    The last feature is its `support`, if that is known already.
    """
    confidence = seen.confidence[-1]
    features = np.zeros((len(FEATURES), len(confidence)))
    features[0], features[2], features[3] = 1, seen.margin[-1], seen.entropy[-1]
    features[2:4][np.isnan(features[2:4])] = 0  # A trace without logits has no margin or entropy.
    features[1] = np.log(confidence / np.maximum(1 - confidence, 1 / MAX_ODDS))
    if len(seen.confidence) > 1:
        agrees = seen.prediction[-2] == seen.prediction[-1]
        features[4], features[5] = agrees, (2.0 * agrees - 1) * seen.confidence[-2]
        if support is None:
            support = ((seen.prediction[:-1] == seen.prediction[-1]) * seen.confidence[:-1]).mean(axis=0)
        features[6] = support
    return features


def supports(seen: Evidence) -> np.ndarray:
    """Each exit's support: the mean confidence of the exits before it, counting 0 for those that disagree.

    Sorting puts equal predictions side by side, so that no exit is compared with every other.
    """
    order = np.argsort(seen.prediction, axis=0, kind="stable")
    prediction, confidence = (
        np.take_along_axis(values, order, axis=0) for values in (seen.prediction, seen.confidence)
    )
    earlier = np.zeros(confidence.shape)
    for at in range(1, len(earlier)):
        earlier[at] = (earlier[at - 1] + confidence[at - 1]) * (prediction[at] == prediction[at - 1])
    np.put_along_axis(confidence, order, earlier, axis=0)
    return confidence / np.maximum(np.arange(len(earlier)), 1)[:, None]


def gate_score(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(weights @ features / 2)


def fit_gates(features: Sequence[np.ndarray], good: np.ndarray) -> np.ndarray:
    """The weights (exits, features) of a logistic regression of `good` (exits, samples) at each exit.

    An exit has few mistakes to learn from, so a ridge draws it toward one rule on confidence, fitted to all exits.
    """
    mixed = [at for at in range(len(good)) if not good[at].all()] or [0]
    pooled = np.concatenate([features[at] for at in mixed], axis=1)
    shared = np.zeros(len(FEATURES))
    shared[:2] = _logistic(pooled[:2], good[mixed].reshape(-1), np.full(2, LEAST_RIDGE), shared[:2])
    ridge = RIDGE * pooled.var(axis=1) + LEAST_RIDGE
    return np.array([_logistic(own, aim, ridge, shared) for own, aim in zip(features, good, strict=True)])


def _logistic(features: np.ndarray, good: np.ndarray, ridge: np.ndarray, prior: np.ndarray) -> np.ndarray:
    weights = np.zeros(len(features))
    for _ in range(NEWTON_STEPS):
        chance = gate_score(weights, features)
        hessian = (features * (chance * (1 - chance))) @ features.T + np.diag(ridge)
        step = np.linalg.solve(hessian, features @ (good - chance) - ridge * (weights - prior))
        weights += step
        if np.abs(step).max() < 1e-2:
            break
    return weights


def best_thresholds(
    scores: np.ndarray, rewards: np.ndarray, costs: np.ndarray, prices: np.ndarray, order: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each price, thresholds (prices, exits) by backward induction on reward - price x cost, and its mean.

    `scores`, `rewards` and `costs` have shape (exits, samples), and `order` sorts each exit's scores downwards.
    The second sweep weighs each exit by the samples that reach it.
    """
    exits, samples = scores.shape
    thresholds = np.zeros((len(prices), exits))
    reaches = np.ones((exits, len(prices), samples), bool)
    gains = np.zeros((len(prices), samples + 1))
    for sweep in range(2):
        for at in range(1, exits) if sweep else ():
            reaches[at] = reaches[at - 1] & (scores[at - 1] < thresholds[:, at - 1, None])
        value = rewards[-1] - prices[:, None] * costs[-1]
        for at in reversed(range(exits - 1)):
            here, ranked = rewards[at] - prices[:, None] * costs[at], scores[at, order[at]]
            gain = (here - value) * (reaches[at] + LEFT_WEIGHT)
            np.cumsum(gain.take(order[at], axis=1), axis=1, out=gains[:, 1:])
            cuts = np.concatenate([[np.inf], (ranked[:-1] + ranked[1:]) / 2, [0]])
            thresholds[:, at] = cuts[gains.argmax(axis=1)]
            value = np.where(scores[at] >= thresholds[:, at, None], here, value)
    return thresholds, value.mean(axis=1)
