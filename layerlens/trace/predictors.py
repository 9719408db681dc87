"""The transforms of a trace. Each is a method of Trace, and gives a lazy trace of that predictor."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from layerlens.analysis import transforms
from layerlens.analysis.inputs import as_array
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError, NotApplicable
from layerlens.trace.folder.logits import Block

if TYPE_CHECKING:
    from layerlens.trace.classification import Trace

TRANSFORMS = ("scaled", "product", "caching", "ensemble", "laplace")

# Takes the logits of a block and its rows in the trace.
BlockFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Takes the logits of the first few layers, and their Laplace variances.
Pointwise = Callable[[np.ndarray, Any], np.ndarray]


def _transformed(trace: "Trace", name: str, apply: BlockFunction, **changes: Any) -> "Trace":
    """A lazy trace whose logits are `apply(logits, rows)`, block by block."""

    def read(block: Block) -> np.ndarray:
        return apply(block.read(), block.rows)

    trace.require_logits()
    blocks = tuple(replace(block, read=partial(read, block)) for block in trace.blocks)
    provenance = trace.provenance | {"transforms": [*trace.provenance.get("transforms", []), name]}
    unstored: dict[str, Any] = (
        dict.fromkeys(("posterior", "known_readings", "pointwise", "path", "id", "resume_key"))
        | {"raw": False}
        | changes
    )
    return replace(trace, blocks=blocks, provenance=provenance, transform=apply, **unstored)


def _pointwise(
    trace: "Trace", key: tuple[Any, ...], apply: Pointwise, variance: np.ndarray | None = None, **changes: Any
) -> "Trace":
    def of_block(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return apply(logits, None if variance is None else variance[:, rows])

    return trace.cached(key, lambda: _transformed(trace, key[0], of_block, pointwise=apply, **changes))


def scaled(trace: "Trace") -> "Trace":
    """Each layer divided by its temperature."""
    inverse = np.array([1 / fit.temperature for fit in trace.temperatures()], np.float32)[:, None, None]
    return _pointwise(trace, ("scaled",), lambda z, _: z * inverse[: len(z)], raw=trace.raw)


def product(trace: "Trace", weights: Any = None, *, clip: float | None = None, softplus: bool = False) -> "Trace":
    """Product anytime. By default exit j of E has the weight j / E; the slides use all ones."""
    trace.require_raw("the product")
    depth = len(trace.layers)
    powers = np.arange(1, depth + 1) / depth if weights is None else as_array(weights).astype(float)
    if powers.shape not in ((), (1,), (depth,)) or not (powers > 0).all() or not (clip is None or clip > 0):
        raise LayerlensError(f"The product takes one weight or {depth}, and a clip, all above 0.")
    powers, all_dead = np.broadcast_to(powers, depth), np.zeros((depth, len(trace)), bool)

    def apply(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
        combined, all_dead[:, rows] = transforms.product(logits, powers, clip, softplus)
        return combined

    result = trace.cached(("product", *powers, clip, softplus), lambda: _transformed(trace, "product", apply))
    result.cached("fell back", lambda: all_dead)
    return result


def fell_back(trace: "Trace", split: str) -> np.ndarray:
    """Where, in (layers, samples), a product found every class dead and used the plain softmax."""
    trace.readings(split)
    return trace.cached("fell back", lambda: np.zeros((len(trace.layers), len(trace)), bool))[:, trace.rows(split)]


def caching(trace: "Trace") -> "Trace":
    """At each layer, the most confident exit so far."""

    def known(split: str) -> Readings:
        own = trace.readings(split)
        return own.select((transforms.most_confident_exit(own.confidence), np.arange(own.confidence.shape[1])))

    make = partial(_transformed, trace, "caching", lambda z, _: transforms.caching(z), known_readings=known)
    return trace.cached("caching", make)


def ensemble(trace: "Trace") -> "Trace":
    """The model-internal ensemble: the mean probabilities so far, weighted by cumulative cost."""
    weights = np.maximum(trace.relative_costs(), 1e-12)
    return _pointwise(trace, ("ensemble",), lambda z, _: transforms.ensemble(z, weights[: len(z)]))


def laplace(trace: "Trace", *, draws: int = 50, temperature: float = 1.0, seed: int = 0) -> "Trace":
    """The Laplace predictive of each exit's last linear layer."""
    if trace.posterior is None:
        raise NotApplicable(trace.provenance.get("no_laplace", "it needs the posterior that `extract` stores"))
    if draws < 1 or not temperature > 0:
        raise LayerlensError(f"Laplace needs draws and a temperature above 0, not {draws} and {temperature}.")
    posterior = trace.posterior()
    noise = np.random.default_rng(seed).standard_normal((draws, len(trace.classes)), np.float32)
    directions = noise @ posterior.factor.swapaxes(1, 2)

    apply = partial(transforms.laplace, directions=directions, temperature=temperature)
    return _pointwise(trace, ("laplace", draws, temperature, seed), apply, posterior.variance)
