"""Vector scaling: a scale and a bias per class, shrunk toward temperature scaling as far as the samples call for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from layerlens.analysis.inputs import as_logits
from layerlens.analysis.parallel import map_tiles
from layerlens.analysis.rows import MASKED, as_labelled_logits, at_columns, at_least, row_max, row_sum, with_top
from layerlens.analysis.temperature import fit_temperature
from layerlens.errors import LayerlensError

# The standard deviations on offer for the prior on the classes' log-scales, and for that on their biases.
PRIOR_WIDTHS = np.geomspace(1e-3, 3, 36)
# The search ends when no parameter is further from its best than about this many standard errors.
TOLERANCE = 0.02
MAX_LOG_SCALE = 5


@dataclass(frozen=True)
class VectorScaling:
    """Call it on logits (samples, classes) for `logits * scale + bias`."""

    scale: np.ndarray
    bias: np.ndarray

    def __call__(self, logits: Any) -> np.ndarray:
        logits = as_logits(logits)
        if logits.shape[1] != len(self.scale):
            raise LayerlensError(f"This was fitted to {len(self.scale)} classes, not to {logits.shape[1]}.")
        with np.errstate(over="ignore"):
            scaled = np.multiply(logits, self.scale, dtype=np.float32)
        return np.add(scaled, self.bias, out=scaled, dtype=np.float32)


def fit_vector_scaling(logits: Any, labels: Any, *, shrink: bool = True) -> VectorScaling:
    """The positive scale and the bias of each class, of least NLL under a prior centred on temperature scaling.

    The prior is as wide as the differences between the classes bear out (empirical Bayes). Where they differ only by
    noise, the result is temperature scaling.

    Parameters
    ----------
    logits : array of shape (samples, classes)
    labels : array of shape (samples,)
        Class numbers. Samples with -1 are left out.
    shrink : bool
        False fits without the prior, as Guo et al. (2017) do.

    >>> logits, labels = [[2, 0]] * 400 + [[0, 2]] * 400, [0] * 360 + [1] * 40 + [0] * 160 + [1] * 240
    >>> fitted = fit_vector_scaling(logits, labels)([[2, 0], [0, 2]])
    >>> (1 / (1 + np.exp(np.diff(fitted), dtype=float))).round(1).tolist()
    [[0.9], [0.4]]
    """
    from scipy.optimize import Bounds, minimize

    logits, labels = as_labelled_logits(logits, labels)
    inverse = 1 / fit_temperature(logits, labels).temperature
    likelihood, classes = _Likelihood(logits, labels, inverse), logits.shape[1]
    centre, curvature = likelihood.centre, likelihood.curvature
    slope = likelihood.at(np.ones(classes), centre)[1]
    widths = [_prior_width(*pair) if shrink else 1e3 for pair in zip(slope, curvature, strict=True)]
    # The parameters: each class's log-scale, each one's bias, and a log-scale that they share.
    precision = np.append(np.repeat(np.power(widths, -2.0), classes), 1 if shrink else 1e-6)
    # In standard errors, the NLL is about equally curved along each, and a few steps find its minimum.
    step = (np.append(curvature, curvature[0].sum()) + np.maximum(precision, 1)) ** -0.5

    def unpack(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.exp(parameters[:classes] + parameters[-1]), parameters[classes:-1] + np.exp(parameters[-1]) * centre

    def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = position * step
        scale, bias = unpack(parameters)
        nll, (by_scale, by_bias) = likelihood.at(scale, bias)
        by_shared = by_scale @ scale + np.exp(parameters[-1]) * (by_bias @ centre)
        gradient = np.concatenate([by_scale * scale, by_bias, [by_shared]]) + precision * parameters
        return nll + precision @ parameters**2 / 2, gradient * step

    limit = np.append(np.repeat([MAX_LOG_SCALE, np.inf], classes), MAX_LOG_SCALE) / step
    options = {"gtol": TOLERANCE, "ftol": 1e-9, "maxiter": 300}
    found = minimize(objective, 0 * step, jac=True, method="L-BFGS-B", bounds=Bounds(-limit, limit), options=options)
    scale, bias = unpack(found.x * step)
    return VectorScaling(scale * inverse, bias - scale * centre)


def _prior_width(slope: np.ndarray, curvature: np.ndarray) -> float:
    """The width under which the classes' slopes are likeliest. Noise alone gives each a variance of its curvature."""
    # The 1 keeps a class that has next to no probability from deciding for all.
    variance = curvature + 1 + (PRIOR_WIDTHS[:, None] * (curvature + 1)) ** 2
    return PRIOR_WIDTHS[np.argmin((np.log(variance) + slope**2 / variance).sum(axis=1))]


class _Likelihood:
    """The summed NLL of `scale * (inverse * logits - centre) + bias`.

    A class's `centre` is its mean logit where it is in doubt, which makes its scale and its bias independent.
    `curvature` (2, classes) is the second derivative in each, at temperature scaling.
    """

    def __init__(self, logits: np.ndarray, labels: np.ndarray, inverse: float) -> None:
        # A masked label has infinite NLL whatever the fit.
        usable = logits[np.arange(len(labels)), labels] > MASKED / max(inverse, 1)
        self.labels, self.classes = labels[usable], logits.shape[1]
        logits = logits if usable.all() else logits[usable]
        self.tiles: dict[int, np.ndarray] = {}

        def prepare(tile: slice) -> np.ndarray:
            with np.errstate(over="ignore"):
                rows = np.multiply(with_top(logits, tile)[0], inverse, dtype=np.float32)
            self.tiles[tile.start] = at_least(rows, MASKED, out=rows)
            doubt = np.exp(rows - row_max(rows)[:, None])
            doubt /= row_sum(doubt)[:, None]
            doubt *= 1 - doubt
            weighted = doubt * rows
            return np.array([np.einsum("ij->j", terms) for terms in (doubt, weighted, weighted * rows)], float)

        weight, first, second = np.sum(map_tiles(prepare, *logits.shape), axis=0)
        self.centre = first / weight.clip(1e-30)
        self.curvature = np.array([(second - first * self.centre).clip(0), weight])
        for rows in self.tiles.values():
            rows -= self.centre.astype(np.float32)
        at_label = logits[np.arange(len(logits)), self.labels].astype(float) * inverse - self.centre[self.labels]
        self.observed = np.array([np.bincount(self.labels, weights, self.classes) for weights in (at_label, None)])

    def at(self, scale: np.ndarray, bias: np.ndarray) -> tuple[float, np.ndarray]:
        """The NLL, and its slopes (2, classes) in the scales and the biases."""
        scale, bias = scale.astype(np.float32), bias.astype(np.float32)

        def of_tile(tile: slice) -> tuple[float, np.ndarray]:
            rows = self.tiles[tile.start]
            odds = rows * scale
            odds += bias
            odds -= row_max(odds)[:, None]
            of_labels = at_columns(odds, self.labels[tile]).sum(dtype=float)
            total = row_sum(np.exp(odds, out=odds))
            odds *= (1 / total)[:, None]
            expected = np.array([np.einsum("ij,ij->j", odds, rows), np.einsum("ij->j", odds)], float)
            return np.log(total).sum(dtype=float) - of_labels, expected

        nll, expected = zip(*map_tiles(of_tile, len(self.labels), self.classes), strict=True)
        return sum(nll), sum(expected) - self.observed
