"""From encoded images to the tensors that a model expects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform

from layerlens.data.decoding import decode, upright_rgb
from layerlens.errors import LayerlensError, require_choice
from layerlens.limits import require_within_limit

__all__ = ["CENTER_FLOOR", "INTERPOLATIONS", "Preprocessing", "decode", "upright_rgb"]

# A centre crop that rounds its corner down, as transformers does. timm rounds it to the nearest pixel.
CENTER_FLOOR = "center-floor"
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


@dataclass(frozen=True)
class Preprocessing:
    """A timm data configuration. With no `input_size`, images keep their size."""

    input_size: tuple[int, int, int] | None = None
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    interpolation: str = "bilinear"
    crop_pct: float = 1.0
    crop_mode: str = "center"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Preprocessing":
        known = {key: config[key] for key in cls.__dataclass_fields__ if config.get(key) is not None}
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in known.items()}
        return cls(**values)

    def adjusted(
        self,
        image_size: int | None = None,
        crop: float | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        interpolation: str | None = None,
    ) -> "Preprocessing":
        """With the user's changes. For a model with no settings of its own, one mean and sd mean grey images."""
        positive = [value for value in (image_size, crop, *(std or ())) if value is not None]
        if min(positive, default=1) <= 0 or (crop or 1) > 1 or not {len(mean or [0]), len(std or [0])} <= {1, 3}:
            raise LayerlensError(
                "--image-size and --std must be above 0, --crop at most 1, and --mean and --std one number or three."
            )
        require_choice("interpolation", (interpolation or "bilinear").lower(), INTERPOLATIONS)
        channels = self.input_size[0] if self.input_size else max(len(mean or ()), len(std or ())) or 3
        changes: dict[str, Any] = {
            "input_size": image_size and (channels, image_size, image_size),
            "crop_pct": crop,
            "mean": mean and (tuple(mean) * 3)[:3],
            "std": std and (tuple(std) * 3)[:3],
            "interpolation": interpolation and interpolation.lower(),
        }
        return replace(self, **{name: value for name, value in changes.items() if value})

    @cached_property
    def _geometry(self) -> list[Any]:
        if self.input_size is None:
            return []
        require_within_limit("pixels in an image", self.input_size[1] * self.input_size[2])
        transform: Any = create_transform(
            self.input_size,
            interpolation=self.interpolation,
            crop_pct=self.crop_pct,
            crop_mode="center" if self.crop_mode == CENTER_FLOOR else self.crop_mode,
            use_prefetcher=True,
        )
        steps = transform.transforms[:-1]
        return [steps[0], self._floor_crop] if self.crop_mode == CENTER_FLOOR else steps

    def _floor_crop(self, image: Image.Image) -> Image.Image:
        _, height, width = self.input_size or (3, image.height, image.width)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The resized and cropped image, as uint8 of shape (height, width, channels)."""
        if self.input_size and self.input_size[0] == 1:
            image = image.convert("L")
        for step in self._geometry:
            image = step(image)
        return np.atleast_3d(np.asarray(image))

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        """A float32 batch, channels-last in memory, from pixels in 0..255 of shape (N, H, W, C)."""
        count, height, width, channels = pixels.shape
        # Whole rows of constants, because broadcasting along 3 channels defeats vectorisation.
        mean, std = (
            torch.tensor(values[:channels]).expand(width, channels).flatten().to(pixels.device)
            for values in (self.mean, self.std)
        )
        rows = pixels.reshape(count, height, -1).to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)
