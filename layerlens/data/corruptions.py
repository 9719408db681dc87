"""Gaussian noise, blur and brightness at ImageNet-C's five severities."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from layerlens.errors import LayerlensError, require_choice


def _noise(pixels: np.ndarray, sd: float, random: np.random.Generator) -> np.ndarray:
    return pixels + sd * random.standard_normal(pixels.shape, np.float32)


def _blur(pixels: np.ndarray, sigma: float, _: np.random.Generator) -> np.ndarray:
    return gaussian_filter(pixels, (sigma, sigma, 0), mode="nearest")


def _brightness(pixels: np.ndarray, step: float, _: np.random.Generator) -> np.ndarray:
    """Raising HSV's value at fixed hue and saturation scales all three channels alike."""
    value = np.maximum.reduce(np.moveaxis(pixels, -1, 0).copy())[..., None]
    return np.divide(pixels, value, out=np.ones_like(pixels), where=value > 0) * np.minimum(value + step, 1)


KINDS: dict[str, tuple[Callable[[np.ndarray, float, np.random.Generator], np.ndarray], tuple[float, ...]]] = {
    "noise": (_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "blur": (_blur, (1, 2, 3, 4, 6)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
}


@dataclass(frozen=True)
class Corruption:
    kind: str
    severity: int

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.severity}"

    def apply(self, pixels: np.ndarray, key: int) -> np.ndarray:
        """Corrupt one image (height, width, channels) in 0..255. `key` seeds its noise."""
        corrupt, strengths = KINDS[self.kind]
        result = corrupt(pixels / np.float32(255), strengths[self.severity - 1], np.random.default_rng(key))
        return result.clip(0, 1) * 255


def parse_corruptions(specs: Iterable[str]) -> list[Corruption]:
    """From texts like `noise:1,2`, `blur` (all severities) or `all:1`."""
    found = []
    for spec in specs:
        kind, _, severities = spec.lower().partition(":")
        require_choice("corruption", kind, [*KINDS, "all"])
        levels = [level.strip() for level in (severities or "1,2,3,4,5").split(",")]
        if not set(levels) <= set("12345"):
            raise LayerlensError(f"Severities run from 1 to 5, as in noise:1,2, but got {spec}.")
        found += [Corruption(name, int(level)) for name in KINDS if kind in (name, "all") for level in levels]
    return list(dict.fromkeys(found))
