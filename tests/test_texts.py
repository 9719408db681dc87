"""Text files as people save them."""

import pandas as pd
import pytest

import layerlens as ll
from layerlens.data.locate import open_data
from layerlens.data.texts import texts_of

TEXTS = ["Good, though long; very", 'She said "no"', "NA", "00007", "café | bar\tcrème", "one, two, three, four"]
FRAME = pd.DataFrame({"text": TEXTS, "label": ["yes", "no"] * 3})
FORMS = {
    "a.csv": lambda file: FRAME.to_csv(file),
    "alone.csv": lambda file: FRAME[["text"]].to_csv(file, index=False),
    "review.csv": lambda file: FRAME.rename(columns={"text": "Review"}).to_csv(file, index=False),
    "excel.csv": lambda file: FRAME.to_csv(file, sep=";", encoding="cp1252", index=False, lineterminator="\r\n"),
    "a.tsv": lambda file: FRAME.rename(columns={"text": "Sentence"}).assign(source="web").to_csv(file, sep="\t"),
    "a.csv.gz": lambda file: FRAME.to_csv(file),
    "a.jsonl": lambda file: FRAME.to_json(file, orient="records", lines=True),
    "a.parquet": lambda file: FRAME.to_parquet(file),
    "a.txt": lambda file: file.write_bytes(("\r\n".join(TEXTS) + "\r\n\r\n").encode("utf-8-sig")),
}


def texts(source):
    return [" + ".join(texts_of(record)) for record in source.records()]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_texts_as_typed(name, tmp_path):
    FORMS[name](tmp_path / name)
    source, _ = open_data(tmp_path / name, text=[])
    assert texts(source) == TEXTS
    assert source.labels.tolist() == ([-1] * 6 if name in ("a.txt", "alone.csv") else [1, 0] * 3)


def test_a_blank_line_is_left_out_and_keeps_the_others_numbers(tmp_path):
    (tmp_path / "a.txt").write_text("first\n \nthird\n")
    assert open_data(tmp_path / "a.txt", text=[])[0].ids.tolist() == ["a.txt#0", "a.txt#2"]


def test_a_folder_with_train_and_test_and_pairs(tmp_path):
    pairs = pd.DataFrame({"idx": [0, 1], "hypothesis": ["c", "d"], "premise": ["a", "b"], "label": [0, 1]})
    pairs.to_csv(tmp_path / "train.csv", index=False)
    pairs.drop(columns="label").to_json(tmp_path / "test.jsonl", orient="records", lines=True)
    assert list(map(texts, open_data(tmp_path, text=[]))) == [["a + c", "b + d"]] * 2


def test_columns_that_are_not_evident_are_asked_for_or_named(tmp_path, capsys):
    FRAME.set_axis(["body", "stars"], axis=1).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(ll.LayerlensError, match="--text"):
        open_data(tmp_path / "a.csv", text=[])
    assert not open_data(tmp_path / "a.csv", text=["body"])[0].labelled.any()
    assert "If one of stars holds the classes" in capsys.readouterr().err
    assert open_data(tmp_path / "a.csv", text=[], label="stars")[0].classes == ("no", "yes")
