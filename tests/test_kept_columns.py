"""--keep and --group, for every form of data that has columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from samples import encoded, picture, synthetic_logits, write_images
from torch import nn
from typer.testing import CliRunner

import layerlens as ll
from layerlens.cli import app
from layerlens.data.locate import open_data
from layerlens.data.splits import fit_and_select
from layerlens.extract import extract
from layerlens.extract.folds import folds_of
from layerlens.extract.selection import Selection
from layerlens.importers.reading import read_trace

ROWS = np.arange(120)
ABOUT = pd.DataFrame({"patient": [f"{row // 4:03}" for row in ROWS], "site": ["NA", "=EU"] * 60, "age": 20 + ROWS})
KEPT = {"keep": "site,age", "group": "patient"}


def write_outputs(form, folder):
    """Returns the arguments of `read_trace`."""
    logits, labels = synthetic_logits(2, 120, 3)
    wide = [pd.DataFrame(layer).add_prefix("logit_").assign(id=ROWS, label=labels) for layer in logits]
    if form == "npz":
        np.savez(folder / "a.npz", logits=logits, labels=labels, **{k: np.array(v.tolist()) for k, v in ABOUT.items()})
        return {"files": folder / "a.npz"}
    if form == "long":
        long = pd.concat([frame.join(ABOUT).assign(layer=at) for at, frame in enumerate(wide)])
        long.sample(frac=1, random_state=0).to_parquet(folder / "a.parquet", index=False)
        return {"files": folder / "a.parquet"}
    if form == "side":
        wide[0].drop(columns="label").to_csv(folder / "a.csv", index=False)
        ABOUT.assign(id=ROWS, label=labels)[::-1].to_csv(folder / "b.csv", index=False)
        return {"files": folder / "a.csv", "labels": folder / "b.csv"}
    for at, frame in enumerate(wide):
        frame.join(ABOUT)[:: 1 - 2 * at].to_csv(folder / f"layer{at}.csv", index=False)
    return {"files": sorted(folder.glob("layer*.csv"))}


@pytest.mark.parametrize("form", ["npz", "long", "side", "per layer"])
def test_import_keeps_columns_with_their_samples(form, tmp_path):
    given = write_outputs(form, tmp_path)
    trace = read_trace(**given, **KEPT).save(tmp_path / "run")
    expected = ABOUT.iloc[trace.ids]
    assert trace.groups.tolist() == expected["patient"].tolist()
    assert trace.metadata.to_dict("list") == expected[["site", "age"]].to_dict("list")
    assert not set(trace.groups[trace.rows("cal")]) & set(trace.groups[trace.rows("test")])
    with pytest.raises(ll.LayerlensError, match="There is no `ward`"):
        read_trace(**given, keep="ward")


def test_a_repeated_id_can_be_the_group_and_a_kept_score_is_no_output(tmp_path):
    random = np.random.default_rng(0)
    table = {"id": ROWS // 4, "label": ROWS % 2, "prob": random.random(120), "score": random.random(120)}
    pd.DataFrame(table).to_csv(file := tmp_path / "a.csv", index=False)
    result = CliRunner().invoke(app, ["import", str(file), "-o", str(tmp_path / "r"), "--group=id", "--keep=score"])
    assert "metadata from score; groups from id" in result.output
    trace = ll.load(tmp_path / "r")
    assert np.array_equal(trace.units(), ROWS // 4)
    np.testing.assert_allclose(trace.metadata["score"], table["score"])


def write_data(form, folder):
    """Returns the arguments of `open_data`. The sample at each row of ABOUT has the label `row % 3`."""
    random, table = np.random.default_rng(0), ABOUT.assign(label=ROWS % 3)
    if form == "text":
        table.assign(review=[f"word {row}" for row in ROWS]).to_json(folder / "a.jsonl", orient="records", lines=True)
        return {"data": folder / "a.jsonl", "text": []}
    if form == "features":
        table.assign(x=random.normal(size=120) + 3 * (ROWS % 3)).to_csv(folder / "a.csv", index=False)
        return {"data": folder / "a.csv"}
    pictures = [picture(row % 3, random, 8) for row in ROWS]
    if form == "parquet":
        table = table.assign(image=list(map(encoded, pictures)))
        table[:50].to_parquet(folder / "train-00000-of-00002.parquet")
        table[50:].to_parquet(folder / "train-00001-of-00002.parquet")
        return {"data": folder}
    files = [f"{row % 3}/{row}.png" if form == "class folders" else f"{row}.png" for row in ROWS]
    for file, image in zip(files, pictures, strict=True):
        (folder / file).parent.mkdir(exist_ok=True)
        image.save(folder / file)
    table = table.drop(columns="label") if form == "class folders" else table
    table.assign(file_name=files)[::-1].to_csv(folder / "metadata.csv", index=False)
    return {"data": folder / "metadata.csv" if form == "image table" else folder}


@pytest.mark.parametrize("form", ["text", "features", "parquet", "image table", "flat folder", "class folders"])
def test_groups_stay_whole_in_every_split(form, tmp_path):
    source, _ = open_data(**write_data(form, tmp_path), **KEPT)
    rows = source.kept.loc[source.ids, "age"].astype(int).to_numpy() - 20
    assert np.array_equal(source.labels, rows % 3)
    assert source.groups.tolist() == ABOUT["patient"][rows].tolist()
    assert source.columns == {"text": ["review"], "features": ["age", "x"]}.get(form)
    samples = Selection.of([source], None, 0)
    train, held_out = samples.splits.train, samples.splits.held_out
    sides = [train.groups[part] for part in fit_and_select(train, 0)]
    sides += [held_out.groups[samples.tests], held_out.groups[~samples.tests]]
    assert [len(set(side)) for side in sides] == [18, 3, 5, 4]
    assert len(set(np.concatenate(sides))) == 30
    assert pd.Series(folds_of(train, 5, 0)).groupby(train.groups).nunique().max() == 1


def test_extract_stores_the_columns_and_changes_them_without_a_new_fit(tmp_path):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 5)), write_data("features", tmp_path)["data"]
    first = extract(model, data, tmp_path / "run", group="patient")
    assert first.metadata is None
    trace = extract(model, data, tmp_path / "run", **KEPT)
    expected = ABOUT.iloc[[int(name.partition("#")[2]) for name in trace.ids]]
    assert trace.metadata.to_dict("list") == expected[["site", "age"]].to_dict("list")
    assert trace.groups.tolist() == expected["patient"].tolist()
    assert trace.provenance["heads"] == first.provenance["heads"]


def test_a_group_that_the_users_own_splits_divide(tmp_path, capsys):
    table = pd.read_csv(write_data("features", tmp_path)["data"], dtype=str)

    def splits(trains):
        table[trains].to_csv(tmp_path / "train.csv", index=False)
        table[~trains].to_csv(tmp_path / "test.csv", index=False)
        return Selection.of(open_data(tmp_path / "train.csv", tmp_path / "test.csv", group="patient"), None, 0).splits

    assert len(splits(ROWS < 81).held_out) == 36
    assert "3 of the 39 held-out samples" in capsys.readouterr().err
    with pytest.raises(ll.LayerlensError, match="share their `patient` with training samples"):
        splits(ROWS % 4 > 0)
    with pytest.raises(ll.LayerlensError, match="too few different `patient`"):
        splits(ROWS < 116)


def test_columns_that_are_not_there_are_refused(images, tmp_path):
    with pytest.raises(ll.LayerlensError, match="List the samples in a table"):
        open_data(images, group="patient")
    with pytest.raises(ll.LayerlensError, match=r"There is no `ward`.*It has: patient, site"):
        open_data(**write_data("features", tmp_path), keep="ward")


def test_class_folders_stay_the_labels_when_a_later_command_does_not_keep_their_tables_column(tmp_path):
    write_images(tmp_path, ["cat", "dog"], 4, np.random.default_rng(0))
    files = [file.relative_to(tmp_path).as_posix() for file in sorted(tmp_path.glob("*/*"))]
    pd.DataFrame({"file": files, "camera": ["north", "south"] * 4}).to_csv(tmp_path / "cameras.csv", index=False)
    with pytest.raises(ll.LayerlensError, match="pass --keep camera"):
        extract(nn.Flatten(), tmp_path, tmp_path / "run")
    assert open_data(tmp_path, keep="camera", to_fit=True)[0].classes == ("cat", "dog")
    assert open_data(tmp_path)[0].classes == ("cat", "dog")
    assert open_data(tmp_path, label="camera")[0].classes == ("north", "south")
