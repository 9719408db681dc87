"""What a head is fitted to: labels, the model's own answers, or both."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, as_tensor


@dataclass(frozen=True)
class Targets:
    """`labels` are among `classes`, with -1 for none. `teacher` gives the model's logits for samples, by position.

    With a teacher, `label_share` of a labelled sample's target is its label. The rest, and all of an unlabelled
    sample's, is the teacher's softmax at `temperature`.
    """

    labels: np.ndarray
    classes: int
    teacher: Callable[[np.ndarray], Tensor] | None = None
    label_share: float = 1.0
    temperature: float = 1.0

    def __len__(self) -> int:
        return len(self.labels)

    def __call__(self, rows: np.ndarray) -> Tensor:
        """Class numbers (samples,) without a teacher, and otherwise probabilities (samples, classes)."""
        labels = as_tensor(self.labels[rows])
        if self.teacher is None:
            return labels
        share = (labels >= 0) * self.label_share
        mixed = (self.teacher(rows) / self.temperature).softmax(dim=1) * (1 - share[:, None])
        return mixed.scatter_add_(1, labels.clamp(min=0)[:, None], share[:, None])
