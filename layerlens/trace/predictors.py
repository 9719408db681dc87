"""The transforms of a trace. Each gives a lazy trace of that predictor."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerlens.analysis import transforms
from layerlens.analysis.calibrators import CALIBRATORS, UNFITTED, FittedCalibrator, Map
from layerlens.analysis.inputs import as_array
from layerlens.analysis.isotonic import Isotonic, fit_to_outcomes
from layerlens.analysis.parallel import spans
from layerlens.analysis.softmax import Readings
from layerlens.errors import LayerlensError, NotApplicable, require_choice
from layerlens.trace.blockwise import BlockFunction, BlockwiseTrace, Pointwise
from layerlens.trace.folder.logits import Block

# The names of the methods that transform a trace. A view, so that it has the calibrators that are added later.
TRANSFORMS = ChainMap[str, Any](CALIBRATORS, dict.fromkeys(("scaled", *UNFITTED))).keys()
# Calibrators are fitted to as many layers at a time as have this many logits.
GATHERED_VALUES = 1 << 26


class TransformableTrace(BlockwiseTrace):
    def scaled(self) -> Self:
        """Each layer divided by its temperature."""
        inverse = np.array([1 / fit.temperature for fit in self.temperatures()], np.float32)[:, None, None]
        return self._pointwise(("scaled",), lambda z, _: z * inverse[: len(z)], raw=self.raw)

    def calibrator(self, name: str) -> FittedCalibrator:
        """A calibrator, fitted to each layer on `cal`. Call it on new logits.

        Parameters
        ----------
        name : str
            `temperature`, `vector`, `isotonic`, or a name given to `@calibrator`.
        """
        require_choice("calibrator", name, list(CALIBRATORS))
        fit = CALIBRATORS[name]

        def fit_layers() -> list[Map]:
            if name == "temperature":
                return list(self.temperatures())
            if name == "isotonic":
                return list(self._isotonic_maps())
            labels = self.labels[self.required_rows("cal", labelled=True)]
            return [fit(logits, labels) for logits in self._labelled_cal_logits()]

        if name != "isotonic":
            self.require_logits()
        # By function and not by name, so that a calibrator which is defined anew is fitted anew.
        return FittedCalibrator(name, self.cached(("fitted", fit), fit_layers), len(self.classes))

    def calibrated(self, name: str) -> Self:
        """Each layer through a calibrator that is fitted on `cal`. `trace.isotonic()` is short for this, and so on.

        Parameters
        ----------
        name : str
            `temperature`, `vector`, `isotonic`, or a name given to `@calibrator`.
        """
        if name == "temperature":
            return self.scaled()
        if name == "isotonic" and not self.blocks:
            return self.cached(name, self._isotonic_without_logits)
        fitted = self.calibrator(name)
        return self._pointwise((name, CALIBRATORS[name]), lambda z, _: fitted.on_first_layers(z))

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> Callable[[], Self]:
            if name not in CALIBRATORS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            return partial(self.calibrated, name)

    @property
    def is_fitted_on_cal(self) -> bool:
        """Whether a calibrator that made these logits has seen the labels of `cal`."""
        return any(name not in UNFITTED for name in self.provenance.get("transforms", []))

    def _isotonic_maps(self) -> list[Isotonic]:
        """They need only the readings, which saves a pass over the logits."""
        self.required_rows("cal", labelled=True)
        cal = self.readings("cal", labelled=True)
        layers = zip(cal.confidence, cal.label_rank == 0, strict=True)
        return [fit_to_outcomes(confidence, correct, len(self.classes)) for confidence, correct in layers]

    def _isotonic_without_logits(self) -> Self:
        maps = self._isotonic_maps()

        def known(split: str) -> Readings:
            own = self.readings(split)
            layers = zip(maps, own.confidence, strict=True)
            return own._replace(confidence=np.array([fitted.of_confidence(old) for fitted, old in layers]))

        return self._derived("isotonic", known_readings=known)

    def _labelled_cal_logits(self) -> Iterator[np.ndarray]:
        """One layer's at a time. Only a few layers are in memory at once."""
        rows, has_answer = self.rows("cal", labelled=True), self.has_answer

        def gather(layers: slice) -> np.ndarray:
            gathered = np.empty((layers.stop - layers.start, len(rows), len(self.classes)), np.float32)

            def copy(block: Block, logits: np.ndarray) -> None:
                known = has_answer[block.rows]
                gathered[:, np.searchsorted(rows, block.rows[known])] = logits[layers, known]

            list(self.map_blocks(copy, "cal"))
            return gathered

        for layers in spans(len(self.layers), GATHERED_VALUES // (len(rows) * len(self.classes))):
            yield from gather(layers)

    def product(self, weights: Any = None, *, clip: float | None = None, softplus: bool = False) -> Self:
        """Product anytime: at each layer, the product of the positive logits so far.

        Parameters
        ----------
        weights : float, or one per layer, optional
            The power of each layer's factor. By default exit j of E has j / E; the slides use all ones.
        clip : float, optional
            An upper limit on each logit.
        softplus : bool
            Make logits positive by softplus, not ReLU.
        """
        self.require_raw("the product")
        depth = len(self.layers)
        powers = np.arange(1, depth + 1) / depth if weights is None else as_array(weights).astype(float)
        if powers.shape not in ((), (1,), (depth,)) or not (powers > 0).all() or not (clip is None or clip > 0):
            raise LayerlensError(f"The product takes one weight or {depth}, and a clip, all above 0.")
        powers, all_dead = np.broadcast_to(powers, depth), np.zeros((depth, len(self)), bool)

        def apply(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
            combined, all_dead[:, rows] = transforms.product(logits, powers, clip, softplus)
            return combined

        result = self.cached(("product", *powers, clip, softplus), lambda: self._transformed("product", apply))
        result.cached("fell back", lambda: all_dead)
        return result

    def fell_back(self, split: str) -> np.ndarray:
        """Where, in (layers, samples), a product found every class dead and used the plain softmax."""
        self.readings(split)
        return self.cached("fell back", lambda: np.zeros((len(self.layers), len(self)), bool))[:, self.rows(split)]

    def caching(self) -> Self:
        """At each layer, the most confident exit so far."""

        def known(split: str) -> Readings:
            own = self.readings(split)
            return own.select((transforms.most_confident_exit(own.confidence), np.arange(own.confidence.shape[1])))

        make = partial(self._transformed, "caching", lambda z, _: transforms.caching(z), known_readings=known)
        return self.cached("caching", make)

    def ensemble(self) -> Self:
        """The model-internal ensemble: the mean probabilities so far, weighted by cumulative cost."""
        weights = np.maximum(self.relative_costs(), 1e-12)
        return self._pointwise(("ensemble",), lambda z, _: transforms.ensemble(z, weights[: len(z)]))

    def laplace(self, *, draws: int = 50, temperature: float = 1.0, seed: int = 0) -> Self:
        """The Laplace predictive of each exit's last linear layer.

        Parameters
        ----------
        draws : int
            How many samples of the posterior to average.
        temperature : float
            Divides the sampled logits.
        seed : int
            Decides the draws.
        """
        if self.posterior is None:
            raise NotApplicable(self.provenance.get("no_laplace", "it needs the posterior that `extract` stores"))
        if draws < 1 or not temperature > 0:
            raise LayerlensError(f"Laplace needs draws and a temperature above 0, not {draws} and {temperature}.")
        posterior = self.posterior()
        noise = np.random.default_rng(seed).standard_normal((draws, len(self.classes)), np.float32)
        directions = noise @ posterior.factor.swapaxes(1, 2)

        apply = partial(transforms.laplace, directions=directions, temperature=temperature)
        return self._pointwise(("laplace", draws, temperature, seed), apply, posterior.variance)

    def _transformed(self, name: str, apply: BlockFunction, **changes: Any) -> Self:
        """A lazy trace whose logits are `apply(logits, rows)`, block by block."""

        def read(block: Block) -> np.ndarray:
            return apply(block.read(), block.rows)

        self.require_logits()
        blocks = tuple(replace(block, read=partial(read, block)) for block in self.blocks)
        return self._derived(name, blocks=blocks, transform=apply, **changes)

    def _derived(self, name: str, **changes: Any) -> Self:
        provenance = self.provenance | {"transforms": [*self.provenance.get("transforms", []), name]}
        unstored: dict[str, Any] = (
            dict.fromkeys(("posterior", "known_readings", "pointwise", "path", "id", "resume_key"))
            | {"raw": False}
            | changes
        )
        return replace(self, provenance=provenance, **unstored)

    def _pointwise(
        self, key: tuple[Any, ...], apply: Pointwise, variance: np.ndarray | None = None, **changes: Any
    ) -> Self:
        def of_block(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return apply(logits, None if variance is None else variance[:, rows])

        return self.cached(key, lambda: self._transformed(key[0], of_block, pointwise=apply, **changes))
