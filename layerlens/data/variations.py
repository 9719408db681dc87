"""Variations of training samples, for heads that learn the model's answers. They carry their originals' ids."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from layerlens.analysis.inputs import UNLABELLED
from layerlens.analysis.seeding import mix
from layerlens.data.images import decode
from layerlens.data.source import Record, Source, fingerprint
from layerlens.data.texts import BETWEEN, texts_of

ENOUGH_SAMPLES, EXCERPTS_PER_TEXT = 24_000, 2
# The least and the most of a text's words, and of an image's sides.
EXCERPT_SHARES, VIEW_SHARES = (0.3, 0.7), (0.8, 1.0)


def with_excerpts(train: Source, held_out: np.ndarray, seed: int) -> Source:
    """`train`, and then runs of its texts' words. None has a `held_out` fingerprint."""
    random, originals = np.random.default_rng(seed), list(train.records())
    taken = {*train.fingerprints.tolist(), *held_out.tolist()}
    parents, keys, excerpts = [], [], list[bytes]()
    for parent in _parents(train, EXCERPTS_PER_TEXT):
        record = BETWEEN.join(_excerpt(text, random).encode() for text in texts_of(originals[parent]))
        if (key := fingerprint(record)) not in taken:
            taken.add(key)
            keys.append(key)
            parents.append(parent)
            excerpts.append(record)
    return _extended(train, parents, np.array(keys, np.int64), lambda rows: (excerpts[row] for row in rows))


def with_views(train: Source, seed: int) -> Source:
    """`train`, and then a mirrored, enlarged part of each image."""
    parents = np.sort(_parents(train, 1))
    keys = mix(train.fingerprints[parents].view(np.uint64), seed)

    def read(rows: np.ndarray) -> Iterator[Record]:
        originals = train.subset(parents[rows])
        for key, record, sample_id in zip(keys[rows], originals.records(), originals.ids, strict=True):
            yield _view(decode(record, sample_id), np.random.default_rng(key))

    return _extended(train, parents.tolist(), keys.view(np.int64), read)


def _parents(train: Source, copies: int) -> np.ndarray:
    """Picked by content, so that the order of the rows does not matter."""
    distinct = np.unique(train.fingerprints, return_index=True)[1]
    return np.tile(distinct, copies)[: max(0, ENOUGH_SAMPLES - len(train))]


def _extended(
    train: Source, parents: Sequence[int], keys: np.ndarray, read: Callable[[np.ndarray], Iterator[Record]]
) -> Source:
    """`read` takes positions among the variations, which are unlabelled."""

    def read_rows(rows: np.ndarray) -> Iterator[Record]:
        for run in np.split(rows, np.flatnonzero(np.diff(rows < len(train))) + 1):
            yield from train.subset(run).records() if (run < len(train)).all() else read(run - len(train))

    return replace(
        train,
        ids=train.ids[[*range(len(train)), *parents]],
        labels=np.pad(train.labels, (0, len(keys)), constant_values=UNLABELLED),
        read_rows=read_rows,
        rows=np.arange(len(train) + len(keys)),
        known_fingerprints=np.concatenate([train.fingerprints, keys]),
    )


def _excerpt(text: str, random: np.random.Generator) -> str:
    words = text.split()
    count = int(np.ceil(len(words) * random.uniform(*EXCERPT_SHARES)))
    start = random.integers(len(words) - count + 1)
    return " ".join(words[start : start + count])


def _view(image: Image.Image, random: np.random.Generator) -> bytes:
    width, height = random.uniform(*VIEW_SHARES) * np.array(image.size)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    part = image.resize(image.size, Image.Resampling.LANCZOS, (left, top, left + width, top + height))
    ImageOps.mirror(part).save(file := io.BytesIO(), "BMP")
    return file.getvalue()
