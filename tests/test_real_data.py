"""Against published and independently computed values. These skip without LAYERLENS_TEST_DATA."""

import json

import numpy as np
import pytest

import layerlens as ll
from layerlens.data.locate import open_data
from layerlens.importers import read_trace


@pytest.mark.parametrize("name", ["msdnet-cifar100", "resnet50-cifar10-paper"])
def test_reference_values(real_data, tmp_path, name):
    expected = json.loads((real_data / "logits/expected.json").read_text())[name]
    tables = ll.tables.analyze(read_trace(real_data / f"logits/{name}.npz").save(tmp_path)).tables
    found = {
        "layers": tables["layers"],
        "mean of decisions, k=2": tables["decisions"].query("k == 2").mean(),
        "mean of flips": tables["flips"].mean(),
        "anytime accuracy": tables["anytime"].pivot(index="layer", columns="method", values="accuracy"),
    }
    for group, values in found.items():
        for column, value in expected[group].items():
            np.testing.assert_allclose(values[column], value, atol=0.001, err_msg=f"{group}: {column}")
    at_threshold = tables["policies"].query("threshold == 0.6").set_index("policy")
    for policy, values in expected["policies at 0.6"].items():
        for column, value in values.items():
            assert at_threshold.loc[policy, column] == pytest.approx(
                value, abs=0.005 if column == "mean_layers" else 0.001
            )


def test_the_published_ece_of_senet154(real_data):
    trace = read_trace(real_data / "senet154-imagenet.csv", split="test")
    assert ll.tables.layers(trace, bins=20)["ece"].item() == pytest.approx(0.0514, abs=5e-5)


def test_nested_sets_are_much_smaller_than_avcs(real_data):
    size = ll.tables.sets(read_trace(real_data / "logits/msdnet-cifar100.npz")).groupby("method")["size"].mean()
    assert size["nested"] < 0.6 * size["avcs"]


def test_parquet_as_hugging_face_writes_it(real_data):
    train, test = open_data(real_data / "cifar10")
    assert (len(train), np.bincount(test.labels).tolist(), test.classes[0]) == (10_000, [1000] * 10, "airplane")
