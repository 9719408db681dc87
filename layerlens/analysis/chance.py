"""Whether predictions are no better than guessing, which almost always means a mistake in the inputs."""

import numpy as np

# How many standard deviations count as evidence.
SURE = 3
# With this many samples, never being right is evidence enough, whatever the classes.
NEVER_RIGHT = 30


def is_at_chance(prediction: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the samples show that the predictions are no better than guesses, or are for other classes.

    Chance is what the same predictions score on shuffled labels, so a constant answer is at chance however common
    its class is. Predictions are at chance if they do not clearly beat that, on enough samples to tell. They also
    are if renaming the predicted classes would clearly more than double their lead over it.

    Parameters
    ----------
    prediction : array of shape (samples,)
        The predicted class numbers.
    labels : array of shape (samples,)
        The true class numbers. Samples with a negative label are left out.

    >>> is_at_chance(np.zeros(1000, int), np.repeat([0, 1], [880, 120]))
    True
    >>> is_at_chance(np.zeros(20, int), np.repeat([0, 1], [18, 2]))
    False
    """
    prediction, labels = prediction[labels >= 0].astype(np.int64), labels[labels >= 0].astype(np.int64)
    if not (prediction == labels).any() and len(labels) >= NEVER_RIGHT:
        return True
    if len(np.unique(labels)) < 2:
        return False
    lead, variance = _lead_over_chance(prediction, labels)
    if lead > SURE * np.sqrt(variance) + 1:
        renamed_lead, _ = _lead_over_chance(_renamed(prediction, labels), labels)
        return _is_clearly_below(lead, variance, renamed_lead / 2)
    perfect_lead, _ = _lead_over_chance(labels, labels)
    return _is_clearly_below(lead, variance, perfect_lead / 2)


def _lead_over_chance(prediction: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """How many more samples are right than with shuffled labels, and the variance of that count under shuffling."""
    count, classes = len(labels), max(prediction.max(), labels.max()) + 1
    predicted = np.bincount(prediction, minlength=classes) / count
    actual = np.bincount(labels, minlength=classes) / count
    chance = predicted @ actual
    variance = chance + chance**2 - (predicted * actual) @ (predicted + actual)
    return (prediction == labels).sum() - count * chance, count * max(float(variance), 0)


def _is_clearly_below(lead: float, variance: float, other_lead: float) -> bool:
    """The other lead is a count too, so its variance is about its size."""
    return bool(lead + SURE * np.sqrt(variance + max(other_lead, 0)) < other_lead)


def _renamed(prediction: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The predictions, with each class renamed to the commonest label of the samples that it was predicted for."""
    classes = max(prediction.max(), labels.max()) + 1
    pairs, counts = np.unique(prediction * classes + labels, return_counts=True)
    predicted, label = np.divmod(pairs, classes)
    most = np.zeros(classes, int)
    np.maximum.at(most, predicted, counts)
    # A label must lead by two samples, or a sample would vouch for its own label.
    is_close = counts >= most[predicted] - 1
    leads = is_close & (counts > 1) & (np.bincount(predicted[is_close], minlength=classes)[predicted] == 1)
    new_name = np.arange(classes)
    new_name[predicted[leads]] = label[leads]
    return new_name[prediction]
