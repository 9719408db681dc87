"""How much each sample deserves a look, from readings of shape (layers, samples). Higher is worse."""

import numpy as np

from layerlens.analysis.softmax import Readings

MOST_JUDGES = 8
# A layer that is this much less accurate than the best has 1 / e of its say.
ACCURACY_SCALE = 0.02
# Standard deviations by which two classes must be mixed up more often than others.
CLEAR = 2
# A strong rival is evidence too, but with many classes a wrong label often has several.
RIVAL_POWER = 0.25
TINY = 1e-30


def hardness(readings: Readings) -> np.ndarray:
    """From 0, if every layer is sure of the last layer's answer, to nearly 1, if no other layer gives it."""
    return 1 - np.mean(readings.confidence * (readings.prediction == readings.prediction[-1]), axis=0)


def wrongness(readings: Readings, labels: np.ndarray) -> np.ndarray:
    """The last layer's confidence where it is wrong, 0 where it is right, and NaN without a label."""
    return np.where(labels < 0, np.nan, readings.confidence[-1] * (readings.prediction[-1] != labels))


def suspect_labels(readings: Readings, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The class that the deeper layers favour, and the evidence against the label, which is NaN without one.

    The evidence is their weighted mean of ln(p(rival) ** 0.25 / p(label)), where the rival is the likeliest other
    class. It rises by the log of `_mix_ups`.
    """
    layers, weights = _judges(readings.prediction, labels)
    judges = readings.select(layers)
    votes = weights[:, None] * judges.confidence
    support = np.stack([(votes * (judges.prediction == prediction)).sum(axis=0) for prediction in judges.prediction])
    favoured = np.take_along_axis(judges.prediction, support.argmax(axis=0)[None], axis=0)[0]

    is_right, rest = judges.prediction == labels, np.maximum(1 - judges.confidence, TINY)
    # Without logits, the other classes are taken to share what the top one leaves.
    guessed = np.log(np.where(is_right, judges.confidence, rest / (classes - 1)))
    of_label = np.maximum(np.where(np.isnan(judges.label_logprob), guessed, judges.label_logprob), np.log(TINY))
    # The margin is too coarse to give a tiny second probability, but the rest bounds it.
    second = np.fmin(np.fmax(judges.confidence - judges.margin, rest / (classes - 1)), rest)
    of_rival = np.log(np.where(is_right, second, judges.confidence))

    known, scores = labels >= 0, np.full(len(labels), np.nan)
    if known.any():
        mix_ups = _mix_ups(favoured[known], support.max(axis=0)[known], labels[known], classes)
        scores[known] = (weights @ (RIVAL_POWER * of_rival - of_label))[known] + np.log(mix_ups)
    return favoured, scores


def _judges(prediction: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most accurate layers of the deeper half, and weights that sum to 1."""
    deeper = np.arange(len(prediction) // 2, len(prediction))[::-1]
    accuracy = (prediction[deeper] == labels).sum(axis=1) / max(np.count_nonzero(labels >= 0), 1)
    best = np.argsort(-accuracy, kind="stable")[:MOST_JUDGES]
    weights = np.exp((accuracy[best] - accuracy.max()) / ACCURACY_SCALE)
    return deeper[best], weights / weights.sum()


def _mix_ups(favoured: np.ndarray, support: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """How many times more often than other wrong labels each sample's is given to its favoured class. At least 1.

    Only the surer half of each favoured class is counted, since there the label is the likelier to be at fault.
    """
    sizes = np.bincount(favoured, minlength=classes)
    middles = np.cumsum(sizes) - (sizes + 1) // 2
    medians = support[np.lexsort((support, favoured))][middles[favoured]]
    counted = (support >= medians) & (favoured != labels)
    _, pair = np.unique(favoured.astype(np.int64) * classes + labels, return_inverse=True)
    others = np.bincount(pair, counted)[pair] - counted
    # A quarter is added so that a pair that is expected almost never cannot stand out by one sample.
    expected = sizes[favoured] * counted.mean() / (classes - 1) + 0.25
    ratio = np.maximum((others + 0.5 - CLEAR * np.sqrt(expected)) / expected, 1)
    # A model has a few favourite mistakes of its own. Where labels are mixed up, such pairs hold most disagreements.
    return ratio if np.count_nonzero(ratio[counted] > 1) > counted.sum() / 2 else np.ones(len(labels))
