"""The equations as written, one sample at a time, in float64."""

import numpy as np
from scipy.special import softmax


def bin_of(confidence, bins):
    return next(index for index in range(bins) if confidence <= (index + 1) / bins)


def ece(confidence, correct, bins=15):
    index = np.array([bin_of(value, bins) for value in confidence])
    members = [index == number for number in set(index)]
    return sum(inside.mean() * abs(correct[inside].mean() - confidence[inside].mean()) for inside in members)


def readings(row, label):
    p = softmax(row.astype(float))
    order = sorted(range(len(row)), key=lambda at: (-row[at], at))
    with np.errstate(divide="ignore"):
        return {
            "prediction": order[0],
            "confidence": p[order[0]],
            "entropy": -sum(value * np.log(value) for value in p if value),
            "margin": p[order[0]] - p[order[1]],
            "label_logprob": np.log(p[label]),
            "label_rank": order.index(label),
            "brier": ((p - np.eye(len(p))[label]) ** 2).sum(),
        }


def timeline(path, label, k):
    last = len(path) - 1
    stable = [at for at in range(last - k + 1) if len(set(path[at : at + k + 1])) == 1]
    return {
        "layer": min(stable, default=last),
        "stable": bool(stable),
        "ecsl": min((at for at in stable if path[at] == label), default=last),
        "awf": min((at for at in stable if label not in path), default=last),
    }


def flips(path, label):
    last, layers = len(path) - 1, range(len(path))
    return {
        "flips": sum(path[at] != path[at - 1] for at in layers[1:]),
        "first_flip": min((at for at in layers if path[at] != path[0]), default=last),
        "max_run": max(b - a + 1 for a in layers for b in layers[a:] if len(set(path[a : b + 1])) == 1),
        "earliest_final": min(at for at in layers if path[at] == path[-1]),
        "earliest_correct": min((at for at in layers if path[at] == label), default=last),
    }


def neighbour_accuracy(confidence, correct, count):
    return np.array([correct[np.argsort(abs(confidence - value))[:count]].mean() for value in confidence])


def diagram(confidence, correct, bins=50):
    index = np.array([bin_of(value, bins) for value in confidence])
    return {number: correct[index == number].mean() for number in set(index)}


def exits(leaves, layers, samples):
    return np.array([next((at for at in range(layers) if leaves(at, i)), layers - 1) for i in range(samples)])


def product(logits, weights):
    running = np.cumprod(np.maximum(logits.astype(float), 0) ** np.array(weights)[:, None, None], axis=0)
    total = running.sum(axis=2, keepdims=True)
    return np.where(total > 0, running / np.where(total > 0, total, 1), softmax(logits.astype(float), axis=2))
