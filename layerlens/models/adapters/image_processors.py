"""A transformers image processor as plain numbers, which a run can store."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from layerlens.data.images import CENTER_FLOOR, Preprocessing
from layerlens.errors import LayerlensError

# The mean difference, in grey levels, that rounding in another library's resizing explains.
ROUNDING = 1.0
# From this size on, ConvNeXt's processor squashes an image instead of cropping it.
SQUASHED_FROM = 384


def as_preprocessing(processor: Any) -> Preprocessing:
    """It is checked against the processor itself, on an image that shows any other crop or filter."""
    settings = processor.to_dict()
    size = dict(settings.get("size") or {})
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8)).resize((333, 229))
    theirs = processor(image, return_tensors="pt")["pixel_values"]
    side, normalises = theirs.shape[-2], settings.get("do_normalize")
    resized = size.get("shortest_edge") or size.get("height") or side
    crop = settings["crop_pct"] if settings.get("crop_pct") and side < SQUASHED_FROM else side / resized
    is_squashed = not size.get("shortest_edge") or (settings.get("crop_pct") and side >= SQUASHED_FROM)
    preprocessing = Preprocessing(
        input_size=(theirs.shape[-3], side, theirs.shape[-1]),
        mean=tuple(np.broadcast_to(settings["image_mean"] if normalises else 0.0, 3).tolist()),
        std=tuple(np.broadcast_to(settings["image_std"] if normalises else 1.0, 3).tolist()),
        interpolation=Image.Resampling(int(settings.get("resample", 2))).name.lower(),
        crop_pct=crop,
        crop_mode="squash" if is_squashed else CENTER_FLOOR,
    )
    ours = preprocessing.normalise(torch.tensor(preprocessing.pixels(image))[None])
    if ours.shape != theirs.shape or (ours - theirs).abs().mean() * 255 * max(preprocessing.std) > ROUNDING:
        raise LayerlensError(
            f"layerlens cannot reproduce what {type(processor).__name__} does to an image. "
            "From Python, pass a DataLoader that applies it."
        )
    return preprocessing
