"""From an encoded image to an upright RGB one."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from layerlens.data.source import Record
from layerlens.errors import LayerlensError
from layerlens.limits import require_within_limit


def decode(record: Record, sample_id: str) -> Image.Image:
    """An upright RGB image, whatever the file's mode or name."""
    try:
        with Image.open(record if isinstance(record, Path) else io.BytesIO(bytes(record))) as image:
            require_within_limit("pixels in an image", image.width * image.height)
            image.load()
            return upright_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error).rstrip(".")
        where = record if isinstance(record, Path) else sample_id
        raise LayerlensError(
            f"Cannot read the image {where}: {cause}. Replace or remove it, or pass --skip-unreadable."
        ) from error


def upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow clips 16-bit grey at 255 instead of scaling it.
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")
