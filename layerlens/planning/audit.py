"""The audit: some samples also run to the end, and a sequential test watches how often the policy disagrees there."""

import threading
import warnings
from typing import Any

import numpy as np

from layerlens.analysis.bounds import binomial_lower_bound
from layerlens.errors import LayerlensError

SHARE = 0.02
BOUND_CONFIDENCE = 0.99
# One bet for each size of shift: the share of the agreeing samples that turn to disagreeing.
SHIFTS = np.array([[0.03], [0.1], [0.3]])
# While the bound holds, a false alarm takes at least this many audits on average.
ALARM = 1e5
# From this evidence on, the share is raised. Clean streams seldom get there, and leave again within a few audits.
SUSPICIOUS, RAISE = 10, 10
# After an alarm, the policy answers again once this many samples in a row have kept to the bound.
RECOVERY = 2000


class AuditAlarm(UserWarning):
    """The policy disagrees with the full model more often than it did on the calibration samples."""


def disagreement_bound(differs: np.ndarray) -> float:
    """An upper confidence bound on the share of samples whose answer `differs` from the full model's."""
    return 1 - float(binomial_lower_bound(np.sum(~differs), len(differs), BOUND_CONFIDENCE))


class Audit:
    """Notices, with no labels, when the data has moved away from what a policy was certified on.

    Call `pick` for each batch, run the picked rows to the end, and give `observe` the result.
    While `fallen_back` is true, answer with the full model. Threads may share one audit.

    Parameters
    ----------
    bound : float
        The highest share of disagreements that is normal, such as `Policy.disagreement_bound`.
    share : float
        The share of samples to pick. It is ten times as high while the evidence is.
    seed : int
        Decides which samples are picked.

    Attributes
    ----------
    samples, audited, disagreements : int
        How many samples were offered to `pick`, how many were observed, and how many of those differed.
    evidence : float
        About 1 or less while all is well. The alarm is at 100,000.
    fallen_back : bool
        Whether the full model should answer now.
    alarms : int
        How many times it has fallen back. Only the first time gives a warning.
    first_alarm : int or None
        `samples` at the first alarm.

    Examples
    --------
    >>> audit = Audit(bound=0.03)
    >>> picked = audit.pick(1000)
    >>> audit.observe(np.zeros(picked.sum(), bool))
    >>> audit.samples, audit.fallen_back
    (1000, False)
    """

    def __init__(self, bound: float, share: float = SHARE, seed: int = 0) -> None:
        if share is True or not 0 <= share <= 1:
            raise LayerlensError(f"The share of samples to audit is a fraction from 0 to 1, but it is {share}.")
        if not 0 <= bound <= 1:
            raise LayerlensError(f"The bound on disagreement is a fraction from 0 to 1, but it is {bound}.")
        self.bound, self.share = float(bound), float(share)
        self.samples = self.audited = self.disagreements = self.alarms = 0
        self.evidence, self.fallen_back = 1.0, False
        self.first_alarm: int | None = None
        normal = max(self.bound, 1e-9)
        self._if_differs = np.log1p((1 - normal) * SHIFTS / normal)
        self._if_agrees = np.log1p(-SHIFTS)
        self._log_wealth = np.zeros_like(SHIFTS)
        self._recent = np.zeros(0, bool)
        self._random = np.random.default_rng(seed)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __repr__(self) -> str:
        state = "the full model answers" if self.fallen_back else "the policy answers"
        return (
            f"<Audit: {self.audited:,} of {self.samples:,} samples audited, {self.disagreements:,} disagreed "
            f"(up to {self.bound:.1%} is normal), evidence {self.evidence:.3g}, alarms {self.alarms}: {state}>"
        )

    def pick(self, count: int) -> np.ndarray:
        """A mask of the rows to send to the end, among the next `count`. It is all of them once fallen back."""
        with self._lock:
            self.samples += count
            if self.fallen_back:
                return np.ones(count, bool)
            return self._random.random(count) < self.share * (RAISE if self.evidence >= SUSPICIOUS else 1)

    def observe(self, differs: np.ndarray) -> None:
        """Take, for each picked sample, whether the policy's answer differs from the full model's."""
        differs = np.asarray(differs, bool).reshape(-1)
        with self._lock:
            self.audited += len(differs)
            self.disagreements += int(differs.sum())
            had_alarm = self.alarms > 0
            while len(differs):
                used = self._await_recovery(differs) if self.fallen_back else self._await_alarm(differs)
                differs = differs[used:]
            is_first_alarm = self.alarms > 0 and not had_alarm
        if is_first_alarm:
            message = (
                f"After {self.first_alarm:,} samples, the early exits disagree with the full model more often than "
                f"the {self.bound:.1%} that calibration allows. The data has changed, so the promise no longer holds. "
                "The full model answers until they agree again. Extract and plan on data like this to exit early on it."
            )
            warnings.warn(message, AuditAlarm, stacklevel=2)

    def _await_alarm(self, differs: np.ndarray) -> int:
        """A CUSUM for each bet: S = max(S, 0) + step. Returns how many samples it took, up to an alarm."""
        steps = np.where(differs, self._if_differs, self._if_agrees)
        totals = np.cumsum(steps, axis=1)
        lowest_before = np.minimum.accumulate(totals - steps, axis=1)
        log_wealth = totals - np.minimum(lowest_before, -np.maximum(self._log_wealth, 0))
        evidence = np.exp(np.minimum(log_wealth, 100)).mean(axis=0)
        alarming = np.flatnonzero(evidence >= ALARM)
        last = int(alarming[0]) if len(alarming) else len(differs) - 1
        self._log_wealth, self.evidence = log_wealth[:, [last]], float(evidence[last])
        if len(alarming):
            self.fallen_back, self.alarms = True, self.alarms + 1
            if self.first_alarm is None:
                self.first_alarm = self.samples
        return last + 1

    def _await_recovery(self, differs: np.ndarray) -> int:
        """Returns how many samples it took, up to the end of a run of `RECOVERY`."""
        taken = differs[: RECOVERY - len(self._recent)]
        self._recent = np.concatenate([self._recent, taken])
        if len(self._recent) == RECOVERY:
            if self._recent.mean() <= self.bound:
                self.fallen_back, self.evidence, self._log_wealth = False, 1.0, np.zeros_like(SHIFTS)
            self._recent = np.zeros(0, bool)
        return len(taken)
