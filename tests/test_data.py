import colorsys
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from PIL import Image
from samples import encoded, picture, write_images

from layerlens import LayerlensError
from layerlens.data.batches import read_batches
from layerlens.data.classes import relabel
from layerlens.data.corruptions import Corruption, parse_corruptions
from layerlens.data.images import Preprocessing, decode
from layerlens.data.locate import open_data
from layerlens.data.splits import limited, split
from layerlens.models.adapters import load_model

random = np.random.default_rng(0)


def write_hf(file, labels, names=("cat", "dog"), column="label"):
    images = [{"bytes": encoded(picture(label, random, 8)), "path": None} for label in labels]
    info = {"info": {"features": {"img": {"_type": "Image"}, column: {"_type": "ClassLabel", "names": names}}}}
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"img": images, column: labels}, metadata={"huggingface": json.dumps(info)})
    pq.write_table(table, file, row_group_size=3)
    return [image["bytes"] for image in images]


def test_numbered_folders_are_in_numeric_order_and_hidden_ones_are_no_class(tmp_path):
    write_images(tmp_path, [*map(str, range(11)), ".ipynb_checkpoints"], 1, random, 4)
    (tmp_path / "3" / "._0.png").write_text("resource fork")
    source, _ = open_data(tmp_path)
    assert (len(source.classes), len(source), source.labels[source.ids == "10/0.png"].item()) == (11, 11, 10)


def test_the_test_folder_takes_the_training_class_map(tmp_path):
    write_images(tmp_path / "Train", ["ant", "bee", "cat"], 1, random, 4)
    write_images(tmp_path / "val", ["Cat"], 1, random, 4)
    train, test = open_data(tmp_path)
    assert relabel(test, train.classes).labels.tolist() == [2]
    with pytest.raises(LayerlensError, match="ant, bee, which are not among"):
        relabel(train, test.classes)


def test_a_class_may_be_called_train(tmp_path):
    source, held_out = open_data(write_images(tmp_path, ["bus", "train"], 1, random, 4))
    assert (source.classes, held_out) == (("bus", "train"), None)


def test_sharded_parquet_with_an_unlabelled_test_split(tmp_path):
    stored = [
        image
        for part in range(2)
        for image in write_hf(tmp_path / f"data/train-0000{part}-of-00002.parquet", [0, 1] * 4)
    ]
    write_hf(tmp_path / "data/test-00000-of-00001.parquet", [-1, -1])
    write_hf(tmp_path / "data/validation-00000-of-00001.parquet", [1, 1, 0])
    train, held_out = open_data(tmp_path)
    assert (train.classes, held_out.labels.tolist()) == (("cat", "dog"), [1, 1, 0])
    rows = np.array([1, 2, 7, 8, 15])
    assert list(train.subset(rows).records()) == [stored[row] for row in rows]


def test_hub_addresses_go_through_the_hub_client(tmp_path, monkeypatch):
    def download(repository, **options):
        if (repository, options["repo_type"], options["revision"]) != ("owner/name", "dataset", "v1"):
            raise ConnectionError
        return tmp_path

    write_hf(tmp_path / "plain" / "train.parquet", [0, 1], column="species")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert open_data("hf://datasets/owner/name@v1/plain")[0].labels.tolist() == [0, 1]
    with pytest.raises(LayerlensError, match="Could not get hf://datasets/owner/other"):
        open_data("hf://datasets/owner/other")


def test_feature_tables_leave_out_ids_text_and_the_answer(tmp_path):
    frame = pd.DataFrame(
        {"ID": [5, 6, 7], "a": [1, 2, 3], "note": "x", "v": [[1.0, 2], [3.0, 4], [5.0, 6]], "Class": ["b", None, "a"]}
    )
    frame.set_axis([9, 4, 7]).to_parquet(tmp_path / "t.parquet")
    source, _ = open_data(tmp_path / "t.parquet")
    assert (source.classes, source.labels.tolist()) == (("a", "b"), [1, -1, 0])
    assert np.array(list(source.subset(slice(1, 3)).records())).tolist() == [[2, 3, 4], [3, 5, 6]]
    with pytest.raises(LayerlensError, match="none is 'kind'"):
        open_data(tmp_path / "t.parquet", label="kind")


def test_splits_are_seeded_disjoint_and_refuse_a_leak(images, tmp_path):
    source, _ = open_data(images / "train")
    parts = split(source, None, seed=0)
    assert (len(parts.train), len(parts.held_out), len({*parts.train.ids, *parts.held_out.ids})) == (63, 27, 90)
    assert (
        limited(source, 10, 0).ids.tolist()
        == limited(source, 10, 0).ids.tolist()
        != limited(source, 10, 1).ids.tolist()
    )
    shutil.copytree(images / "train" / "dog", tmp_path / "dog")
    with pytest.raises(LayerlensError, match=r"30 of the held-out .* also training samples"):
        split(*open_data(images, tmp_path), seed=0)


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG")]
)
def test_any_mode_is_decoded_by_content_to_rgb(tmp_path, mode, kind):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "x.JPEG").write_bytes(encoded(Image.new("RGB", (4, 4), (102,) * 3).convert(mode), kind))
    (batch,) = read_batches(open_data(tmp_path)[0], Preprocessing(), 8)
    np.testing.assert_allclose(batch, np.full((1, 4, 4, 3), 102), atol=1)


def test_exif_orientation_and_16_bit_grey():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode(encoded(Image.new("RGB", (8, 4)), "JPEG", exif=exif), "x").size == (4, 8)
    assert decode(encoded(Image.fromarray(np.full((2, 2), 32768, np.uint16))), "x").getpixel((0, 0)) == (128,) * 3


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_preprocessing_is_timms_own(name):
    model, image = load_model(name, pretrained=False), picture(0, random, 90).crop((0, 0, 90, 61))
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(model=model.module))(image)
    ours = model.preprocessing.normalise(torch.tensor(model.preprocessing.pixels(image))[None])
    torch.testing.assert_close(ours[0], theirs)


def test_corruptions_follow_their_definitions():
    pixels = np.asarray(picture(0, random, 8)).copy()
    pixels[0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3) / 255]
    brighter = [colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]
    np.testing.assert_allclose(Corruption("brightness", 3).apply(pixels, 0).reshape(-1, 3) / 255, brighter, atol=1e-5)
    assert Corruption("noise", 2).apply(np.full((99, 99, 3), 128, np.uint8), 0).std() / 255 == pytest.approx(
        0.12, rel=0.03
    )
    spot = np.pad(np.full((1, 1, 3), 255, np.uint8), ((30, 30), (30, 30), (0, 0)))
    for severity, sigma in enumerate((1, 2, 3, 4, 6), 1):
        profile = Corruption("blur", severity).apply(spot, 0)[..., 0].sum(axis=0) / 255
        assert profile @ np.arange(-30, 31) ** 2 == pytest.approx(sigma**2, rel=0.01)
    assert [each.name for each in parse_corruptions(["all:1", "blur:1,2"])] == [
        "noise-1",
        "blur-1",
        "brightness-1",
        "blur-2",
    ]
    with pytest.raises(LayerlensError, match="1 to 5"):
        parse_corruptions(["noise:6"])


def test_noise_belongs_to_the_sample_not_to_its_batch(images):
    source, noise = open_data(images)[1], Corruption("noise", 1)
    together = torch.cat(list(read_batches(source, Preprocessing(), 7, noise)))
    torch.testing.assert_close(
        next(read_batches(source.subset(slice(11, 12)), Preprocessing(), 1, noise))[0], together[11]
    )
