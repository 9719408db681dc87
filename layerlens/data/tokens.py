"""From texts to the tensors that a model expects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerlens.analysis.parallel import spans
from layerlens.data.source import Source
from layerlens.data.texts import texts_of

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
COUNTED_TOGETHER = 4096


@dataclass(frozen=True)
class Tokenizing:
    """`definition` is the tokenizer, as the `tokenizers` library saves one. `names` are the inputs that it makes.

    A text of more than `max_length` tokens loses those on its `truncation_side`.
    """

    definition: str = field(repr=False)
    names: tuple[str, ...]
    pad: int
    max_length: int
    truncation_side: str

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.definition)
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_length, direction=self.truncation_side)
        return tokenizer

    def _encoded(self, samples: Sequence[Sequence[str]]) -> list[Any]:
        return self._tokenizer.encode_batch_fast([texts[0] if len(texts) == 1 else tuple(texts) for texts in samples])

    def __call__(self, samples: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """A batch, padded on the right. Each sample is one text, or a pair."""
        encoded = self._encoded(samples)
        shape = (len(encoded), max(2, *map(len, encoded)))
        arrays = {
            IDS: np.full(shape, self.pad, np.int64),
            MASK: np.zeros(shape, np.int64),
            TYPES: np.zeros(shape, np.int64),
        }
        for row, each in enumerate(encoded):
            arrays[IDS][row, : len(each)] = each.ids
            arrays[MASK][row, : len(each)] = 1
            arrays[TYPES][row, : len(each)] = each.type_ids
        return {name: torch.from_numpy(arrays[name]) for name in self.names}

    def batches(self, source: Source, batch_size: int) -> Iterator[dict[str, Tensor]]:
        for rows in spans(len(source), batch_size):
            yield self(list(map(texts_of, source.subset(rows).records())))

    def count(self, source: Source) -> tuple[np.ndarray, int]:
        """Each sample's length in tokens, and how many samples are cut short."""
        lengths, truncated = list[int](), 0
        for rows in spans(len(source), COUNTED_TOGETHER):
            encoded = self._encoded(list(map(texts_of, source.subset(rows).records())))
            lengths += map(len, encoded)
            truncated += sum(bool(each.overflowing) for each in encoded)
        return np.array(lengths, np.int32), truncated

    def truncation_notice(self, truncated: int, count: int) -> str:
        return f"{truncated:,} of {count:,} texts are longer than {self.max_length:,} tokens, and are cut short."
