"""Small synthetic inputs."""

import io

import numpy as np
import pytest
from PIL import Image


def synthetic_logits(layers=5, samples=600, classes=7, seed=0):
    """Logits that grow more accurate with depth, and whose errors persist from layer to layer."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=samples)
    noise = random.normal(size=(samples, classes)) + 0.7 * random.normal(size=(layers, samples, classes))
    signal = np.linspace(0.7, 2.8, layers)[:, None, None] * np.eye(classes)[labels]
    return (1.5 * (signal + noise) + 2).astype(np.float32), labels


def picture(label, random, size=32):
    """Noise, brighter in the channel that the label picks."""
    pixels = random.integers(0, 170, (size, size, 3)) + random.integers(0, 80) * np.eye(3)[label % 3]
    return Image.fromarray(pixels.astype(np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_images(folder, classes, count, random, size=32):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            picture(label, random, size).save(folder / name / f"{number}.png")
    return folder


class Trap:
    """Fails the test if it is ever unpickled."""

    def __reduce__(self):
        return pytest.fail, ("the file's code ran",)
