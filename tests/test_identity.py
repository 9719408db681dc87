"""A sample is its content. One content never lies on two sides of a split."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from test_extract import convnet
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import layerlens as ll
from layerlens.data.locate import open_data
from layerlens.extract import extract
from layerlens.training import train


def noise(count=300):
    random = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 200, generator=random), torch.randint(2, (count,), generator=random))


def wide():
    """Its features let a probe learn 300 samples by heart."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(200, 400), nn.ReLU())


def copies(times=5):
    return [tuple(tensor.repeat(times, *[1] * (tensor.ndim - 1)) for tensor in noise().tensors)]


REPEATING = {
    "weighted sampler": lambda: DataLoader(noise(), 32, sampler=WeightedRandomSampler(torch.ones(300), 1500)),
    "sampler with replacement": lambda: DataLoader(noise(), 32, sampler=RandomSampler(noise(), True, 1500)),
    "batch sampler": lambda: DataLoader(
        noise(), batch_sampler=BatchSampler(WeightedRandomSampler(torch.ones(300), 1500), 32, False)
    ),
    "oversampled rows": copies,
}


@pytest.mark.parametrize("form", REPEATING)
def test_noise_stays_at_chance_however_often_it_is_drawn(form, tmp_path):
    trace = extract(wide(), REPEATING[form](), tmp_path)
    assert (trace.readings().label_rank[-1] == 0).mean() < 0.65
    # A sample's logits stand for its content.
    cal, test = (set(trace.logits(split)[-1, :, 0].round(4)) for split in ("cal", "test"))
    assert (len(cal), len(test), len(cal & test)) == (45, 45, 0)


def test_copies_do_not_choose_the_penalty_of_the_probe_that_they_fit(tmp_path):
    trace = extract(wide(), copies(), tmp_path)
    assert trace.readings().confidence.mean() < 0.7


def test_a_samplers_subset_is_kept_and_its_ids_are_indices(tmp_path):
    train_loader, test_loader = (
        DataLoader(noise(), 32, sampler=SubsetRandomSampler(part)) for part in (range(200), range(200, 300))
    )
    assert extract(wide(), train_loader, tmp_path, test=test_loader).ids.tolist() == list(range(200, 300))


def renamed_copy(folder, to, keep=slice(None)):
    for number, file in enumerate(sorted(folder.glob("*/*"))[keep]):
        (to / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, to / file.parent.name / f"copy {number}.png")
    return to


def test_renamed_training_images_are_no_test_data(images, tmp_path):
    with pytest.raises(ll.LayerlensError, match=r"90 of the held-out samples .* also training samples"):
        extract(convnet(), images / "train", tmp_path / "run", test=renamed_copy(images / "train", tmp_path / "test"))


def test_the_training_table_less_its_first_row_is_no_test_data(tmp_path):
    frame = pd.DataFrame(noise().tensors[0].numpy()).add_prefix("x").assign(label=noise().tensors[1].numpy())
    frame.to_parquet(tmp_path / "train.parquet")
    frame[1:].to_parquet(tmp_path / "test.parquet")
    with pytest.raises(ll.LayerlensError, match="299 of the held-out"):
        extract(wide(), tmp_path, tmp_path / "run")


def test_images_in_a_table_are_the_same_samples_as_their_files(images, tmp_path):
    files = sorted(images.glob("train/*/*"))
    pd.DataFrame({"image": [f.read_bytes() for f in files], "label": [f.parent.name for f in files]}).to_parquet(
        tmp_path / "t.parquet"
    )
    with pytest.raises(ll.LayerlensError, match="also training samples"):
        extract(convnet(), images / "train", tmp_path / "run", test=tmp_path / "t.parquet")


def test_a_few_shared_samples_are_left_out_and_counted(images, tmp_path, capsys):
    test = renamed_copy(images / "train", shutil.copytree(images / "test", tmp_path / "test"), slice(2))
    trace = extract(convnet(), images / "train", tmp_path / "run", test=test)
    assert not [name for name in trace.ids if "copy" in name]
    assert (len(trace), trace.provenance["shared_with_training"]) == (60, 2)
    assert "Left out 2 held-out samples" in capsys.readouterr().err


def test_a_trained_network_knows_its_samples_under_any_name(images, tmp_path):
    train("vit-small", images, tmp_path / "net", epochs=1, precision="float32")
    with pytest.raises(ll.LayerlensError, match="also training samples"):
        extract(tmp_path / "net", renamed_copy(images / "train", tmp_path / "other"), tmp_path / "run")


def test_train_holds_out_no_copy_of_what_it_learns(images, tmp_path):
    from layerlens.training.checkpoints import read_checkpoint

    data = renamed_copy(images / "train", shutil.copytree(images / "train", tmp_path / "data"))
    train("vit-small", data, tmp_path / "net", recipe="paper", epochs=1, precision="float32")
    checkpoint = read_checkpoint(tmp_path / "net")
    assert set(np.unique(checkpoint.trained, return_counts=True)[1]) == {2}
    assert not set(checkpoint.trained) & set(checkpoint.reserved)


def test_a_version_1_checkpoint_keeps_its_samples_out_of_the_test_and_resumes(images, tmp_path):
    from layerlens.files.access import digest
    from layerlens.training.checkpoints import read_checkpoint

    options = {"epochs": 1, "precision": "float32"}
    train("vit-small", images, path := tmp_path / "net", **options)
    checkpoint, source = read_checkpoint(path), open_data(images)[0]
    checkpoint.version, checkpoint.trained = 1, source.named_fingerprints()
    checkpoint.settings["data"] = digest(checkpoint.trained, source.labels, checkpoint.classes)
    checkpoint.history = []
    checkpoint.save(path)
    train("vit-small", images, path, **options)
    assert (read_checkpoint(path).version, read_checkpoint(path).epochs_done) == (1, 1)
    with pytest.raises(ll.LayerlensError, match="also training samples"):
        extract(path, images / "train", tmp_path / "same")
    with pytest.raises(ll.LayerlensError, match="also training samples"):
        extract(path, images / "train", tmp_path / "renamed", test=renamed_copy(images / "train", tmp_path / "test"))
    assert extract(path, images, tmp_path / "run").provenance["train_samples"] == 90


def test_bench_takes_the_labels_of_the_file_that_it_is_given(tmp_path):
    def table(seed, count):
        random = np.random.default_rng(seed)
        labels = random.integers(2, size=count)
        return pd.DataFrame(random.normal(size=(count, 200)) + labels[:, None]).add_prefix("x").assign(label=labels)

    for seed, name in enumerate(["data/train", "data/test", "new/test"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        table(seed, 200).to_parquet(tmp_path / f"{name}.parquet")
    extract(wide(), tmp_path / "data", tmp_path / "run")
    model = ll.runtime.load(tmp_path / "run", "static", setting=0, model=wide())
    for folder, samples in (("data", 100), ("new", 200)):
        result = ll.runtime.bench(model, tmp_path / folder)
        assert (result["samples"], result["accuracy"] > 0.95) == (samples, True)
    table(2, 200).drop(columns="label").to_parquet(tmp_path / "new/test.parquet")
    assert ll.runtime.bench(model, tmp_path / "new")["accuracy"] is None
