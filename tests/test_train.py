import numpy as np
import pandas as pd
import pytest
import torch
from samples import write_images

import layerlens as ll
from layerlens.data.images import Preprocessing
from layerlens.data.locate import open_data
from layerlens.extract import extract
from layerlens.training import train
from layerlens.training.augmentation import SmallImages
from layerlens.training.checkpoints import Checkpoint, read_checkpoint
from layerlens.training.recipes import choose_recipe

QUICK = {"epochs": 3, "batch_size": 16, "precision": "float32", "learning_rate": 0.003}


@pytest.fixture(scope="module")
def checkpoint(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "net.safetensors"
    train("msdnet-small", images, path, **QUICK)
    return path


def test_training_learns_and_extraction_sees_the_same_network(checkpoint, images, tmp_path):
    history = pd.read_parquet(checkpoint.with_name("net.history.parquet"))
    loss = history.groupby("epoch")["train_loss"].mean()
    assert (len(history), loss[3] < loss[2] < loss[1]) == (12, True)
    trace = extract(checkpoint, images, tmp_path)
    assert (trace.readings().label_rank > 0).mean(axis=1) == pytest.approx(history.query("epoch == 3")["test_error"])
    assert trace.laplace().readings("test").confidence.mean() < trace.readings("test").confidence.mean()
    pd.testing.assert_frame_equal(ll.tables.training(trace), history)


@pytest.mark.parametrize("steps", [0, 3])
def test_an_interrupted_training_goes_on_from_its_last_save(checkpoint, images, tmp_path, monkeypatch, steps):
    save, path = Checkpoint.save, tmp_path / "net.safetensors"

    def die_in_the_second_epoch(self, path):
        save(self, path)
        if (self.epochs_done, self.begun.get("steps", 0)) == (1, steps):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", die_in_the_second_epoch)
        patch.setattr("layerlens.training.epochs.SAVE_SECONDS", 0)
        patch.setattr("layerlens.training.epochs.SAVE_SHARE", np.inf)
        with pytest.raises(KeyboardInterrupt):
            train("msdnet-small", images, path, **QUICK)
    with pytest.raises(ll.LayerlensError, match="unfinished, at epoch 1 of 3"):
        extract(path, images, tmp_path / "run")
    train("msdnet-small", images, path, **QUICK)
    resumed, whole = read_checkpoint(path), read_checkpoint(checkpoint)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert [row | {"seconds": 0} for row in resumed.history] == [row | {"seconds": 0} for row in whole.history]


def test_a_checkpoint_is_never_replaced_unasked(checkpoint, images, tmp_path):
    with pytest.raises(ll.LayerlensError, match="other seed"):
        train("msdnet-small", images, checkpoint, **QUICK, seed=1)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ll.LayerlensError, match="something other than a whole checkpoint"):
        train("msdnet-small", images, tmp_path / "notes")


def test_a_checkpoint_must_fit_its_architecture(checkpoint, images, tmp_path):
    stored = read_checkpoint(checkpoint)
    stored.settings["architecture"] = "msdnet-medium"
    stored.save(tmp_path / "wrong")
    with pytest.raises(ll.LayerlensError, match=r"does not fit msdnet-medium.*missing"):
        extract(tmp_path / "wrong", images, tmp_path / "run")


def test_samples_that_trained_never_test(checkpoint, images, tmp_path):
    with pytest.raises(ll.LayerlensError, match="also training samples"):
        extract(checkpoint, images / "train", tmp_path / "leak")
    train("vit-small", images / "train", tmp_path / "vit", **QUICK | {"epochs": 1})
    trace = extract(tmp_path / "vit", images / "train", tmp_path / "run", seed=5)
    source, _ = open_data(images / "train")
    assert set(trace.ids) == set(source.ids[~np.isin(source.fingerprints, read_checkpoint(tmp_path / "vit").trained)])
    assert len(trace) == 27


def test_the_published_recipe_keeps_a_tenth_for_calibration(images, tmp_path):
    recipe = choose_recipe("paper", "msdnet-small", 32)
    assert [recipe.rate_at(epoch / 300) for epoch in (149, 150, 225)] == pytest.approx([0.01, 0.001, 0.0001])
    train("msdnet-small", images, tmp_path / "net", recipe="paper", epochs=1, precision="bfloat16")
    trace = extract(tmp_path / "net", images, tmp_path / "run")
    assert (len(trace.rows("cal")), len(trace.rows("test")), trace.provenance["train_samples"]) == (39, 30, 81)


def test_large_images_train_the_imagenet_variant(tmp_path):
    write_images(tmp_path / "data", ["a", "b"], 3, np.random.default_rng(0), size=80)
    history = train("vit-small", tmp_path / "data", tmp_path / "net", recipe="paper", epochs=1, precision="float32")
    assert read_checkpoint(tmp_path / "net").settings["image_size"] == 224
    assert history["test_error"].notna().all()


def test_augmented_images_are_shifts_and_mirrors(images):
    source = open_data(images)[0].subset(slice(1))
    small = SmallImages(source, Preprocessing(), 1, torch.device("cpu"))
    (batch,) = small.batches([np.zeros(300, int)], np.random.default_rng(0))
    crops = [small.padded[0, top : top + 32, left : left + 32] for top in range(3) for left in range(3)]
    assert {image.numpy().tobytes() for image in batch} == {
        x.numpy().tobytes() for crop in crops for x in (crop, crop.flip(1))
    }
