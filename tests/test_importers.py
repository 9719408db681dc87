import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file
from samples import Trap, synthetic_logits
from scipy.special import log_softmax, softmax

import layerlens as ll
from layerlens.importers import read_trace

Z, Y = synthetic_logits(layers=11, samples=20, classes=3)
# Eighths survive every float type and decimal text exactly.
Z = (8 * Z).round() / 8
T, NAMES = torch.from_numpy(Z), np.array(["dog", "cat", "eel"])


def long_frame():
    cells = [(sample, layer) for sample in range(20) for layer in range(11)]
    return pd.DataFrame([{"sample_id": i, "layer": e, "label": Y[i], "logits": Z[e, i].tolist()} for i, e in cells])


def wide_frame():
    frame = long_frame()
    return frame.drop(columns="logits").join(pd.DataFrame(frame["logits"].tolist()).add_prefix("logit_"))


def with_labels_file(write, name):
    return lambda: (np.save("z.npy", Z), write(), (["z.npy"], {"labels": name}))[-1]


def per_layer_files():
    for layer, logits in enumerate(Z):
        np.savez(f"exit{layer}.npz", logits=logits, labels=Y)
    return sorted(Path().glob("exit*")), {}


def named_classes():
    np.savez("a.npz", logits=Z, labels=NAMES[Y])
    Path("classes.txt").write_text("\r\n".join(NAMES) + "\r\n\r\n")
    return ["a.npz"], {"classes": "classes.txt"}


def labels_by_id():
    long_frame().drop(columns="label").to_parquet("a.parquet")
    pd.DataFrame({"id": range(20), "truth": Y}).sample(frac=1, random_state=0).to_csv("y.csv")
    return ["a.parquet"], {"labels": "y.csv", "keys": {"labels": "truth"}}


def sliced_arrow():
    table = pa.Table.from_pandas(pd.concat([long_frame().head(7), long_frame()]), preserve_index=False)
    pq.write_table(table.slice(7), "a.parquet")


FORMS = {
    "a.npz": lambda: np.savez("a.npz", logits=Z, labels=Y),
    "compressed.npz": lambda: np.savez_compressed("compressed.npz", Logits=Z.astype(np.float16), LABELS=Y[:, None]),
    "fortran.npz": lambda: np.savez("fortran.npz", outputs=np.asfortranarray(Z.swapaxes(0, 1)).astype(">f8"), y=Y),
    "layers.npz": lambda: np.savez("layers.npz", targets=Y, **{f"L{e}": Z[e] for e in reversed(range(11))}),
    "dict.pt": lambda: torch.save({"logits": T.bfloat16(), "labels": torch.from_numpy(Y)}, "dict.pt"),
    "list.pt": lambda: torch.save({"logits": list(T.clone().requires_grad_()), "labels": Y.tolist()}, "list.pt"),
    "pair.pt": lambda: torch.save((T, torch.from_numpy(Y)), "pair.pt"),
    "named.pt": lambda: torch.save(
        {"logits": dict(zip("kjihgfedcba", T, strict=True)), "label": Y.tolist()}, "named.pt"
    ),
    "a.safetensors": lambda: save_file(
        {f"layer_{e}": T[e].bfloat16() for e in range(11)} | {"labels": torch.tensor(Y)}, "a.safetensors"
    ),
    "long.parquet": lambda: long_frame().to_parquet("long.parquet"),
    "shuffled.parquet": lambda: long_frame().sample(frac=1, random_state=0).to_parquet("shuffled.parquet"),
    "indexed.parquet": lambda: wide_frame().set_index(["layer", "sample_id"]).to_parquet("indexed.parquet"),
    "columns.parquet": lambda: pd.DataFrame({"label": Y} | {f"exit{e}": list(Z[e]) for e in range(11)}).to_parquet(
        "columns.parquet"
    ),
    "a.parquet": sliced_arrow,
    "folder.parquet": lambda: long_frame().to_parquet("folder.parquet", partition_cols=["layer"]),
    "groups.parquet": lambda: (
        wide_frame().sample(frac=1, random_state=0).to_parquet("groups.parquet", row_group_size=9)
    ),
    "old.pt": lambda: torch.save({"logits": T, "labels": Y.tolist()}, "old.pt", _use_new_zipfile_serialization=False),
    "permuted.pth": lambda: torch.save({"logits": T.half().transpose(0, 1), "labels": Y.tolist()}, "permuted.pth"),
    "lists.csv": lambda: long_frame().to_csv("lists.csv"),
    "wide.csv": lambda: wide_frame().to_csv("wide.csv", index=False),
    "german.csv": lambda: (
        wide_frame().rename(columns=str.upper).to_csv("german.csv", sep=";", decimal=",", encoding="utf-8-sig")
    ),
    "wide.tsv": lambda: (
        wide_frame().assign(layer=lambda f: "L" + f["layer"].astype(str)).iloc[::-1, ::-1].to_csv("wide.tsv", sep="\t")
    ),
    "from1.csv": lambda: (
        wide_frame()
        .assign(label=lambda f: f["label"] + 1)
        .rename(columns={f"logit_{k}": f"logit{k + 1}" for k in range(3)})
        .to_csv("from1.csv")
    ),
    "names.csv": lambda: (
        wide_frame()
        .assign(label=lambda f: NAMES[f["label"]])
        .rename(columns={f"logit_{k}": f"logit_{NAMES[k]}" for k in range(3)})
        .to_csv("names.csv")
    ),
    "npy labels": with_labels_file(lambda: np.save("y.npy", Y), "y.npy"),
    "text labels": with_labels_file(lambda: np.savetxt("y.txt", Y), "y.txt"),
    "csv labels": with_labels_file(lambda: pd.DataFrame({"Label": Y}).to_csv("y.csv"), "y.csv"),
    "bare csv labels": with_labels_file(lambda: pd.DataFrame({"label": Y}).to_csv("y.csv", index=False), "y.csv"),
    "json labels": with_labels_file(lambda: Path("y.json").write_text(json.dumps(Y.tolist())), "y.json"),
    "labels by id": labels_by_id,
    "a file per layer": per_layer_files,
    "class names": named_classes,
    "own keys": lambda: (
        np.savez("k.npz", out=Z, extra=Z, truth=Y) or (["k.npz"], {"keys": {"logits": "out", "labels": "Truth"}})
    ),
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("in_chunks", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_trace(form, in_chunks, monkeypatch):
    if in_chunks:
        for module in ("files.tensors", "importers.long_tables", "tabular.parquet"):
            monkeypatch.setattr(f"layerlens.{module}.CHUNK_VALUES", 50)
        monkeypatch.setattr("layerlens.tabular.delimited.MAX_CHUNK_BYTES", 500)
        monkeypatch.setattr("layerlens.files.mapped.WINDOW_BYTES", 100)
    files, options = FORMS[form]() or ([form], {})
    trace = read_trace(files, **options).save("run")
    order = np.argsort(trace.ids)
    np.testing.assert_array_equal(trace.logits()[:, order], Z)
    assert (trace.labels[order].tolist(), trace.split[order].tolist()) == (
        Y.tolist(),
        ll.Trace.from_logits(Z, Y).split.tolist(),
    )


@pytest.mark.parametrize(
    ("values", "options"),
    [(softmax(Z, axis=2), {"probabilities": True}), (log_softmax(Z, axis=2).round(1), {"raw": False})],
)
def test_declared_probabilities_and_their_logs(values, options):
    np.savez("a.npz", logits=values, labels=Y)
    trace = read_trace("a.npz", **options)
    assert not trace.raw
    np.testing.assert_allclose(trace.readings().confidence, softmax(Z, axis=2).max(axis=2), atol=0.03)


def test_shuffled_labels_are_refused_if_the_logits_have_no_ids_to_match():
    labels_by_id()
    np.save("z.npy", Z)
    with pytest.raises(ll.LayerlensError, match="row numbers in another order"):
        read_trace("z.npy", labels="y.csv", keys={"labels": "truth"})


def test_names_match_in_any_case_and_however_they_are_encoded():
    rows = ["0,ice\N{NO-BREAK SPACE}bear,CAL,1,2", "1,ice\N{NO-BREAK SPACE}bear,cal,3,2"]
    rows = [f"a,{row}" for row in rows] + [f"b,{layer},Ka\N{COMBINING DIAERESIS}fer,test,1,2" for layer in (0, 1)]
    Path("a.csv").write_text("\n".join(["id,layer,label,split,logit_käfer,logit_Ice bear", *rows]), "utf-8")
    trace = read_trace("a.csv")
    assert (trace.labels.tolist(), trace.split.tolist()) == ([1, 0], ["cal", "test"])


def test_one_layer_with_no_labels():
    np.save("z.npy", Z[0])
    trace = read_trace("z.npy")
    assert (len(trace.layers), trace.has_answer.any(), len(ll.tables.flips(trace))) == (1, False, 10)


CLEAN = "true_label,pred_label,confidence\n0,0,0.9\n1,0,0.625\n2,2,0.75\n1,1,1\n"
SAVED = {
    "as it is": CLEAN,
    "a title, empty rows and CRLF": "Results, May\r\n\r\n" + CLEAN.replace("\n", "\r\n,,\r\n\r\n"),
    "a separator hint": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "padded and quoted": '"True Label" , "Pred Label","CONFIDENCE",\n'.replace('" ,', '",')
    + CLEAN.partition("\n")[2].replace(",", ", ").replace("\n", ",\n"),
    "percentages": "label|prediction|confidence\n0|0|90%\n1|0|62.5 %\n2|2|75%\n1|1|100%",
    "names": "label,prediction,confidence\nant,ant,0.9\nbee,ant,0.625\ncat,cat,0.75\nbee,bee,1\n",
    "whole floats and a repeated header": CLEAN.replace("\n2,2", "\ntrue_label,pred_label,confidence\n2.0,2.0"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_as_it_is_really_saved(form):
    Path("a.csv").write_bytes(SAVED[form].encode())
    rows = read_trace("a.csv").predictions()[["label", "prediction", "confidence"]]
    assert rows.to_numpy().tolist() == [[0, 0, 0.9], [1, 0, 0.625], [2, 2, 0.75], [1, 1, 1]]


def test_predictions_alone_give_every_table_that_needs_no_logits():
    logits, labels = synthetic_logits(samples=4000)
    whole = ll.Trace.from_logits(logits, labels)
    readings = whole.readings()
    trace = ll.Trace.from_predictions(readings.prediction, readings.confidence, labels).save("run")
    analysis = ll.tables.analyze(trace)
    assert analysis.tables["layers"]["ece"].tolist() == ll.tables.layers(whole)["ece"].tolist()
    assert analysis.tables["layers"][["nll", "top5", "temperature"]].isna().all(axis=None)
    assert (
        analysis.tables["policies"].query("policy == 'pcee'")["cost"].tolist()
        == ll.tables.policies(whole, policy="pcee")["cost"].tolist()
    )
    assert all("needs logits" in analysis.left_out[part] for part in ("entropy", "anytime", "sets"))
    assert "certified" in set(analysis.tables["targets"]["policy"])
    assert "reliability" in ll.figures.regenerate("run", formats=["png"])[0].figures


def text(content, encoding="utf-8"):
    return lambda: Path("a.csv").write_text(content, encoding)


def damaged_npz():
    np.savez("a.npz", logits=Z, labels=Y)
    content = bytearray(Path("a.npz").read_bytes())
    content[900] ^= 1
    Path("a.npz").write_bytes(content)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: Path("a.pkl").write_bytes(pickle.dumps(Trap())), "numpy.savez"),
        (lambda: np.savez("a.npz", logits=np.array([Trap()]), labels=[0]), "Python objects"),
        (lambda: torch.save({"logits": Trap()}, "a.pt"), "would run code"),
        (lambda: np.savez("a.npz", logits=Z, truth=Y), "--key labels=NAME"),
        (lambda: np.savez("a.npz", val_logits=Z[0], test_logits=Z[1], labels=Y), "--key logits=NAME"),
        (lambda: np.savez("a.npz", logits=Z, labels=Y, targets=Y), "labels or targets"),
        (lambda: np.savez("a.npz", logits=Z[:, :11], labels=Y[:11]), "--order"),
        (lambda: np.save("a.npy", Z.swapaxes(0, 1)), "--order"),
        (lambda: np.savez("a.npz", logits=Z, labels=NAMES[Y]), "--classes"),
        (damaged_npz, "damaged"),
        (lambda: np.savez("a.npz", logits=np.where(Z.max() == Z, np.nan, Z), labels=Y), r"sample \d+ at layer L\d+"),
        (lambda: long_frame().head(0).to_parquet("a.parquet"), "no rows"),
        (lambda: pd.DataFrame({"logits": [[1.0, 2], [1, 2, 3]]}).to_parquet("a.parquet"), "all of one length"),
        (lambda: long_frame().drop(index=13).to_parquet("a.parquet"), "0 rows for sample 1 at layer 2"),
        (lambda: long_frame().drop(columns="sample_id").to_parquet("a.parquet"), "needs sample ids"),
        (lambda: long_frame().assign(label=np.arange(220) % 3).to_parquet("a.parquet"), "sample 0 disagree.*labels"),
        (
            lambda: long_frame().assign(layer=list("abcdefghijk") * 20).sample(frac=1).to_parquet("a.parquet"),
            "--layers",
        ),
        (text(CLEAN + "Mean,,0.8\n"), "both be numbers|no prediction"),
        (text(CLEAN.replace("0.625", "n/a")), "Line 3 .* 'n/a' in `confidence`"),
        (text(CLEAN.replace("0.625", "0,625")), "Line 3 .* 4 values"),
        (text(CLEAN.replace("0.625", "62.5")), "between 0 and 1"),
        (text(""), "no rows"),
        (text("a,b\n1,2\n"), "--key logits=NAME"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(write, message):
    write()
    with pytest.raises(ll.LayerlensError, match=message):
        read_trace(list(Path().iterdir())).save("run")


def test_one_samples_label_may_be_typed_in_either_case(tmp_path):
    frame = long_frame().assign(label=lambda rows: NAMES[rows["label"]])
    frame.loc[::3, "label"] = frame["label"].str.upper()
    frame.to_csv(tmp_path / "a.csv")
    (tmp_path / "names.txt").write_text("\n".join(NAMES))
    np.testing.assert_array_equal(read_trace(tmp_path / "a.csv", classes=tmp_path / "names.txt").labels, Y)


def test_parquet_needs_neither_narrow_columns_nor_wide_ones(tmp_path):
    pd.DataFrame({"logits": list(Z[0])}).to_parquet(tmp_path / "wide.parquet")
    np.testing.assert_array_equal(read_trace(tmp_path / "wide.parquet").logits()[0], Z[0])
    pd.DataFrame({"label": Y, "prediction": Y, "confidence": "0.5"}).to_parquet(tmp_path / "narrow.parquet")
    np.testing.assert_array_equal(read_trace(tmp_path / "narrow.parquet").labels, Y)
