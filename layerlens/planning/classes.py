"""No class is given up: the guard that every plan has, and the test of a drop in each class."""

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound, mean_is_below
from layerlens.planning.outcomes import Key, Outcomes

# The chance that the guard objects to a policy which keeps at least half of every class.
GUARD_LEVEL = 0.05


class Guard:
    """Objects to a policy that demonstrably loses over half of what the full model gets right in some class.

    It goes on objecting, to the policies that it is shown next, until half of that class is kept.
    """

    def __init__(self, classes: np.ndarray, full_is_right: np.ndarray) -> None:
        self.classes, self.full_is_right = classes, full_is_right
        self.at_stake = np.bincount(classes[full_is_right], minlength=1)
        self.watched = np.zeros(len(self.at_stake), bool)

    def given_up(self, right: np.ndarray) -> int | None:
        """The class that loses most, among those objected to, under a policy that is `right` on these samples."""
        lost = np.bincount(self.classes[self.full_is_right & ~right], minlength=len(self.at_stake))
        share = lost / np.maximum(self.at_stake, 1)
        confidence = 1 - GUARD_LEVEL / max(int(np.count_nonzero(self.at_stake)), 1)
        over_half = share > 0.5
        self.watched[over_half] |= binomial_lower_bound(lost[over_half], self.at_stake[over_half], confidence) > 0.5
        objected = self.watched & over_half
        return int((share * objected).argmax()) if objected.any() else None


class ClassDrop:
    """The test that each of `classes` drops by at most `limit`. All must pass, so none needs a correction.

    Where the full model is right by definition, the loss is 0 or 1 and the test is `exact`.
    """

    def __init__(self, key: Key, classes: np.ndarray, limit: float, confidence: float, exact: bool) -> None:
        self.limit, self.confidence, self.exact = limit, confidence, exact
        self.members = {int(label): np.flatnonzero(key.classes == label) for label in classes}

    def passes(self, outcomes: Outcomes) -> np.ndarray:
        lost = outcomes.lost
        return np.all([self._is_within(lost[:, members]) for members in self.members.values()], axis=0)

    def too_small(self) -> list[int]:
        """The classes that would fail even if they lost no sample at all."""
        return [label for label, members in self.members.items() if not self._is_within(np.zeros(len(members)))]

    def _is_within(self, lost: np.ndarray) -> np.ndarray:
        count = lost.shape[-1]
        if not count:
            return np.zeros(lost.shape[:-1], bool)
        if self.exact:
            return binomial_lower_bound(count - lost.sum(axis=-1), count, self.confidence) >= 1 - self.limit
        return mean_is_below(lost, self.limit, 1, self.confidence)


def keeps_classes(classes: np.ndarray, right: np.ndarray, class_drop: float | None) -> np.ndarray:
    """Which plain cuts satisfy the guard, or `class_drop`, on these samples. `right` ends with the full model."""
    if class_drop is None:
        return np.array([Guard(classes, right[-1]).given_up(cut) is None for cut in right])
    allowed = class_drop * np.bincount(classes)
    return np.array([(np.bincount(classes, right[-1].astype(int) - cut) <= allowed).all() for cut in right])
