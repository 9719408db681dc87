import gzip
import json

import numpy as np
import pandas as pd
import pytest

from layerlens.errors import LayerlensError
from layerlens.tabular.columns import labels_and_classes
from layerlens.tabular.names import ROW_INDEX, find_column
from layerlens.tabular.reading import read_table

CLEAN = "id,label\n007,café\n008,NA\n009,\n"
ROWS = [["007", "café"], ["008", "NA"], ["009", ""]]
SAVED = {
    "plain.csv": CLEAN.encode(),
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "excel.csv": CLEAN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode("cp1252")),
    "titled.csv": ("Labels, May\n\n" + CLEAN.replace("\n", "\n,\n\n  \n")).encode(),
    "hinted.csv": ("sep=|\n" + CLEAN.replace(",", "|")).encode(),
    "padded.csv": 'id , label,\n007, "café",\n008 , NA,\n009, ,\n'.encode(),
    "joined.csv": CLEAN.replace("008", "id,label\n008").encode(),
    "spaced.txt": CLEAN.replace(",", " ").encode(),
    "rows.jsonl": "\n".join(json.dumps({"id": i, "label": y or None}) for i, y in ROWS).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_cells_stay_as_typed_however_the_table_was_saved(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    table = read_table(tmp_path / name)
    assert (list(table), table.fillna("").to_numpy().tolist()) == (["id", "label"], ROWS)
    assert table["label"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("word", ["é", "niño", "naïve", "Größe", "œuf", "£5 €6", "l\N{RIGHT SINGLE QUOTATION MARK}a"])
@pytest.mark.parametrize("above", [0, 300])
def test_one_accent_is_enough(word, encoding, above, tmp_path, monkeypatch):
    monkeypatch.setattr("layerlens.tabular.text.BLOCK_BYTES", 100)
    (tmp_path / "a.csv").write_text("label\n" + "cat\n" * above + word, encoding)
    assert read_table(tmp_path / "a.csv")["label"].tolist() == ["cat"] * above + [word]


def test_rows_know_their_lines(tmp_path):
    (tmp_path / "a.csv").write_text("Title\nid,label\n1,a\n\n \n2,b\n \n3,c\n")
    assert read_table(tmp_path / "a.csv").index.tolist() == [3, 6, 8]


def test_a_value_that_is_also_a_column_name_is_not_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("pic,letter\n1.png,x\n2.png,y\n3.png,z\n")
    assert read_table(tmp_path / "a.csv")["letter"].tolist() == ["x", "y", "z"]


@pytest.mark.parametrize("size", [1, 1000])
def test_sentences_keep_their_commas_quotes_and_newlines(size, tmp_path, monkeypatch):
    monkeypatch.setattr("layerlens.tabular.delimited.MAX_CHUNK_BYTES", size)
    frame = pd.DataFrame({"text": ['a, "b"; c', "two\nlines", "x|y"], "label": ["0", "1", "0"]})
    frame.to_csv(tmp_path / "a.csv")
    table = read_table(tmp_path / "a.csv")
    assert (list(table), table["text"].tolist()) == ([ROW_INDEX, "text", "label"], frame["text"].tolist())


def test_a_very_long_cell(tmp_path):
    cell = str(np.linspace(0, 1, 21_843).tolist())
    pd.DataFrame({"label": [0, 1], "logits": cell}).to_csv(tmp_path / "a.csv", index=False)
    assert read_table(tmp_path / "a.csv")["logits"].tolist() == [cell, cell]


def test_parquet_keeps_its_types_and_its_index(tmp_path):
    pd.DataFrame({"label": [3, 4]}).rename_axis("id").to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").to_dict("list") == {"label": [3, 4], "id": [0, 1]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "no rows"),
        ("a.csv", b"id,label", "no rows"),
        ("a.csv", b"id,label\n", "no rows"),
        ("a.csv", b"id,label\n1,a\n2,b,c\n3,d\n", "Line 3 .* 3 values"),
        ("a.csv", b"id,label\n1,a,x\n2,b,c\n", "Line 2 .* 3 values"),
        ("a.csv", b"label,label\n1,2\n", "2 columns named `label`"),
        ("a.tsv", b'label\ttext\n0\tok\n1\t"so\n0\tfine\n1\ta "b" c\n', "line 3 .* opens a quote"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "damaged"),
        ("a.jsonl", b'{"a": 1}\n{"a"\n', "Line 2 .* not JSON"),
    ],
    ids=range(9),
)
def test_a_broken_table_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LayerlensError, match=message):
        read_table(tmp_path / name)


def test_columns_are_found_by_their_usual_names_or_asked_for():
    assert find_column(["File Name", "Class"], "file") == "File Name"
    assert find_column(["class", "label"], "labels") == "label"
    assert find_column(["label", "target"], "labels", "TARGET") == "target"
    assert find_column(["a"], "labels") is None
    with pytest.raises(LayerlensError, match=r"label or target.*--key labels=NAME"):
        find_column(["label", "target"], "labels")


@pytest.mark.parametrize(
    ("typed", "labels", "classes"),
    [
        (["2", "0.0", None, "NA", "-1", "-100"], [2, 0, -1, -1, -1, -1], ("0", "1", "2")),
        ([1.0, np.nan, 0.0], [1, -1, 0], ("0", "1")),
        ([-1, 1, 1], [0, 1, 1], ("-1", "1")),
        ([-2, -1, 2], [0, 1, 2], ("-2", "-1", "2")),
        (["TRUE", "False", ""], [1, 0, -1], ("False", "True")),
        (["a", "A", "None", "NA"], [2, 0, 1, -1], ("A", "None", "a")),
    ],
)
def test_labels_with_no_declared_classes(typed, labels, classes):
    found = labels_and_classes(typed)
    assert (found[0].tolist(), found[1]) == (labels, classes)
