"""The gate of a certified policy: each exit's chance of being right, and the thresholds to set on it."""

import numpy as np

from layerlens.analysis.softmax import Evidence

FEATURES = ("bias", "log_odds", "margin", "entropy", "agrees", "signed_previous", "support")
# These weights make the gate's score the confidence itself.
CONFIDENCE_WEIGHTS = np.array([name == "log_odds" for name in FEATURES], float)
RIDGE, NEWTON_STEPS, MAX_ODDS = 2.0, 8, 1e6
# Samples that have left still count a little, so that an exit that few reach gets a sensible threshold.
LEFT_WEIGHT = 0.02


def gate_features(seen: Evidence) -> np.ndarray:
    """Of shape (features, samples), for the last of the exits in `seen` (exits so far, samples)."""
    confidence = seen.confidence[-1]
    features = np.zeros((len(FEATURES), len(confidence)))
    features[0], features[2], features[3] = 1, seen.margin[-1], seen.entropy[-1]
    features[2:4][np.isnan(features[2:4])] = 0  # A trace without logits has no margin or entropy.
    features[1] = np.log(confidence / np.maximum(1 - confidence, 1 / MAX_ODDS))
    if len(seen.confidence) > 1:
        agrees = seen.prediction[:-1] == seen.prediction[-1]
        features[4], features[5] = agrees[-1], (2.0 * agrees[-1] - 1) * seen.confidence[-2]
        features[6] = (agrees * seen.confidence[:-1]).mean(axis=0)
    return features


def gate_score(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(weights @ features / 2)


def fit_gate(features: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Logistic regression of `good` on the features, with a light ridge on their standardised weights."""
    ridge = RIDGE * features.var(axis=1) + 1e-3
    weights = np.zeros(len(features))
    for _ in range(NEWTON_STEPS):
        chance = gate_score(weights, features)
        hessian = (features * (chance * (1 - chance))) @ features.T + np.diag(ridge)
        step = np.linalg.solve(hessian, features @ (good - chance) - ridge * weights)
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
