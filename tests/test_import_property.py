"""One set of predictions, written in random ways, imports to the same accuracy or is refused."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

import layerlens as ll
from layerlens.importers import read_trace

SAMPLES = 120
WORDS = ["dog", "cat", "crème", "None", "sea lion", "eel, moray", "ant", "Bee", "owl", "yak", "elk", "emu"]
SAVES = {
    ".csv": lambda frame, file, index: frame.to_csv(file, index=index),
    ".excel.csv": lambda frame, file, index: frame.to_csv(file, index=index, sep=";", decimal=",", encoding="cp1252"),
    ".txt": lambda frame, file, index: frame.to_csv(file, index=index, sep="\t", encoding="utf-16"),
    ".csv.gz": lambda frame, file, index: frame.to_csv(file, index=index, encoding="utf-8-sig"),
    ".jsonl": lambda frame, file, index: frame.to_json(file, orient="records", lines=True),
    ".parquet": lambda frame, file, index: frame.to_parquet(file, index=index),
}


@dataclass
class Case:
    """`doubts` are the reasons for which the files have two readings. An ordinary case has none."""

    draw: random.Random
    folder: Path
    options: dict = field(default_factory=dict)
    doubts: list = field(default_factory=list)

    def pick(self, *choices):
        return self.draw.choice(choices)

    def heading(self, *names):
        name = self.pick(*names)
        return self.pick(name, name, name.upper(), name.replace("_", " ").title())

    def save(self, frame, stem):
        suffix = self.pick(*SAVES)
        SAVES[suffix](frame.reset_index(drop=True), self.folder / (stem + suffix), self.pick(True, False))
        return self.folder / (stem + suffix)

    def shuffled(self, frame):
        return frame.sample(frac=1, random_state=self.draw.randrange(1000)) if self.pick(True, False) else frame


def predictions(classes):
    """The top class leads by enough that no rounding makes a tie."""
    generator = np.random.default_rng(classes)
    labels = np.arange(SAMPLES) % classes
    generator.shuffle(labels)
    logits = generator.normal(size=(SAMPLES, classes)) + 2 * np.eye(classes)[labels]
    return logits + np.eye(classes)[logits.argmax(axis=1)], labels


def spelled(case, count):
    """Each class as a label is written, and its name in the model's list."""
    indices = list(range(count))
    spelling = case.pick("indices", "indices", "floats", "words", "words", "from 1", "text order", "binary")
    if spelling == "binary" and count == 2:
        return case.pick([-1, 1], [False, True]), None
    if spelling == "words":
        return case.pick(WORDS[:count], [word.upper() for word in WORDS[:count]]), WORDS[:count]
    if spelling == "from 1":
        return [index + 1 for index in indices], [str(index + 1) for index in indices]
    if spelling == "text order":
        names = sorted(map(str, indices))
        return case.pick(names, indices), names
    return [float(index) for index in indices] if spelling == "floats" else indices, case.pick(None, WORDS[:count])


def values_of(case, logits):
    """The values, a name for them, and the confidences that they stand for."""
    kind = case.pick("logit", "logit", "prob", "prob", "percent", "logprob")
    if kind in ("logit", "logprob"):
        values = (logits if kind == "logit" else log_softmax(logits, axis=1)).round(case.pick(2, 4, 8))
        return values, kind
    values = softmax(logits, axis=1).round(case.pick(2, 3, 8))
    values = (100 * values).round(6) if kind == "percent" else values
    name = case.pick("prob", "proba", "probability", "p", "score")
    if name == "score":
        declare(case)
    return values, name


def declare(case):
    if case.pick(True, False):
        case.options["probabilities"] = True
    else:
        case.doubts.append("probabilities that nothing declares")


def write_classes(case, names):
    form = case.pick("lines", "headed", "series", "list", "id2label", "table")
    file = case.folder / {"lines": "c.txt", "list": "c.json", "id2label": "c.json"}.get(form, "c.csv")
    if form == "lines":
        file.write_text("\n".join(names), case.pick("utf-8", "cp1252", "utf-16"))
    elif form in ("list", "id2label"):
        file.write_text(json.dumps(names if form == "list" else {"id2label": dict(enumerate(names))}))
    elif form == "table":
        file = case.save(case.shuffled(pd.DataFrame({"id": range(len(names)), "name": names})), "c")
    else:
        name = case.heading("name", "class") if form == "headed" else None
        pd.Series(names, name=name).to_csv(file, index=case.pick(True, False))
    case.options["classes"] = file


def write_case(case):
    """Returns the file, and the accuracy and mean confidence that it must give."""
    count = case.pick(2, 3, 5, 12)
    logits, labels = predictions(count)
    spelling, names = spelled(case, count)
    known = np.arange(SAMPLES) % 10 > 0 if case.pick(True, False, False) else np.ones(SAMPLES, bool)
    typed = pd.Series([spelling[label] for label in labels], dtype=object).where(known, None)
    values, word = values_of(case, logits)
    form = case.pick("columns", "columns", "lists", "long", "top", "arrays", "one" if count == 2 else "columns")
    columns = case.pick(None, names) if form in ("columns", "long") else None
    plural = {"logit": "logits", "logprob": "logprobs", "score": "scores"}.get(word, "probs")
    if form == "one" and word != "logprob":
        frame = pd.DataFrame({word: values[:, 1] - values[:, 0] if word == "logit" else values[:, 1]})
    elif form == "top":
        case.options.pop("probabilities", None)
        case.doubts.clear()
        top = [spelling[index] for index in logits.argmax(axis=1)]
        sure = softmax(logits, axis=1).max(axis=1).round(3) * case.pick(1, 100)
        frame = pd.DataFrame({case.heading("prediction", "y_pred"): top, case.heading("confidence", "prob"): sure})
    elif form in ("lists", "arrays", "one"):
        frame = pd.DataFrame({plural: values.tolist()})
    else:
        template = case.pick(f"{word}_{{}}", f"{word}({{}})" if word != "score" else "{}_score")
        frame = pd.DataFrame(values, columns=[template.format(name) for name in columns or range(count)])
    if names and not (columns and case.pick(True, False)):
        if case.draw.random() < 0.9:
            write_classes(case, names)
        else:
            case.doubts.append("no class file")
    elif columns and spelling == list(range(count)) and names != WORDS[:count]:
        write_classes(case, names)  # Nothing else says that the columns' numbers are names.

    ids = case.pick([f"{row:05}" for row in range(SAMPLES)], [f"img{row}.jpg" for row in range(SAMPLES)], None)
    ids = ids or case.pick(list(range(SAMPLES)), [7 * row + 100 for row in range(SAMPLES)])
    has_ids = form == "long" or case.pick(True, True, False)
    if has_ids:
        frame.insert(0, case.heading("id", "sample_id", "filename", "image_id"), ids)
    label = case.heading("label", "y_true", "target", "true_label")
    if form != "arrays" and case.pick(True, False):
        frame = case.shuffled(frame.assign(**{label: typed}))
    elif has_ids:
        side = pd.DataFrame({case.heading("id", "file_name", "image_id"): ids, label: typed})
        frame, case.options["labels"] = case.shuffled(frame), case.save(case.shuffled(side), "y")
    elif case.pick(True, False):
        case.options["labels"] = case.save(pd.DataFrame({label: typed}), "y")
    else:
        case.options["labels"] = case.folder / "y.txt"
        missing = case.pick("NA", "", "-100")
        case.options["labels"].write_text("".join(f"{missing if y is None else y}\n" for y in typed), "utf-8")

    if form == "long":
        layers = case.pick([0, 1], [-2, -1], ["block9", "block10"])
        early = frame.assign(layer=layers[0])
        early[frame.columns[1 : count + 1]] = frame.iloc[::-1, 1 : count + 1].to_numpy()
        frame = case.shuffled(pd.concat([early, frame.assign(layer=layers[1])]))
    if form == "arrays":
        np.savez(file := case.folder / "a.npz", **{name: np.array(frame[name].tolist()) for name in frame})
    else:
        file = case.save(frame, "a")
    return file, np.mean((logits.argmax(axis=1) == labels)[known]), softmax(logits, axis=1).max(axis=1)[known].mean()


def outcome(seed, folder):
    """`read` or `refused`, and whether the case is ordinary. Any other number fails."""
    case = Case(random.Random(seed), folder)
    file, accuracy, confidence = write_case(case)
    try:
        readings = read_trace(file, **case.options).readings(labelled=True)
    except ll.LayerlensError:
        if not case.doubts:
            raise
        return "refused", case.doubts
    assert np.mean(readings.label_rank[-1] == 0) == accuracy
    assert readings.confidence[-1].mean() == pytest.approx(confidence, abs=0.01)
    return "read", case.doubts


@pytest.mark.parametrize("seed", range(200))
def test_the_same_accuracy_or_a_refusal_and_never_for_an_ordinary_file(seed, tmp_path):
    result, doubts = outcome(seed, tmp_path)
    assert result == "read" or doubts
