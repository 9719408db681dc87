"""Average precision at finding planted wrong labels, against cleanlab on the same out-of-fold probabilities.

python benchmarks/suspects.py RUN DATA [SAMPLES] [SEEDS]

RUN is an extraction of DATA that still has its features. Errors are planted in held-out samples, which the model has
not seen. They then stand in for training samples, and the probes of `extract --folds 5` are fitted on them.
cleanlab gets the probabilities of the last probe, under each of its scores that suits this job.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cleanlab.rank import get_label_quality_scores
from scipy.special import softmax
from sklearn.metrics import average_precision_score

import layerlens as ll
from layerlens.data.locate import open_data
from layerlens.data.splits import limited
from layerlens.extract.folds import fit_probe, folds_of
from layerlens.extract.shards import FeatureCache
from layerlens.tables.suspects import suspects

FOLDS, RATES = 5, (0.05, 0.2)
METHODS = ("self_confidence", "normalized_margin")


def cached_features(run):
    first = next(Path(run).glob("features/*/shard-*.npy"))
    record = np.load(first, mmap_mode="r", max_header_size=1 << 20).dtype
    columns = record.names[1:]
    cache = FeatureCache(first.parent, columns, [record[name].shape[0] for name in columns], np.float32)
    cache.index()
    return cache


def nearest_classes(features, labels):
    """For each class, the other class whose mean features are closest."""
    means = np.stack([features[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    return np.linalg.norm(means[:, None] - means, axis=2).argsort(axis=1)[:, 1]


@torch.no_grad()
def out_of_fold_logits(cache, source, seed):
    """Only the deeper half of the layers judges labels, so the others stay 0."""
    depth, folds = len(cache.widths), folds_of(source, FOLDS, seed)
    logits = np.zeros((depth, len(source), len(source.classes)), np.float32)
    for layer, fold in product(range(depth // 2, depth), range(FOLDS)):
        read = partial(cache.read, layer)
        probe = fit_probe(read, source.subset(folds != fold), torch.device("cpu"), seed)
        logits[layer, folds == fold] = probe(read(source.fingerprints[folds == fold]))
    return logits


def main(run, data, samples="3000", seeds="3"):
    cache = cached_features(run)
    source = open_data(data, text=None if ll.load(run).lengths is None else [])[1]
    source = limited(source.subset(cache.has(source.fingerprints) & source.labelled), int(samples), 0)
    truth, classes, rows = source.labels, len(source.classes), []
    nearest = nearest_classes(cache.read(len(cache.widths) - 1, source.fingerprints).numpy(), truth)
    # With two classes, the similar class is the only other one.
    kinds = ("uniform", "similar") if classes > 2 else ("uniform",)
    for kind, rate, seed in product(kinds, RATES, range(int(seeds))):
        random = np.random.default_rng(seed)
        is_planted = random.random(len(truth)) < rate
        others = nearest[truth] if kind == "similar" else (truth + random.integers(1, classes, len(truth))) % classes
        labels = np.where(is_planted, others, truth)
        logits = out_of_fold_logits(cache, replace(source, labels=labels), seed)
        table = suspects(ll.Trace.from_logits(logits, labels)).sort_values("sample_id")
        scores = {"layerlens": table["score"]}
        for method in METHODS:
            scores[method] = -get_label_quality_scores(labels, softmax(logits[-1].astype(float), axis=1), method=method)
        row = {name: average_precision_score(is_planted, score) for name, score in scores.items()}
        suggested = (table["suggested"].astype(int).to_numpy() == truth)[is_planted].mean()
        rows.append({"errors": kind, "rate": rate, **row, "true class suggested": suggested})
    print(f"{len(source):,} samples of {classes} classes, means of {seeds} seeds")
    print(pd.DataFrame(rows).groupby(["errors", "rate"]).mean().round(4).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
