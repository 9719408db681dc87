"""Synthetic logits like a deep classifier's: more accurate and more confident with depth, with errors that persist."""

from pathlib import Path

import numpy as np


def labels_for(samples, classes, seed):
    return np.random.default_rng(seed).integers(classes, size=samples)


def fill(logits, labels, seed):
    """Into an array of shape (layers, samples, classes), which may be a file."""
    random, (layers, samples, classes) = np.random.default_rng(seed + 1), logits.shape
    strength = np.linspace(0.5, 1.25, layers + 1)[1:] * np.sqrt(2 * np.log(classes))
    for start in range(0, samples, 2000):
        rows = np.arange(start, min(start + 2000, samples))
        shared, ease = random.standard_normal((len(rows), classes), np.float32), random.uniform(0.5, 1.5, len(rows))
        own = random.standard_normal((len(rows) + layers, classes), np.float32)
        for layer in range(layers):
            block = 0.8 * shared + 0.6 * own[layer : layer + len(rows)]
            block[np.arange(len(rows)), labels[rows]] += strength[layer] * ease
            logits[layer, rows[0] : rows[-1] + 1] = block * (1.5 + layer / layers)
    return logits


def in_memory(layers, samples, classes, seed):
    labels = labels_for(samples, classes, seed)
    return fill(np.empty((layers, samples, classes), np.float32), labels, seed), labels


def on_disk(folder, layers, samples, classes, seed):
    """Writes logits.npy and labels.npy."""
    labels = labels_for(samples, classes, seed)
    np.save(Path(folder, "labels.npy"), labels)
    shape = (layers, samples, classes)
    fill(np.lib.format.open_memmap(Path(folder, "logits.npy"), "w+", np.float32, shape), labels, seed).flush()
