"""Files that have two readings: each gives the right numbers, or is asked about, and the answer then works."""

import gzip
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

import layerlens as ll
from layerlens.analysis.calibration import ece
from layerlens.cli import app
from layerlens.importers import read_trace

N = 300
FILES = np.array([f"img{number}.jpg" for number in range(N)])
SHUFFLED = np.random.default_rng(1).permutation(N)


def model(classes, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=N)
    return 2 * random.normal(size=(N, classes)) + 5 * np.eye(classes)[labels], labels


def per_class(values, prefix="logit_", names=None, **others):
    return pd.DataFrame(values, columns=names).add_prefix(prefix).assign(**others)


def saved(frame, name="a.csv"):
    frame.to_csv(name, index=False)
    return name


def written(name, text, encoding="utf-8"):
    Path(name).write_text(text if isinstance(text, str) else "".join(f"{line}\n" for line in text), encoding)
    return name


def accuracy(trace):
    return np.mean(trace.readings(labelled=True).label_rank[-1] == 0)


def asked(question, files, answer, **options):
    with pytest.raises(ll.LayerlensError, match=question):
        read_trace(files, **options)
    return read_trace(files, **options | answer)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


Z, Y = model(10)
P, RIGHT = softmax(Z, axis=1), np.mean(Z.argmax(axis=1) == Y)
Z2, Y2 = model(2)
P2, RIGHT2 = softmax(Z2, axis=1), np.mean(Z2.argmax(axis=1) == Y2)
Z3, Y3 = model(3)
RIGHT3, NAMES = np.mean(Z3.argmax(axis=1) == Y3), np.array(["dog", "cat", "eel"])


class TestValues:
    @pytest.mark.parametrize("values", [P.round(2), (100 * P).round(), 100 * P], ids=["2", "percent", "exact percent"])
    def test_rounded_probabilities_and_percentages(self, values):
        expected = values.max(axis=1) / values.sum(axis=1)
        by_name = read_trace(saved(per_class(values, "prob_", label=Y)))
        declared = asked("--probabilities", saved(per_class(values, "", label=Y)), {"probabilities": True})
        for trace in (by_name, declared):
            np.testing.assert_allclose(trace.readings().confidence[0], expected, atol=1e-6)

    def test_a_confidence_that_is_the_probability_of_class_1(self):
        file = saved(pd.DataFrame({"label": Y2, "prediction": P2.argmax(axis=1), "confidence": P2[:, 1]}))
        trace = asked("impossible.*--key logits=", file, {"keys": {"logits": "confidence"}, "probabilities": True})
        np.testing.assert_allclose(trace.readings().confidence[0], P2.max(axis=1), atol=1e-6)

    @pytest.mark.parametrize("logits", [[2, -2], [[2], [-2]], np.array([[[2.0], [-2]]])])
    def test_one_logit(self, logits):
        trace = ll.Trace.from_logits(logits, [1, 0], "test")
        assert ll.tables.layers(trace)["ece"].item() == pytest.approx(0.119203, abs=1e-6)

    def test_one_probability_column(self):
        trace = read_trace(saved(pd.DataFrame({"label": Y2, "probability": P2[:, 1]})))
        np.testing.assert_allclose(trace.readings().confidence[0], P2.max(axis=1), atol=1e-6)

    def top_two(self, values, word):
        order = np.argsort(-values, axis=1)[:, :2]
        top = per_class(np.take_along_axis(values, order, axis=1), word, filename=FILES, label=Y)
        return saved(top.join(per_class(order, "index_")))

    def test_top_probabilities(self):
        trace = read_trace(self.top_two(P, "prob_"))
        assert (accuracy(trace), trace.readings().confidence.mean()) == pytest.approx((RIGHT, P.max(axis=1).mean()))

    def test_top_logits_cannot_give_a_confidence(self):
        with pytest.raises(ll.LayerlensError, match="only the top 2"):
            read_trace(self.top_two(Z, "logit_"))

    def test_probabilities_on_the_edge_of_a_bin(self):
        trace = ll.Trace.from_logits([[0.6, 0.4], [0.65, 0.35]], [0, 1], "test", probabilities=True)
        assert ll.tables.layers(trace)["ece"].item() == pytest.approx(0.525)

    def layers_of(self, names, **options):
        frame = pd.concat(per_class(Z, id=range(N), layer=name, label=Y) for name in names)
        return list(read_trace(saved(frame), **options).layers)

    def test_negative_layers(self):
        assert self.layers_of([-3, -2, -1]) == self.layers_of([-1, -3, -2]) == ["-3", "-2", "-1"]

    @pytest.mark.parametrize("binning", ["width", "mass"])
    def test_also_the_votes_of_a_forest(self, binning):
        votes = np.random.default_rng(0).multinomial(15, P) / 15
        trace = ll.Trace.from_logits(votes, Y, "test", probabilities=True)
        expected = ece(votes.max(axis=1), votes.argmax(axis=1) == Y, binning=binning)
        assert ll.tables.layers(trace, binning=binning)["ece"].item() == pytest.approx(expected, abs=1e-6)

    def test_also_layers_that_are_fractions_of_the_depth(self):
        assert self.layers_of([0.25, 0.5, 0.75, 1.0]) == ["0.25", "0.5", "0.75", "1.0"]

    def test_also_layers_that_were_sorted_as_text(self):
        names = ["layer1", "layer2", "layer10", "final"]
        with pytest.raises(ll.LayerlensError, match="--layers"):
            self.layers_of(sorted(names))
        assert self.layers_of(sorted(names), layers=names) == names

    def test_also_layers_that_are_listed_in_another_order(self):
        np.savez("a.npz", early=Z / 2, late=Z, labels=Y)
        trace = read_trace("a.npz", keys={"logits": "late,early"}, layers=["early", "late"])
        np.testing.assert_allclose(trace.logits()[1], Z, rtol=1e-6)

    def test_also_one_broken_row_among_probabilities(self):
        with pytest.raises(ll.LayerlensError, match="are probabilities"):
            ll.Trace.from_logits(np.vstack([P[:-1], P[-1] / 2]), Y)

    def test_also_independent_sigmoids(self):
        file = saved(per_class(1 / (1 + np.exp(-Z)), "score_", label=Y))
        assert accuracy(asked("between 0 and 1.*--logits", file, {"probabilities": False})) == RIGHT

    def test_also_many_classes_that_were_rounded_to_zero(self):
        values = softmax(np.random.default_rng(0).normal(size=(20, 500)) + 6 * np.eye(20, 500), axis=1).round(2)
        trace = ll.Trace.from_logits(values, probabilities=True)
        np.testing.assert_allclose(trace.readings().confidence[0], values.max(axis=1), atol=1e-6)

    def test_also_the_table_of_a_binary_scikit_learn_model(self):
        trace = read_trace(saved(pd.DataFrame({"y_true": Y2, "y_pred": P2.argmax(axis=1), "y_prob": P2[:, 1]})))
        np.testing.assert_allclose(trace.readings().confidence[0], P2.max(axis=1), atol=1e-6)

    def test_also_the_probability_of_the_first_class(self):
        file = saved(pd.DataFrame({"label": Y2, "prob_0": P2[:, 0]}))
        trace = asked(
            "first of the classes", file, {"classes": written("c.txt", ["1", "0"])}, keys={"logits": "prob_0"}
        )
        assert accuracy(trace) == RIGHT2

    def test_also_a_summary_among_the_logits(self):
        assert accuracy(read_trace(saved(per_class(Z, label=Y, logit_max=Z.max(axis=1) + 1)))) == RIGHT

    def test_also_columns_for_each_layer_and_class(self):
        frame = per_class(Z / 2, "logit_0_").join(per_class(Z, "logit_1_", label=Y))
        assert accuracy(asked("--key logits", saved(frame), {"keys": {"logits": "logit_1_*"}})) == RIGHT

    def test_also_what_topk_returns(self):
        np.savez("a.npz", logits=-np.sort(-Z)[:, :5], indices=np.argsort(-Z)[:, :5], labels=Y % 5)
        with pytest.raises(ll.LayerlensError, match="top 5"):
            read_trace("a.npz")

    def test_also_timms_top_class(self):
        file = saved(pd.DataFrame({"filename": FILES, "index": P.argmax(axis=1), "prob": P.max(axis=1), "label": Y}))
        assert accuracy(read_trace(file)) == RIGHT


class TestLabels:
    def test_minus_one_and_one(self):
        signs, predicted = 2 * Y2 - 1, Z2.argmax(axis=1)
        for trace in (
            ll.Trace.from_logits(Z2, signs),
            ll.Trace.from_predictions(predicted, P2.max(axis=1), signs),
            ll.Trace.from_predictions(2 * predicted - 1, P2.max(axis=1), signs),
            read_trace(saved(per_class(Z2, label=signs))),
        ):
            assert (trace.labels.tolist(), accuracy(trace)) == (Y2.tolist(), RIGHT2)

    def test_labels_from_1_without_the_last_class(self):
        logits, labels = model(5)
        np.savez("a.npz", logits=logits[labels < 4], labels=labels[labels < 4] + 1)
        trace = asked("--classes", "a.npz", {"classes": written("c.txt", range(1, 6))})
        assert trace.labels.tolist() == labels[labels < 4].tolist()

    @pytest.mark.parametrize("are_names", [True, False])
    def test_classes_that_are_numbers_in_text_order(self, are_names):
        (logits, labels), names = model(12), np.array(sorted(map(str, range(12))))
        np.save("z.npy", logits)
        files = {"labels": written("y.txt", names[labels] if are_names else labels), "classes": written("c.txt", names)}
        assert read_trace("z.npy", **files).labels.tolist() == labels.tolist()

    @pytest.mark.parametrize(("ours", "theirs"), [("filename", "filename"), ("ids", "image_id"), ("picture", "photo")])
    def test_two_tables_in_different_orders(self, ours, theirs):
        labels = saved(pd.DataFrame({theirs: FILES, "label": Y}).iloc[SHUFFLED], "y.csv")
        assert read_trace(saved(per_class(Z, **{ours: FILES})), labels=labels).labels.tolist() == Y.tolist()

    def test_classes_that_differ_in_case(self):
        file = saved(pd.DataFrame({"label": list("aAbAa"), "prediction": list("aabaa"), "confidence": 0.9}))
        assert accuracy(asked("one class or two", file, {"classes": written("c.txt", list("aAb"))})) == 0.6

    def test_proba_columns(self):
        assert read_trace(saved(per_class(P2, "proba_", label=Y2)), probabilities=True).classes == ("0", "1")

    def test_ids_stay_as_typed(self):
        ids = [f"{number:05}" for number in range(N)]
        assert read_trace(saved(per_class(Z, id=ids, label=Y))).ids.tolist() == ids

    @pytest.mark.parametrize("labels", [np.eye(10)[Y], Y[None]], ids=["one-hot", "a row"])
    def test_other_shapes(self, labels):
        assert ll.Trace.from_logits(Z, labels).labels.tolist() == Y.tolist()

    def test_true_and_false(self):
        assert read_trace(saved(per_class(Z2, label=Y2 == 1))).labels.tolist() == Y2.tolist()

    @pytest.mark.parametrize("mark", ["NA", ""])
    def test_a_missing_label(self, mark):
        labels, expected = [*Y[:5], mark, *Y[6:]], [*Y[:5], -1, *Y[6:]]
        np.save("z.npy", Z)
        assert read_trace("z.npy", labels=written("y.txt", labels)).labels.tolist() == expected
        frame = pd.DataFrame({"label": labels, "prediction": Z.argmax(axis=1), "confidence": 0.5})
        assert read_trace(saved(frame)).labels.tolist() == expected

    @pytest.mark.parametrize("name", ["None", "NA"])
    def test_a_class_named_like_a_missing_value(self, name):
        names = np.array([name, "mild", "severe"])
        frame = pd.DataFrame({"label": names[Y3], "prediction": names[Z3.argmax(axis=1)], "confidence": 0.5})
        for file in (saved(frame), saved(per_class(Z3, names=names, label=names[Y3]), "b.csv")):
            assert (read_trace(file).has_answer.all(), accuracy(read_trace(file))) == (True, RIGHT3)

    @pytest.mark.parametrize(
        ("name", "text"),
        [
            ("c.csv", 'name\ndog\n"cat, tabby"\neel\n'),
            ("c.txt", "class\ndog\ncat, tabby\neel\n"),
            ("c.json", '{"id2label": {"2": "eel", "0": "dog", "1": "cat, tabby"}}'),
            ("c.names", "dog\ncat, tabby\neel\n"),
            ("c.csv", 'dog\n"cat, tabby"\neel\n'),
            ("c.csv", ',0\n0,dog\n1,"cat, tabby"\n2,eel\n'),
            ("c.csv", '0\ndog\n"cat, tabby"\neel\n'),
        ],
    )
    def test_class_files(self, name, text):
        np.savez("a.npz", logits=Z3, labels=Y3)
        assert read_trace("a.npz", classes=written(name, text)).classes == ("dog", "cat, tabby", "eel")

    @pytest.mark.parametrize("index", [True, False])
    def test_an_unnamed_series(self, index):
        np.save("z.npy", Z)
        pd.Series(Y).to_csv("y.csv", index=index)
        assert read_trace("z.npy", labels="y.csv").labels.tolist() == Y.tolist()

    @pytest.mark.parametrize(
        ("name", "text"),
        [
            ("c.csv", "id,name\n3,eel\n1,dog\n2,cat\n"),
            ("c.txt", "2 cat\n1 dog\n3 eel\n"),
            ("c.json", '{"cat": 2, "dog": 1, "eel": 3}'),
        ],
    )
    def test_also_a_class_file_with_its_own_numbers(self, name, text):
        np.savez("a.npz", logits=Z3, labels=Y3 + 1)
        trace = read_trace("a.npz", classes=written(name, text))
        assert (trace.classes, trace.labels.tolist()) == (tuple(NAMES), Y3.tolist())

    def test_also_named_columns_in_another_order_than_the_class_file(self):
        file = saved(per_class(Z3, names=NAMES, label=NAMES[Y3]))
        assert accuracy(read_trace(file, classes=written("c.txt", sorted(NAMES)))) == RIGHT3

    def test_also_a_scale_from_minus_one_to_one(self):
        file = saved(per_class(Z3, label=Y3 - 1))
        assert accuracy(asked("--classes", file, {"classes": written("c.txt", [-1, 0, 1])})) == RIGHT3

    def test_also_a_model_whose_classes_are_in_text_order(self):
        (logits, labels), names = model(12), np.array(sorted(range(12), key=str))
        file = saved(per_class(logits, label=names[labels]))
        assert asked("0, 1, 10, 11", file, {"classes": written("c.txt", names)}).labels.tolist() == labels.tolist()

    def test_also_predictions_that_contradict_the_logits(self):
        file = saved(per_class(Z3[:, ::-1], label=Y3, prediction=Z3.argmax(axis=1)))
        assert accuracy(asked("largest value", file, {"classes": written("c.txt", [2, 1, 0])})) == RIGHT3

    def test_also_paths_here_and_bare_names_there(self):
        labels = saved(pd.DataFrame({"image": [name[:-4] for name in FILES], "label": Y}).iloc[SHUFFLED], "y.csv")
        assert accuracy(read_trace(saved(per_class(Z, path=np.char.add("val/", FILES))), labels=labels)) == RIGHT

    def test_also_two_columns_that_identify_a_row_together(self):
        keys = {"patient": np.arange(N) // 10, "slice": np.arange(N) % 10}
        labels = saved(pd.DataFrame({**keys, "label": Y}).iloc[SHUFFLED], "y.csv")
        assert accuracy(read_trace(saved(per_class(Z, **keys)), labels=labels)) == RIGHT

    def test_also_row_counters_that_disagree_with_file_names(self):
        labels = saved(pd.DataFrame({"id": range(N), "file": FILES[SHUFFLED], "label": Y[SHUFFLED]}), "y.csv")
        file = saved(per_class(Z, id=range(N), file=FILES))
        assert accuracy(asked("two ways", file, {"match": "file"}, labels=labels)) == RIGHT

    def test_also_sentences_that_nearly_identify_a_row(self):
        texts, labels = np.array([f"sentence {row % (N - 1)}" for row in range(N)]), np.array([*Y[:-1], Y[0]])
        side = saved(pd.DataFrame({"sentence": texts, "label": labels}).iloc[SHUFFLED], "y.csv")
        trace = asked("text=sentence", saved(per_class(Z, text=texts)), {"match": "text=sentence"}, labels=side)
        assert trace.labels.tolist() == labels.tolist()

    def test_also_ids_under_two_names_of_which_one_is_lacking(self):
        side = saved(pd.DataFrame({"key": [1, *SHUFFLED[1:] + 1000], "label": Y}).sort_values("key"), "y.csv")
        with pytest.raises(ll.LayerlensError, match="uid=key"):
            read_trace(saved(per_class(Z, uid=SHUFFLED + 1000)), labels=side)

    def test_also_one_label_for_each_patient(self):
        side = saved(pd.DataFrame({"patient": range(30), "label": Y[:30]}), "y.csv")
        trace = read_trace(saved(per_class(Z, patient=SHUFFLED // 10)), labels=side)
        assert trace.labels.tolist() == Y[SHUFFLED // 10].tolist()

    def test_also_a_prediction_that_is_called_label(self):
        file = saved(pd.DataFrame({"label": P2.argmax(axis=1), "probability": P2.max(axis=1)}))
        keys = {"prediction": "label", "confidence": "probability"}
        assert accuracy(asked("prediction=label", file, {"keys": keys}, labels=written("y.txt", Y2))) == RIGHT2

    def test_also_a_class_that_is_named_like_a_header(self):
        np.save("z.npy", Z2)
        names = np.array(["other", "target"])
        assert (
            accuracy(read_trace("z.npy", labels=written("y.txt", names[Y2]), classes=written("c.txt", names))) == RIGHT2
        )

    def test_also_names_that_start_with_a_number(self):
        np.savez("a.npz", logits=Z3, labels=Y3)
        names = ("2 stars", "1 star", "3 stars")
        assert read_trace("a.npz", classes=written("c.txt", names)).classes == names

    def test_also_a_failed_row_among_numbers(self):
        frame = pd.DataFrame({"label": [0, 1, "NA"], "prediction": [0, 1, "NA"], "confidence": 0.9})
        with pytest.raises(ll.LayerlensError, match="no prediction"):
            read_trace(saved(frame))

    def test_also_a_shuffled_index(self):
        np.save("z.npy", Z)
        pd.DataFrame({"label": Y}).iloc[SHUFFLED].to_csv("y.csv")
        assert accuracy(asked("row numbers", "z.npy", {"match": "row=Unnamed: 0"}, labels="y.csv")) == RIGHT

    def test_also_a_file_per_layer_in_different_orders(self):
        frame = per_class(Z, filename=FILES)
        trace = read_trace([saved(frame, "1.csv"), saved(frame.iloc[SHUFFLED], "2.csv")], labels=written("y.txt", Y))
        np.testing.assert_array_equal(*trace.logits())

    def test_also_one_hot_columns(self):
        frame = per_class(Z3, names=NAMES).join(pd.get_dummies(pd.Series(NAMES[Y3]), prefix="label"))
        assert read_trace(saved(frame)).labels.tolist() == Y3.tolist()

    def test_also_columns_with_only_a_classs_name(self):
        frame = per_class(softmax(Z3, axis=1), "", NAMES, id=range(N), label=NAMES[Y3])
        assert accuracy(read_trace(saved(frame))) == RIGHT3

    def test_also_unlabelled_samples_of_two_classes(self):
        labels = np.where(np.arange(N) % 3, Y2, -1)
        assert ll.Trace.from_logits(Z2, labels).labels.tolist() == labels.tolist()

    def test_also_a_labels_list_with_file_names(self):
        labels = written("y.txt", [f"{FILES[row]} {Y[row]}" for row in SHUFFLED])
        assert accuracy(read_trace(saved(per_class(Z, filename=FILES)), labels=labels)) == RIGHT


class TestFormats:
    FRAME = per_class(Z3, names=["café", "thé", "maté"], label=np.array(["café", "thé", "maté"])[Y3])

    @pytest.mark.parametrize(
        ("name", "write"),
        [
            ("a.csv.gz", lambda frame, name: frame.to_csv(name)),
            ("a.jsonl", lambda frame, name: frame.to_json(name, orient="records", lines=True)),
            ("a.csv", lambda frame, name: frame.to_csv(name, sep=";", decimal=",", encoding="cp1252")),
            ("a.txt", lambda frame, name: frame.to_csv(name, sep="\t", encoding="utf-16", index=False)),
        ],
    )
    def test_tables(self, name, write):
        write(self.FRAME, name)
        assert (read_trace(name).classes, accuracy(read_trace(name))) == (("café", "thé", "maté"), RIGHT3)

    def test_a_cell_of_21843_logits(self):
        logits = np.random.default_rng(0).normal(size=(3, 21_843)).astype(np.float32)
        trace = read_trace(saved(pd.DataFrame({"label": [0, 1, 2], "logits": logits.tolist()})))
        np.testing.assert_array_equal(trace.logits()[0], logits)

    def test_also_json_lines_with_an_object_of_probabilities(self):
        rows = zip(NAMES[Y3], softmax(Z3, axis=1).tolist(), strict=True)
        lines = [json.dumps({"label": label, "probs": dict(zip(NAMES, row, strict=True))}) for label, row in rows]
        assert accuracy(read_trace(written("a.jsonl", lines))) == RIGHT3

    def test_also_side_files_from_excel_and_gzip(self):
        np.save("z.npy", Z3)
        Path("y.txt.gz").write_bytes(gzip.compress("\n".join(self.FRAME["label"]).encode("cp1252")))
        classes = written("c.txt", ["café", "thé", "maté"], "utf-16")
        assert accuracy(read_trace("z.npy", labels="y.txt.gz", classes=classes)) == RIGHT3

    def test_also_what_a_transformers_trainer_returns(self):
        np.savez("a.npz", predictions=Z, label_ids=Y)
        assert accuracy(read_trace("a.npz")) == RIGHT

    def test_also_a_row_of_totals(self):
        frame = pd.DataFrame({"id": FILES}).join(per_class(Z, label=Y))
        frame.loc[N] = ["Total", *Z.sum(axis=0), None]
        assert read_trace(saved(frame)).ids.tolist() == FILES.tolist()

    def test_also_a_bare_matrix(self):
        np.savetxt("z.csv", Z, delimiter=",")
        assert accuracy(read_trace("z.csv", labels=written("y.txt", Y))) == RIGHT


class TestMemory:
    COUNT = 5000
    LONG = ("x" * 2000, *(f"n{number}" for number in range(1, COUNT)))

    def peak_megabytes(self, call):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()

    def frame(self, **columns):
        return per_class(np.resize(Z2, (self.COUNT, 2)), **columns)

    def test_one_long_id(self):
        file = saved(self.frame(id=self.LONG, label=0))
        assert self.peak_megabytes(lambda: read_trace(file).save("run")) < 20

    def test_also_in_python(self):
        assert self.peak_megabytes(lambda: ll.Trace.from_logits(self.frame().to_numpy(), ids=self.LONG)) < 20

    def test_also_in_a_labels_file(self):
        labels = saved(pd.DataFrame({"id": self.LONG, "label": 0, "note": self.LONG}), "y.csv")
        assert self.peak_megabytes(lambda: read_trace(saved(self.frame(id=self.LONG[::-1])), labels=labels)) < 20

    def test_also_one_long_class_name(self):
        labels = [self.LONG[0], *["b"] * (self.COUNT - 1)]
        file = saved(pd.DataFrame({"label": labels, "prediction": labels, "confidence": 0.9}))
        assert self.peak_megabytes(lambda: read_trace(file)) < 20


def test_import_says_what_it_understood():
    labels = pd.DataFrame({"image_id": FILES, "class": [None, *NAMES[Y3[1:]]]}).iloc[SHUFFLED]
    file = saved(per_class(softmax(Z3, axis=1), "prob_", NAMES, filename=FILES, seconds=0.5))
    result = CliRunner().invoke(app, ["import", file, "--labels", saved(labels, "y.csv"), "-o", "run"])
    assert result.stdout.splitlines()[:4] == [
        "Read values from prob_dog, prob_cat, prob_eel; ids from filename; labels from class in y.csv. "
        "Not used: seconds.",
        "Values: probabilities, scaled so that each row sums to 1, for the classes dog, cat, eel.",
        "Labels: class names, matched to samples by filename = image_id. Unlabelled: 1 of 300 samples.",
        f"Accuracy of the full model on all labelled samples: {np.mean((Z3.argmax(axis=1) == Y3)[1:]):.1%}.",
    ]


def test_layers_in_a_column_of_another_name_are_pointed_out(capsys):
    stages = [per_class(Z3 * trees, label=Y3, scan=range(N), trees=trees) for trees in (5, 20)]
    read_trace(file := saved(pd.concat(stages)))
    assert "pass --key layers=trees --key ids=scan" in capsys.readouterr().err
    assert read_trace(file, keys={"layers": "trees", "ids": "scan"}).layers == ("5", "20")
    read_trace(saved(per_class(Z3, label=Y3, batch=np.arange(N) // 30, place=np.arange(N) % 30), "batches.csv"))
    assert not capsys.readouterr().err


def test_import_says_first_that_the_accuracy_is_at_chance():
    result = CliRunner().invoke(app, ["import", saved(per_class(Z, label=Y[SHUFFLED])), "-o", "run"])
    assert "chance" in result.stdout.splitlines()[0]


def test_the_costs_of_another_trace(trace):
    assert ll.Trace.from_logits(trace.logits(), trace.labels, cost=trace.costs).costs == trace.costs
