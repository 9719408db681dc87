"""A model with its taps chosen, described and priced."""

from collections.abc import Sequence
from math import prod

import numpy as np
from torch import Tensor

from layerlens.errors import LayerlensError
from layerlens.heads.modules import Head, LinearHead, OutputHead
from layerlens.limits import require_within_limit
from layerlens.models.adapters.base import Adapter
from layerlens.models.entry import Entry, Tap, copied
from layerlens.models.exits import Site
from layerlens.models.layouts import find_layout
from layerlens.models.reference import is_close
from layerlens.models.signature import Inputs, Signature
from layerlens.models.survey import Survey
from layerlens.models.taps import choose_taps, exit_taps, final_features, linear_before
from layerlens.trace.full_model import CLASSIFIER


class TappedModel:
    """With no `names`, a model that returns several tensors is taken to have exits of its own.

    `sites` are the places whose features are cached: the `probed` ones, then the model's output if only that
    shows what its classifier says. `taps` are theirs, and go on to the full model's `end` if the sites do not.
    """

    def __init__(
        self,
        adapter: Adapter,
        example: Inputs,
        names: str | Sequence[str] | None = None,
        signature: Signature | None = None,
    ) -> None:
        self.entry = Entry(adapter.module, signature or adapter.signature(example, None, None), example)
        if self.entry.signature.pads:
            _check_padding(self.entry, copied(example, 2))
        survey, larger = Survey(self.entry, copied(example, 2)), Survey(self.entry, copied(example, 3))
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
        self.has_exits = names is None and len(survey.outputs) > 1
        if self.has_exits:
            _check_exits(larger.outputs, larger.batch, survey.deepest)
        taps = exit_taps(survey) if self.has_exits else choose_taps(survey, adapter, names)
        require_within_limit("layers", len(taps))
        self.probed = len(taps)
        self.reaches_end = self.has_exits or taps[-1] == final_features(survey)
        self.end = Tap("output", f"outputs.{len(taps) - 1}") if self.has_exits else survey.end
        shape = larger.seen(self.end).shape
        gives_one_row_each = shape[:1] == (larger.batch,) and set(shape[2:]) <= {1}
        # How many numbers the model gives per sample, or 0 if it gives no such list.
        self.width = prod(shape[1:]) if adapter.classifies and gives_one_row_each else 0
        is_output = self.has_exits or taps[-1].module == self.end.module
        ends_in_classifier = is_output or taps[-1] == linear_before(survey, taps[-1].name)
        if self.width and not ends_in_classifier:
            taps.append(self.end)
        self.sites = [Site(tap.name, tap, find_layout(tap, survey, larger, adapter)) for tap in taps]
        self.taps = taps if self.reaches_end or self.width else [*taps, self.end]
        outputs = [tap for tap in taps if tap.module.startswith("outputs.")]
        self._gives_probabilities = {tap: larger.gives_probabilities(tap) for tap in outputs}
        self._stage_macs, self._branch_macs, self.plain_macs = survey.macs([*self.taps, self.end])
        self.activation_bytes = 4 * max(prod(call.output.shape) for call in survey.calls if call.output) // survey.batch

    @property
    def classes(self) -> int:
        """How many classes the model's own outputs could tell apart. One logit serves two."""
        return 2 if self.width == 1 else self.width

    @property
    def classifier(self) -> Site:
        return Site(CLASSIFIER, self.sites[-1].tap, self.sites[-1].layout)

    def own_head(self, position: int) -> Head:
        """What turns the features at a site into the logits that the model itself gives from there."""
        tap = self.taps[position]
        if tap.before:
            return LinearHead.of(self.entry.get_submodule(tap.module))
        return OutputHead(self._gives_probabilities[tap])

    def macs(self, positions: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Per sample, for the model cut at these of its taps: each stage's, and the work that only its tap needs."""
        return np.diff(np.cumsum(self._stage_macs)[list(positions)], prepend=0), self._branch_macs[list(positions)]


def _check_padding(entry: Entry, inputs: Inputs) -> None:
    end = [Tap("output", "outputs.0")]
    length, signature = inputs[0].shape[1], entry.signature
    plain, padded = (entry.tapped(end, signature.padded_to(length + more, inputs))[0] for more in (0, 3))
    # Of a sequence, only the first token is sure to be real.
    if not (is_close(padded[:, 0], plain[:, 0]) if plain.ndim == 3 else is_close(padded, plain)):
        raise LayerlensError("The model's answer changes with the padding after a text, so texts cannot share a batch.")


def _check_exits(outputs: list[Tensor], samples: int, deepest: list[int]) -> None:
    shapes = [tuple(output.shape) for output in outputs]
    if len(set(shapes)) > 1 or len(shapes[0]) > 2 or shapes[0][:1] != (samples,):
        raise LayerlensError(
            f"Expected every exit to give logits of one shape (samples, classes), but for {samples} samples the "
            f"model returned {', '.join(map(str, shapes))}. Return only the exits, or name modules with --taps."
        )
    if len(outputs) - 1 not in deepest:
        raise LayerlensError(
            f"The exits must be returned from earliest to last, but number {deepest[0]} is the deepest."
        )
