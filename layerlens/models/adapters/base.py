"""The adapter for any torch module, which knows nothing about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from layerlens.data.images import Preprocessing
from layerlens.data.tokens import Tokenizing
from layerlens.errors import LayerlensError
from layerlens.models.signature import Inputs, Signature, TokenMask
from layerlens.models.survey import Seen, Survey
from layerlens.training.checkpoints import Checkpoint

POOL = "pool"


@dataclass(frozen=True)
class Origin:
    """The arguments that load a model again, from any folder."""

    model: str
    weights: str | None = None


class Adapter:
    """What is known about one family of models. A module that was passed in has no `origin`."""

    # The model's own classes, once for each way of naming them, the most readable first.
    namings: list[list[str]]
    checkpoint: Checkpoint | None = None
    # Whether its maps have their channels on the last axis.
    channels_last = False
    # Whether its classifier reads the first token.
    reads_class_token = False
    takes_text = False
    # False if its output is known to be features, and no answer.
    classifies = True
    preprocessing = Preprocessing()

    def __init__(self, module: nn.Module, name: str, origin: Origin | None) -> None:
        self.module, self.name, self.origin = module, name, origin
        self.namings = []

    def signature(self, example: Inputs, keywords: Sequence[str] | None, token_mask: TokenMask | None) -> Signature:
        return Signature.of(self.module, example, keywords, token_mask)

    def tokenizing(self, max_length: int | None) -> Tokenizing:
        """For a model that `takes_text`."""
        raise LayerlensError(
            f"Text needs a transformers model, which brings its tokenizer. For {self.name}, pass a DataLoader."
        )

    def default_taps(self) -> list[str] | None:
        """None leaves the choice to the flow of data through the model."""
        return self.anchors(repeats=False)

    def anchors(self, repeats: bool) -> list[str] | None:
        """The timeline paper's taps, if it has any for this model. It taps some maps twice, as `repeats` does."""
        return None

    def prefix_tokens(self, survey: Survey, seen: Seen) -> int:
        """How many of the leading tokens of a tensor are not patches."""
        return 0
