"""`import`: from one file, or a file per layer, with labels and class names in them or beside them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from layerlens.errors import LayerlensError, some
from layerlens.files.access import digest
from layerlens.files.mapped import spilled
from layerlens.importers import meaning
from layerlens.importers.bundles import BUNDLE_SUFFIXES, bundle_content
from layerlens.importers.class_files import ClassFile, read_class_file
from layerlens.importers.content import Content
from layerlens.importers.joining import find_join
from layerlens.importers.label_files import read_label_file
from layerlens.importers.layer_files import as_layers
from layerlens.importers.ordering import numbered_order
from layerlens.importers.report import Imported
from layerlens.importers.roles import NONE, ask_for
from layerlens.importers.tables import table_content
from layerlens.tabular.kept import Kept
from layerlens.tabular.reading import TABLE_SUFFIXES, is_table
from layerlens.trace import Trace
from layerlens.trace.arrays import as_texts
from layerlens.trace.construction import Fields, logit_fields, prediction_fields, sample_count
from layerlens.trace.labels import LabelHints
from layerlens.trace.outputs import class_count, logit_layers, take_rows
from layerlens.trace.probabilities import tiles, total_of

Files = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Options:
    """What the user says about the files. See `read_trace`."""

    labels: str | Path | None = None
    classes: str | Path | None = None
    keys: Mapping[str, str] = field(default_factory=dict)
    layers: Sequence[str] | None = None
    match: str | None = None
    labels_are: str | None = None
    probabilities: bool | None = None
    raw: bool | None = None
    order: str | None = None
    split: Any = None
    cost: Any = None
    ids: Any = None
    keep: str | Sequence[str] = ()
    group: str | None = None
    seed: int = 0

    @property
    def kept(self) -> Kept:
        return Kept.of(self.keep, self.group)


def read_trace(files: Files, **options: Any) -> Trace:
    """A trace from cached outputs. The logits stay on disk, and are checked when they are saved or analysed.

    Parameters
    ----------
    files : one file, or one per layer.
    labels : a file of labels, or "none" to say that there are none.
    classes : a file of class names, in the order of the logits.
    keys : the key or column for a role, as in {"labels": "truth"}. "none" says that no column has the role.
    layers : the layers' names, in order.
    match : how the rows of `labels` belong to samples: "position", a column of both, or "OUTPUTS=LABELS".
    labels_are : "names" or "indices", for labels that could be either.
    probabilities : True or False, where the names of keys and columns do not tell.
    keep : columns or keys, of the outputs or of `labels`, that become `trace.metadata`.
    group : the one that names each sample's patient, video or the like, and becomes `trace.groups`.
    raw, order, split, cost, ids, seed : as in `Trace.from_logits`.
    """
    return import_files(files, Options(**{name: value for name, value in options.items() if value is not None})).trace


def import_files(files: Files, options: Options) -> Imported:
    """The trace of `read_trace`, with an account of how the files were read."""
    paths = [_existing(file) for file in ([files] if isinstance(files, str | Path) else files)]
    if len(paths) > 1 and (order := numbered_order([str(path) for path in paths])):
        paths = list(map(Path, order))
    each = [_content(path, options) for path in paths]
    content = each[0] if len(each) == 1 else as_layers(each)
    for role in ("order", "split", "cost", "ids"):
        if (given := getattr(options, role)) is not None:
            setattr(content, role, given)
    if options.ids is not None:
        content.identifiers["ids"] = as_texts(options.ids)
    pairing = _attach_labels(content, options)
    _require_kept(content, options)
    fields, values = _fields(content, options)
    fields["provenance"]["imported_from"] = paths[0].name
    chosen = [repr(options), values, fields["layers"], fields["classes"], fields["labels"], fields["split"] == "cal"]
    trace = Trace(**fields, resume_key=digest(_stamp(paths), *chosen))
    sources = content.sources | {
        "metadata": list(options.kept.keep),
        "groups": [options.group] if options.group else [],
    }
    return Imported(
        trace,
        {role: names for role, names in sources.items() if names},
        content.unused + content.unused_rows,
        values,
        pairing,
    )


def _existing(file: str | Path) -> Path:
    path = Path(file).expanduser()
    if not path.exists():
        raise LayerlensError(f"There is no file at {path}.")
    if path.suffix.lower() in (".pkl", ".pickle", ".joblib"):
        raise _unreadable(path)
    return path


def _unreadable(path: Path) -> LayerlensError:
    return LayerlensError(
        f"Cannot import {path}: expected {', '.join(BUNDLE_SUFFIXES + TABLE_SUFFIXES)}. A pickle is never loaded, "
        "since it could run code. Load it yourself, and save it with numpy.savez(file, logits=..., labels=...)."
    )


def _stamp(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """What changes whenever these files do."""
    files = (file for path in paths for file in (path, *sorted(path.rglob("*"))))
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _content(file: Path, options: Options) -> Content:
    # Labels or classes that have a file of their own are not looked for here, and a key for them is about that file.
    keys = dict(options.keys) | {role: NONE for role in ("labels", "classes") if getattr(options, role)}
    if file.suffix.lower() in BUNDLE_SUFFIXES:
        return bundle_content(file, keys, options.kept)
    if not is_table(file):
        raise _unreadable(file)
    declared = _class_file(options, None)
    return table_content(file, keys, options.layers, declared.names if declared else None, options.kept)


def _class_file(options: Options, count: int | None) -> ClassFile | None:
    if options.classes in (None, NONE):
        return None
    return read_class_file(_existing(str(options.classes)), options.keys.get("classes"), count)


def _attach_labels(content: Content, options: Options) -> str | None:
    """Returns how the rows of a labels file were matched to the samples."""
    if options.labels in (None, NONE):
        if content.labels is None and options.labels is None and "labels" not in options.keys and content.unused:
            asked = ask_for("labels", content.unused, content.file)
            raise LayerlensError(f"{asked} If there are none, pass --labels {NONE}.")
        return None
    file, count = _existing(str(options.labels)), _sample_count(content)
    found = read_label_file(file, options.keys.get("labels"), count, options.kept)
    ours = {name: values for name, values in content.identifiers.items() if count in (None, len(values))}
    join = find_join(ours, found.identifiers, found.labels, options.match, file)
    content.labels = found.labels if join is None else found.labels[join.rows]
    content.untyped = found.untyped
    beside = {name: column if join is None else column.iloc[join.rows] for name, column in found.kept.items()}
    content.kept = beside | content.kept
    content.sources["labels"] = [f"{name} in {file.name}" for name in found.sources] or [file.name]
    if join is None:
        return "matched to samples by position"
    content.unused = [name for name in content.unused if name != join.ours]
    return f"matched to samples by {join.ours}" + (f" = {join.theirs}" if join.ours != join.theirs else "")


def _require_kept(content: Content, options: Options) -> None:
    if lacking := [name for name in options.kept.names if name not in content.kept]:
        where = content.file if options.labels in (None, NONE) else f"{content.file} or {options.labels}"
        raise LayerlensError(f"There is no `{lacking[0]}` in {where}. Not yet used: {some(content.unused)}.")


def _sample_count(content: Content) -> int | None:
    """Without the labels. In an array with three axes, the longer of the first two is taken for the samples."""
    if content.ids is not None:
        return sample_count(None, content.ids)
    values, dimensions = (content.confidence, 1) if content.logits is None else (content.logits, 2)
    if isinstance(values, list | tuple) and getattr(values[0], "ndim", 0) == dimensions:
        return len(values[0])
    with suppress(ValueError):
        shape = np.shape(values)
        if len(shape) <= dimensions:
            return shape[0] if shape else None
        return {"layers-first": shape[1], "samples-first": shape[0]}.get(content.order or "", max(shape[:2]))
    return None


def _fields(content: Content, options: Options) -> tuple[Fields, str]:
    """The fields of the trace, and what its values were taken for."""
    about = {"labels": content.labels, "split": content.split, "ids": content.ids, "seed": options.seed}
    about |= {"groups": options.kept.groups(content.kept), "metadata": options.kept.metadata(content.kept)}
    hints = LabelHints(untyped=content.untyped, labels_are=options.labels_are)
    if content.logits is not None:
        return _logit_fields(content, options, hints, about)
    if content.prediction is None:
        raise LayerlensError(
            f"{content.file} has confidences but no predictions. Name them with --key prediction=NAME."
        )
    declared = _class_file(options, None)
    fields = prediction_fields(
        content.prediction,
        content.confidence,
        content.order,
        classes=declared.names if declared else content.classes,
        hints=replace(hints, aliases=declared.aliases if declared else ()),
        layers=options.layers or content.layers,
        cost=content.cost,
        **about,
    )
    return fields, "a prediction and its confidence"


def _logit_fields(content: Content, options: Options, hints: LabelHints, about: Fields) -> tuple[Fields, str]:
    layers = logit_layers(content.logits, sample_count(content.labels, content.ids), content.order)
    kind = meaning.kind_of(content, layers, options.probabilities, options.raw)
    declared = _class_file(options, class_count(layers))
    if declared is None and content.classes is not None:
        declared = ClassFile(as_texts(content.classes).tolist())
    classes, columns = meaning.classes_of(content, declared)
    if columns is not None:
        layers = [spilled(tile[:, columns] for tile in tiles(layer)) for layer in layers]
    hints = replace(hints, aliases=classes.aliases if classes else ())
    own = [] if content.layers is None else as_texts(content.layers).tolist()
    order = list(range(len(layers)))
    if options.layers and len(own) == len(layers) and sorted(options.layers) == sorted(set(own)):
        # The file's own names in another order put the layers in that order. Other names only rename them.
        order = [own.index(name) for name in options.layers]
    fields = logit_fields(
        [layers[at] for at in order],
        probabilities=kind == "probabilities",
        raw=kind == "logits",
        order="layers-first",
        classes=classes.names if classes else None,
        hints=hints,
        layers=options.layers or content.layers,
        cost=content.cost,
        **about,
    )
    last = layers[order[-1]]
    is_binary = last.shape[1] == 1
    if is_binary:
        meaning.require_second_class(content, fields["classes"])
        totals = [total_of(last)] if kind == "probabilities" else None
        last = take_rows([last], totals, np.arange(len(last)))[0]
    if content.prediction is not None:
        meaning.require_same_predictions(content, last, fields["classes"], hints)
    if is_binary:
        return fields, f"the {'logit' if kind == 'logits' else 'probability'} of the second class"
    if kind == "probabilities":
        return fields, f"{'percentages' if total_of(last) == 100 else kind}, scaled so that each row sums to 1"
    return fields, "logits" if fields["raw"] else "log-probabilities"
