"""Follows the audited samples of one stream through the stages."""

from dataclasses import dataclass

import numpy as np

from layerlens.models.history import History
from layerlens.planning.audit import Audit

# Few audited samples reach the deep stages, so they do not wait there for a full batch. After this many further
# samples, or two batches, they go on.
PATIENCE = 128
UNDECIDED = -1


@dataclass
class Auditor:
    """It keeps its marks in the samples' history.

    `picked` samples go to the end, and the `withheld` among them are answered there. `answer` is the policy's.
    """

    audit: Audit
    batch_size: int
    round: int = 0
    started_in_round: int = 0

    def start(self, count: int) -> History:
        self.started_in_round += count
        picked = self.audit.pick(count)
        return {
            "picked": picked,
            "withheld": picked & self.audit.fallen_back,
            "answer": np.full(count, UNDECIDED),
            "round": np.full(count, self.round),
        }

    def route(self, history: History, leaving: np.ndarray, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Note the policy's answers. Returns which samples are given theirs now, and which go on."""
        leaving = leaving & (history["answer"] == UNDECIDED)
        history["answer"] = np.where(leaving, prediction, history["answer"])
        return leaving & ~history["withheld"], history["picked"] | (history["answer"] == UNDECIDED)

    def finish(self, history: History, full_prediction: np.ndarray) -> np.ndarray:
        """Report to the audit. Returns which samples get the full model's answer."""
        self.audit.observe((history["answer"] != full_prediction)[history["picked"]])
        return history["withheld"]

    def ends_round(self) -> bool:
        if self.started_in_round < max(PATIENCE, 2 * self.batch_size):
            return False
        self.round, self.started_in_round = self.round + 1, 0
        return True

    def overdue(self, history: History) -> np.ndarray:
        """The audited samples that have waited for a whole round."""
        return history["picked"] & (history["round"] < self.round - 1)
