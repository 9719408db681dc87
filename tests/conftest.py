import os
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import settings
from samples import synthetic_logits, write_images
from typer.testing import CliRunner

import layerlens as ll
from layerlens.cli import app

matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("LAYERLENS_TEST_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("LAYERLENS_TEST_DATA names no folder")
    return folder


@pytest.fixture
def arrays():
    return synthetic_logits()


@pytest.fixture
def trace(arrays):
    return ll.Trace.from_logits(*arrays, cost=[1, 2, 4, 7, 10])


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_images(folder / "train", ["cat", "dog", "eel"], 30, np.random.default_rng(0))
    write_images(folder / "test", ["cat", "dog", "eel"], 20, np.random.default_rng(1))
    return folder


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The run that `layerlens demo` makes, and what it prints. Tests only read it."""
    run = tmp_path_factory.mktemp("demo") / "demo"
    return run, CliRunner().invoke(app, ["demo", "-o", str(run)], catch_exceptions=False).stdout
