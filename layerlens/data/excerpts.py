"""Excerpts of texts: more samples for heads that learn from the model's answers, which cost no labelling."""

from dataclasses import replace

import numpy as np

from layerlens.analysis.inputs import UNLABELLED
from layerlens.data.source import Source, fingerprint
from layerlens.data.texts import BETWEEN, texts_of

PER_TEXT, ENOUGH_SAMPLES = 2, 24_000
SHORTEST, LONGEST = 0.3, 0.7


def with_excerpts(train: Source, held_out: np.ndarray, seed: int) -> Source:
    """`train`, and then unlabelled runs of its texts' words, under their ids. None has a `held_out` fingerprint."""
    random, records = np.random.default_rng(seed), list(map(bytes, train.records()))
    keys, parents = train.fingerprints.tolist(), list(range(len(train)))
    taken = {*keys, *held_out.tolist()}
    # By content, so that the order of the rows does not matter.
    for parent in np.tile(np.argsort(keys), PER_TEXT)[: max(0, ENOUGH_SAMPLES - len(train))]:
        record = BETWEEN.join(_excerpt(text, random).encode() for text in texts_of(records[parent]))
        if (key := fingerprint(record)) not in taken:
            taken.add(key)
            records.append(record)
            keys.append(key)
            parents.append(parent)
    return replace(
        train,
        ids=train.ids[parents],
        labels=np.pad(train.labels, (0, len(records) - len(train)), constant_values=UNLABELLED),
        read_rows=lambda rows: (records[row] for row in rows),
        rows=np.arange(len(records)),
        known_fingerprints=np.array(keys, np.int64),
    )


def _excerpt(text: str, random: np.random.Generator) -> str:
    words = text.split()
    count = int(np.ceil(len(words) * random.uniform(SHORTEST, LONGEST)))
    start = random.integers(len(words) - count + 1)
    return " ".join(words[start : start + count])
