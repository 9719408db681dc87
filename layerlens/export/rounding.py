"""Rounding a layer's weights to int8 so that its outputs change little. Weights have a row per output."""

from typing import NamedTuple

import numpy as np

from layerlens.analysis.parallel import spans
from layerlens.export.ranges import Range

# Processors without VNNI add two products of an activation and a weight in 16 bits: 2 x 255 x 64 just fits.
WEIGHT_LEVELS = 64
# The bias is counted in the products' own steps, and must leave them room in 32 bits.
BIAS_LEVELS = 1 << 29
# Added to the inputs' variances, as a share of their mean, since few samples estimate the covariance.
DAMPING = 0.05
ROUNDED_TOGETHER = 128


class Rounded(NamedTuple):
    """The weights are `levels` times each row's step. `bias` also makes up for their mean error."""

    levels: np.ndarray
    steps: np.ndarray
    bias: np.ndarray


def round_layer(weight: np.ndarray, bias: np.ndarray, seen: Range) -> Rounded:
    """For a convolution or a matrix product, whose input takes the values `seen`."""
    rows, (input_step, _) = weight.reshape(len(weight), -1), seen.grid()
    steps = np.maximum(np.abs(rows).max(axis=1) / WEIGHT_LEVELS, np.abs(bias) / input_step / BIAS_LEVELS)
    steps = np.where(steps > 0, steps, 1).astype(np.float32)
    exact = (rows / steps[:, None]).reshape(weight.shape)
    levels = _by_kernel(exact) if seen.covariance is None else _with_feedback(exact, seen.covariance)
    # An input channel that is too faint to show always reads as 0.
    shown = np.where(seen.reach < input_step / 2, 0, seen.mean)
    drift = _mean_output(levels, shown) * steps - _mean_output(weight, seen.mean)
    return Rounded(levels.astype(np.int8), steps, (bias - drift).astype(np.float32))


def _by_kernel(exact: np.ndarray) -> np.ndarray:
    """Neighbouring pixels are alike, so a kernel's rounding errors should cancel. Those nearest to a tie give way."""
    kernels = exact.reshape(*exact.shape[:2], -1)
    levels = np.rint(kernels)
    if kernels.shape[2] > 1:
        excess = np.rint((levels - kernels).sum(axis=2, keepdims=True))
        rank = ((kernels - levels) * np.sign(excess)).argsort(axis=2).argsort(axis=2)
        levels -= np.sign(excess) * (rank < np.abs(excess))
    return levels.clip(-WEIGHT_LEVELS, WEIGHT_LEVELS).reshape(exact.shape)


def _with_feedback(exact: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Input by input, the weights make up for the errors of those before, as in GPTQ (Frantar et al., 2023)."""
    damped = covariance + DAMPING * (covariance.diagonal().mean() or 1) * np.eye(len(covariance), dtype=np.float32)
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T)
    columns = np.ascontiguousarray(exact.T)
    errors = np.zeros_like(columns)
    for block in spans(len(columns), ROUNDED_TOGETHER):
        targets = columns[block] + feedback[block, : block.start] @ errors[: block.start]
        for at, target in enumerate(targets, block.start):
            target += feedback[at, block.start : at] @ errors[block.start : at]
            errors[at] = columns[at] - np.rint(target).clip(-WEIGHT_LEVELS, WEIGHT_LEVELS)
    return np.rint(columns - errors).T


def _mean_output(weight: np.ndarray, means: np.ndarray) -> np.ndarray:
    by_group = means.reshape(-1, 1, weight.shape[1])
    summed = weight.reshape(len(by_group), len(weight) // len(by_group), weight.shape[1], -1).sum(axis=3)
    return (summed * by_group).sum(axis=2).ravel()
