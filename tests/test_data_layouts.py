"""Data sets as they are downloaded. In every image, the red value is ten times its class."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import Trap

from layerlens import LayerlensError
from layerlens.data.images import decode
from layerlens.data.locate import open_data

CLASSES = ("a", "b", "c")


def write_image(file, label=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), (10 * label, 0, 0)).save(file, "PNG")


def write_classes(folder, classes=CLASSES, inner=""):
    for label, name in enumerate(classes):
        for number in range(2):
            write_image(folder / name / inner / f"{number}.png", label)


def write_flat(folder, labels, suffix=".png"):
    for number, label in enumerate(labels):
        write_image(folder / f"{number:03}{suffix}", label)


def write_features(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"x": [0.5, 1.5], "label": [0, 1]}).to_parquet(root / file)


def assert_labels_fit_images(source, count, classes=CLASSES):
    shown = [decode(record, "").getpixel((0, 0))[0] // 10 for record in source.records()]
    assert (len(source), source.classes, source.labels.tolist()) == (count, classes, shown)


def files_of(source):
    return sorted({name.partition("#")[0] for name in source.ids})


# Splits in the names of folders


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("Training", "Testing"),
        ("train", "dev"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/data/train", "archive/data/eval"),
        ("TrainSet", "TestSet"),
        ("train2017", "val2017"),
        ("train", "test_images"),
    ],
)
def test_split_folders(tmp_path, training, held_out):
    write_classes(tmp_path / training)
    write_classes(tmp_path / held_out)
    main, test = open_data(tmp_path)
    assert (main.ids[0], test.ids[0]) == (f"{training}/a/0.png", f"{held_out}/a/0.png")
    assert_labels_fit_images(main, 6)
    assert_labels_fit_images(test, 6)


def test_splits_inside_each_class(tmp_path):
    write_classes(tmp_path, inner="train")
    write_classes(tmp_path, inner="test")
    main, test = open_data(tmp_path)
    assert (main.ids[0], test.ids[0]) == ("a/train/0.png", "a/test/0.png")
    assert_labels_fit_images(test, 6)


def test_a_lone_wrapping_folder_is_no_class(tmp_path):
    write_classes(tmp_path / "download" / "flowers")
    assert_labels_fit_images(open_data(tmp_path)[0], 6)


@pytest.mark.parametrize("other", ["holdout/a/0.png holdout/b/0.png", "prediction/0.png", "preview.png"])
def test_what_lies_beside_train_is_named_as_unused(tmp_path, capsys, other):
    write_classes(tmp_path / "train")
    for file in other.split():
        write_image(tmp_path / file)
    main, held_out = open_data(tmp_path)
    assert_labels_fit_images(main, 6)
    assert held_out is None
    assert f"Not used: `{other.split('/')[0]}`" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [("bullet_train", "bus", "test_tube"), ("invalid", "unsure", "valid")])
def test_a_split_word_in_a_class_name_is_no_split(tmp_path, classes):
    write_classes(tmp_path, classes)
    assert_labels_fit_images(open_data(tmp_path)[0], 6, classes)


@pytest.mark.parametrize(("first", "second"), [("2019", "2020"), ("", "copy"), ("north/images", "south/images")])
def test_folders_that_repeat_their_subfolders_are_never_classes(tmp_path, first, second):
    write_classes(tmp_path / first)
    write_classes(tmp_path / second)
    with pytest.raises(LayerlensError, match=r"both hold the folders a, b, c.*--test"):
        open_data(tmp_path)
    assert_labels_fit_images(open_data(tmp_path / second)[0], 6)


def test_folds_are_no_classes(tmp_path):
    for folder in ("fold1/train", "fold1/test", "fold2/train", "fold2/test"):
        write_classes(tmp_path / folder)
    with pytest.raises(LayerlensError, match="both hold the folders test, train"):
        open_data(tmp_path)
    assert_labels_fit_images(open_data(tmp_path / "fold2")[1], 6)


# Splits in the names of tables


@pytest.mark.parametrize(
    ("training", "held_out", "unused"),
    [
        ("training-0 training-1", "test-0", ""),
        ("train-0", "dev-0 dev-1", ""),
        ("train-00000-of-00002-ab12 train-00001-of-00002-cd34", "test-00000-of-00001", "test_corrupted-00000-of-00001"),
        ("train", "validation", "test_corrupted"),
        ("train", "test", "train_extra"),
        ("train", "test", "unsupervised"),
        ("default/train/0000 default/train/0001", "default/test/0000", "default/validation/0000"),
        ("train/year=1/part-0 train/year=2/part-0", "test/year=1/part-0", ""),
        ("train_0.snappy train_1.snappy", "test_0.snappy", ""),
        ("validation", "test", ""),
    ],
)
def test_each_parquet_file_is_used_for_what_it_is_or_named(tmp_path, capsys, training, held_out, unused):
    training, held_out, unused = ([f"{name}.parquet" for name in text.split()] for text in (training, held_out, unused))
    write_features(tmp_path, *training, *held_out, *unused)
    main, test = open_data(tmp_path)
    assert (files_of(main), files_of(test)) == (training, held_out)
    named = capsys.readouterr().err.partition("Not used: ")[2]
    assert named.partition(". To use")[0] == ", ".join(f"`{file}`" for file in unused)


def test_a_lone_test_part_is_not_both_main_and_held_out(tmp_path):
    write_features(tmp_path / "table", "test.parquet")
    write_classes(tmp_path / "images" / "test")
    assert [open_data(tmp_path / name)[1] for name in ("table", "images")] == [None, None]


def test_variants_of_a_test_set_are_not_merged(tmp_path, capsys):
    write_features(tmp_path, "test-0.parquet", "test_corrupted-0.parquet")
    main, held_out = open_data(tmp_path)
    assert (files_of(main), held_out) == (["test-0.parquet"], None)
    assert "Not used: `test_corrupted-0.parquet`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("learn-0 learn-1 test-0", "is the training data"),
        ("train_a-0 train_b-0 test-0", "several sets of training data"),
        ("cifar10/train cifar100/train", "several sets of training data"),
        ("train-0 test_matched-0 test_mismatched-0", "several sets of held-out data"),
    ],
)
def test_unclear_splits_are_asked_about(tmp_path, names, cause):
    write_features(tmp_path, *(f"{name}.parquet" for name in names.split()))
    with pytest.raises(LayerlensError, match=f"{cause}.*--test"):
        open_data(tmp_path)


def test_a_pattern_names_shards(tmp_path):
    write_features(tmp_path, "learn-0.parquet", "learn-1.parquet", "test_a-0.parquet", "test_b-0.parquet")
    main, test = open_data(tmp_path / "learn-*", tmp_path / "test_b-*")
    assert (files_of(main), files_of(test)) == (["learn-0.parquet", "learn-1.parquet"], ["test_b-0.parquet"])


def test_test_data_never_stands_in_for_training_data(tmp_path):
    write_features(tmp_path, "data/test.parquet", "data/val.parquet", "other.parquet")
    with pytest.raises(LayerlensError, match="is the training data"):
        open_data(tmp_path / "data", tmp_path / "other.parquet")


# Tables of file names and labels

TABLES = {
    "metadata.csv": "file_name,label\nimages/002.png,c\nimages/000.png,a\nimages/001.png,b\n",
    "metadata.jsonl": "".join(
        json.dumps({"file_name": f"images/00{number}.png", "label": name}) + "\n" for number, name in enumerate(CLASSES)
    ),
    "ids.csv": "id,breed\n001,b\n000,a\n002,c\n",
    "indexed.csv": ",id_code,width,Class\n0,002,2,c\n1,001,2,b\n2,000,2,a\n",
    "windows.tsv": "path\tlabel\n.\\images\\000.png\ta\nimages\\001.png\tb\nC:\\old\\images\\002.png\tc\n",
    "headerless.csv": "000.png,a\n001.png,b\n002.png,c\n",
    "labels.txt": "images/000.png a\nimages/001.png b\nimages/002.png c\n",
    "repeated.csv": "image,label\n000.png,a\n000.png,a\n001.png,b\n002.png,c\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_labels_a_flat_folder(tmp_path, name):
    write_flat(tmp_path / "images", [0, 1, 2])
    (tmp_path / name).write_text(TABLES[name])
    for data in (tmp_path, tmp_path / name):
        source, held_out = open_data(data)
        assert_labels_fit_images(source, 3)
        assert (sorted(source.ids), held_out) == ([f"images/00{number}.png" for number in range(3)], None)


def test_a_parquet_table_with_absolute_paths(tmp_path):
    write_flat(tmp_path / "images", [0, 1, 2])
    (tmp_path / "lists").mkdir()
    paths = sorted(map(str, (tmp_path / "images").iterdir()))
    pd.DataFrame({"path": paths, "label": CLASSES}).to_parquet(tmp_path / "lists" / "all.parquet")
    assert_labels_fit_images(open_data(tmp_path / "lists" / "all.parquet")[0], 3)
    assert_labels_fit_images(open_data(tmp_path)[0], 3)


def test_metadata_in_each_split(tmp_path):
    for split, labels in {"train": [0, 1, 2], "test": [2, 0, 1]}.items():
        write_flat(tmp_path / split, labels)
        rows = {"file_name": ["000.png", "001.png", "002.png"], "label": [CLASSES[label] for label in labels]}
        pd.DataFrame(rows).to_csv(tmp_path / split / "metadata.csv", index=False)
    for source in open_data(tmp_path):
        assert_labels_fit_images(source, 3)


@pytest.mark.parametrize(("table", "suffix"), [("train.csv", ""), ("trainLabels.csv", "_images")])
def test_a_competition_whose_test_images_reuse_the_ids(tmp_path, table, suffix):
    write_flat(tmp_path / f"train{suffix}", [0, 1, 2], ".jpg")
    write_flat(tmp_path / f"test{suffix}", [1, 1], ".jpg")
    (tmp_path / table).write_text("id,diagnosis\n000,a\n001,b\n002,c\n")
    (tmp_path / "test.csv").write_text("id\n000\n001\n")
    (tmp_path / "sample_submission.csv").write_text("id,diagnosis\n000,a\n001,a\n")
    for label in (None, "diagnosis"):
        main, test = open_data(tmp_path, label=label)
        assert_labels_fit_images(main, 3)
        assert test.labels.tolist() == [-1, -1]
    assert_labels_fit_images(open_data(tmp_path / table)[0], 3)


def test_what_remains_of_a_test_table_is_not_its_labels(tmp_path):
    write_flat(tmp_path / "images", [0, 1, 2, 0])
    (tmp_path / "train.csv").write_text("id,sex,label\n000,1,a\n001,0,b\n002,1,c\n")
    (tmp_path / "test.csv").write_text("id,sex\n003,1\n")
    assert open_data(tmp_path)[1].labels.tolist() == [-1]
    assert open_data(tmp_path / "train.csv", tmp_path / "test.csv")[1].labels.tolist() == [-1]
    (tmp_path / "train.csv").write_text("id,sex\n000,0\n001,1\n")
    assert open_data(tmp_path / "train.csv", tmp_path / "test.csv")[1].labels.tolist() == [1]


def test_images_without_a_row_and_rows_without_an_image_are_counted(tmp_path, capsys):
    write_flat(tmp_path, [0, 1, 2])
    (tmp_path / "metadata.csv").write_text("file_name,label\n000.png,a\n002.png,b\n007.png,a\n008.png,a\n")
    assert open_data(tmp_path)[0].labels.tolist() == [0, -1, 1]
    message = capsys.readouterr().err
    assert "2 of the 4 rows" in message
    assert "none for 1 of the 3 images" in message


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "id,label\n000,a\n001,b\n002,c\n", "val.csv": "id,label\n003,a\n004,b\n005,c\n"},
        {"all.csv": "id,label,set\n000,a,train\n001,b,train\n002,c,train\n003,a,test\n004,b,test\n005,c,test\n"},
    ],
)
def test_tables_give_the_splits_of_one_folder(tmp_path, tables):
    write_flat(tmp_path / "images", [0, 1, 2, 0, 1, 2])
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    main, test = open_data(tmp_path)
    assert (main.ids[0], test.ids[0]) == ("images/000.png", "images/003.png")
    assert_labels_fit_images(main, 3)
    assert_labels_fit_images(test, 3)


def test_lists_give_the_splits_of_class_folders(tmp_path):
    write_classes(tmp_path / "images")
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta" / "train.txt").write_text("a/0\nb/0\nc/0\n")
    (tmp_path / "meta" / "test.txt").write_text("a/1\nb/1\nc/1\n")
    main, test = open_data(tmp_path)
    assert (main.ids[0], test.ids[0]) == ("images/a/0.png", "images/a/1.png")
    assert_labels_fit_images(test, 3)


@pytest.mark.parametrize("text", ["", "note\nhello\n", "file,label\na/0.png,7\nb/0.png,8\n"])
def test_class_folders_stay_the_classes_beside_a_table_that_adds_nothing(tmp_path, text):
    write_classes(tmp_path)
    (tmp_path / "notes.csv").write_text(text)
    assert_labels_fit_images(open_data(tmp_path)[0], 6)


def test_folders_and_a_table_that_disagree_are_asked_about(tmp_path):
    for file, label in {"x/0.png": 0, "x/1.png": 1, "y/2.png": 2}.items():
        write_image(tmp_path / file, label)
    (tmp_path / "truth.csv").write_text("id,kind\n0,a\n1,b\n2,c\n")
    with pytest.raises(LayerlensError, match="pass --label kind"):
        open_data(tmp_path, to_fit=True)
    assert_labels_fit_images(open_data(tmp_path, label="kind")[0], 3)


def test_pieces_of_a_download_are_no_classes(tmp_path, capsys):
    for file, label in {"images_part_1/0.png": 0, "images_part_1/1.png": 1, "images_part_2/2.png": 2}.items():
        write_image(tmp_path / file, label)
    (tmp_path / "skin.csv").write_text("image_id,dx,age\n0,a,50\n1,b,61\n2,c,43\n")
    assert not open_data(tmp_path)[0].labelled.any()
    assert "one of dx, age, pass --label" in capsys.readouterr().err
    assert_labels_fit_images(open_data(tmp_path, label="dx")[0], 3)
    assert open_data(tmp_path, target="age")[0].labels.tolist() == [50, 61, 43]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,label\n000.png,a\n000.png,b\n", r"several labels \(a, b\)"),
        ("file,label\nelsewhere.png,a\n", "names images, such as elsewhere.png"),
        ("id,label\n001,a\n", "could be any of 001.jpg, 001.png"),
    ],
)
def test_tables_that_cannot_label_the_images_are_refused(tmp_path, text, cause):
    write_flat(tmp_path, [0, 1])
    write_image(tmp_path / "001.jpg")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(LayerlensError, match=cause):
        open_data(tmp_path)


# Tables of features


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("values", "classes", "labels"),
    [
        ([-1, 1, -1], ("-1", "1"), [0, 1, 0]),
        ([True, False, True], ("False", "True"), [1, 0, 1]),
        (["None", "NA", "mild"], ("None", "mild"), [0, -1, 1]),
        ([0, -1, 1], ("0", "1"), [0, -1, 1]),
        ([1.0, None, 0.0], ("0", "1"), [1, -1, 0]),
    ],
)
def test_labels_mean_what_they_do_in_import(tmp_path, suffix, values, classes, labels):
    frame, file = pd.DataFrame({"x": [0.1, 0.2, 0.3], "y_true": values}), tmp_path / f"table{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_parquet)(file)
    source, _ = open_data(file)
    assert (source.classes, source.labels.tolist(), source.columns) == (classes, labels, ["x"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,u,note,v,w,label\n7,1.5,hi,2,True,a\n8,-3,ho,4e1,False,b\n"),
        ("a.csv", "u;v;w;label\n1,5;2;1;a\n-3;40;0;b\n"),
        ("a.jsonl", '{"x": [1.5, 2], "w": true, "label": "a"}\n{"x": [-3, 40], "w": false, "label": "b"}\n'),
    ],
)
def test_features_in_text(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    source, _ = open_data(tmp_path / name)
    assert np.array(list(source.records())).tolist() == [[1.5, 2, 1], [-3, 40, 0]]
    assert (source.ids.tolist(), source.classes) == ([f"{name}#0", f"{name}#1"], ("a", "b"))


@pytest.mark.parametrize("values", [[1, 2], [0.5, 1.5]])
def test_parquet_features_may_say_which_image_they_came_from(tmp_path, values):
    pd.DataFrame({"filename": ["a.jpg", "b.jpg"], "x": values, "label": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    assert open_data(tmp_path / "a.parquet")[0].columns == ["x"]


def test_lists_as_labels_must_be_one_hot(tmp_path):
    pd.DataFrame({"x": 0.5, "label": [[0, 1, 0], None, [1, 0, 0]]}).to_parquet(tmp_path / "a.parquet")
    assert open_data(tmp_path / "a.parquet")[0].labels.tolist() == [1, -1, 0]
    pd.DataFrame({"x": 0.5, "label": [[0, 1, 1], [1, 0, 0]]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(LayerlensError, match="one class for each row"):
        open_data(tmp_path / "a.parquet")


def test_the_test_table_takes_the_training_columns_and_may_lack_the_answer(tmp_path):
    (tmp_path / "train.csv").write_text("id,u,v,price\n1,1,2,9.5\n2,3,4,NA\n3,3,4,1\n")
    (tmp_path / "test.csv").write_text("id,v,u\n4,6,5\n")
    write_image(tmp_path / "1.png")
    main, test = open_data(tmp_path, target="price")
    np.testing.assert_array_equal(main.labels, [9.5, np.nan, 1])
    assert (next(test.records()).tolist(), test.labelled.tolist()) == ([5, 6], [False])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u,label\n1,a\n?,b\n2,a\n", r"holds numbers, and also '\?'"),
        ('u,v,label\n"1,200",1,a\n"3,400",1,b\n', "and also '1,200'"),
        ("u,target\n1,0.25\n2,3\n", "pass --target target"),
        ("u,label,class\n1,a,0\n2,b,1\n", "with --label"),
    ],
)
def test_doubtful_feature_tables_are_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(LayerlensError, match=cause):
        open_data(tmp_path / "a.csv")


# Well-known data sets


def write_cifar(file, *labels):
    """Each of `labels` has the bytes that precede an image. The last of them is the class that it shows."""
    pixels = np.zeros((len(labels), 3, 32, 32), np.uint8)
    pixels[:, 0] = 10 * np.array(labels)[:, -1, None, None]
    pixels[:, 2, 0, 31] = 200
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(np.hstack([np.array(labels, np.uint8), pixels.reshape(len(labels), -1)]).tobytes())


def test_cifar_10(tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    write_cifar(folder / "data_batch_1.bin", [2], [0])
    write_cifar(folder / "data_batch_2.bin", [1], [2])
    write_cifar(folder / "test_batch.bin", [1])
    (folder / "batches.meta.txt").write_text("a\nb\nc\n\n")
    main, test = open_data(tmp_path)
    assert_labels_fit_images(main.subset(slice(1, 3)), 2)
    assert_labels_fit_images(test, 1)
    assert decode(next(test.records()), "").getpixel((31, 0)) == (10, 0, 200)


def test_cifar_100(tmp_path):
    write_cifar(tmp_path / "train.bin", [1, 2], [0, 0])
    write_cifar(tmp_path / "test.bin", [0, 1])
    (tmp_path / "fine_label_names.txt").write_text("a\nb\nc\n")
    assert_labels_fit_images(open_data(tmp_path)[0], 2)
    assert open_data(tmp_path, label="coarse_label")[0].labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("data_batch_1", "hf://datasets/uoft-cs/cifar10.*binary version"), ("cifar-10-binary.tar.gz", "Unpack")],
)
def test_pickles_and_archives_get_a_way_that_works(tmp_path, name, remedy):
    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for data in (tmp_path, tmp_path / name):
        with pytest.raises(LayerlensError, match=remedy):
            open_data(data)


def test_tiny_imagenet(tmp_path):
    classes, root = ("n01", "n02", "n03"), tmp_path / "tiny-imagenet-200"
    write_classes(root / "train", classes, "images")
    (root / "train" / "n01" / "n01_boxes.txt").write_text("0.png\t0\t10\t63\t58\n")
    write_flat(root / "val" / "images", [2, 0, 1], ".JPEG")
    rows = [f"00{number}.JPEG\t{name}\t0\t32\t44\t62\n" for number, name in enumerate(["n03", "n01", "n02"])]
    (root / "val" / "val_annotations.txt").write_text("".join(rows))
    write_flat(root / "test" / "images", [0], ".JPEG")
    (root / "words.txt").write_text("n01\tgoldfish\n")
    for data in (root, tmp_path):
        main, held_out = open_data(data)
        assert_labels_fit_images(main, 6, classes)
        assert_labels_fit_images(held_out, 3, classes)
    assert not open_data(root / "test")[0].labelled.any()


# The hub


@pytest.mark.parametrize(
    ("ending", "revision"),
    [
        ("@refs/convert/parquet/default", "refs/convert/parquet"),
        ("@refs%2Fconvert%2Fparquet/default/", "refs/convert/parquet"),
        ("@refs/pr/3/default", "refs/pr/3"),
        ("/default/*.parquet", None),
    ],
)
def test_hub_revisions(tmp_path, monkeypatch, ending, revision):
    asked = []

    def download(repository, **options):
        asked.append((repository, options["revision"]))
        return tmp_path

    write_features(tmp_path, "default/train.parquet", "default/test.parquet")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    main, test = open_data(f"hf://datasets/owner/name{ending}")
    assert (asked, files_of(main), files_of(test)) == ([("owner/name", revision)], ["train.parquet"], ["test.parquet"])


def test_a_gated_repository_keeps_the_hubs_whole_message(monkeypatch):
    def download(repository, **options):
        raise OSError("401 Client Error.\n\nCannot access gated repo.\nYou must be authenticated. Please log in.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(LayerlensError, match=r"401 Client Error. Cannot access gated repo.*Please log in"):
        open_data("hf://datasets/owner/name")
    with pytest.raises(LayerlensError, match="is the address of a model"):
        open_data("hf://owner/name")
