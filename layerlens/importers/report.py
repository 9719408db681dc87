"""What `import` understood, in a few lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from layerlens.errors import some
from layerlens.trace import Trace


@dataclass(frozen=True)
class Imported:
    """A trace, and how it was read. `values` says what the outputs are, and `pairing` how a labels file was matched."""

    trace: Trace
    sources: Mapping[str, Sequence[str]]
    unused: Sequence[str]
    values: str
    pairing: str | None

    def lines(self, saved: Trace) -> list[str]:
        """`saved` is the trace as it was written, whose accuracy is known without another pass over the logits."""
        read = [
            f"{'values' if role == 'logits' else role} from {_listed(names)}" for role, names in self.sources.items()
        ]
        unused = f" Not used: {_listed(self.unused)}." if self.unused else ""
        lines = [f"Read {'; '.join(read)}.{unused}", f"Values: {self.values}, for the classes {some(saved.classes)}."]
        labelled = np.count_nonzero(saved.has_answer)
        if not labelled:
            return [*lines, "Labels: none, so only the analyses that need none will run."]
        pairing = f", {self.pairing}" if self.pairing else ""
        read_as = self.trace.provenance["labels_read_as"]
        lines.append(f"Labels: {read_as}{pairing}. Unlabelled: {len(saved) - labelled:,} of {len(saved):,} samples.")
        correct = sum(np.count_nonzero(saved.readings(str(s)).label_rank[-1] == 0) for s in np.unique(saved.split))
        layer = f" (the last layer, {saved.layers[-1]})" if len(saved.layers) > 1 else ""
        return [*lines, f"Accuracy of the full model{layer} on all labelled samples: {correct / labelled:.1%}."]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]} ({len(names):,})"
