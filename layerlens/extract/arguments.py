"""`extract`: checks the arguments, prepares the model and the data, and starts the steps."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layerlens.data.batches import without_unreadable
from layerlens.data.corruptions import parse_corruptions
from layerlens.data.images import Preprocessing
from layerlens.data.locate import open_data
from layerlens.data.source import Source
from layerlens.data.splits import limited
from layerlens.data.texts import named_columns
from layerlens.devices import choose_batch_size, choose_device, choose_dtype, describe
from layerlens.errors import LayerlensError, require_choice
from layerlens.extract import bookkeeping
from layerlens.extract.extractor import Extractor, choose_grids
from layerlens.extract.feeds import Feed, FileFeed, LoaderFeed, TextFeed
from layerlens.extract.job import Job
from layerlens.extract.lineup import choose_probe
from layerlens.extract.steps import run_steps
from layerlens.extract.teaching import LABELS, MODEL
from layerlens.heads.probes import PROBES, STRONG
from layerlens.models.adapters import load_model, may_take_text
from layerlens.models.adapters.base import Adapter
from layerlens.models.signature import TokenMask
from layerlens.models.staged import EXAMPLE_SAMPLES, StagedModel
from layerlens.models.tapped import TappedModel
from layerlens.progress import note
from layerlens.ranks import joined
from layerlens.tabular.kept import Kept
from layerlens.trace import RegressionTrace, Trace, load
from layerlens.trace.folder.runs import writing_run


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def extract(
    model: str | Path | nn.Module,
    data: Any,
    output: str | Path,
    *,
    test: Any = None,
    limit: int | None = None,
    probe: str | None = None,
    taps: str | Sequence[str] | None = None,
    weights: str | Path | None = None,
    classes: Sequence[str] | None = None,
    classifier: bool = True,
    fit_to: str | None = None,
    text: str | Sequence[str] = (),
    max_length: int | None = None,
    label: str | None = None,
    target: str | None = None,
    keep: str | Sequence[str] = (),
    group: str | None = None,
    folds: int | None = None,
    previews: bool = True,
    corrupt: str | Sequence[str] = (),
    skip_unreadable: bool = False,
    image_size: int | None = None,
    crop: float | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    interpolation: str | None = None,
    regression: bool = False,
    token_mask: TokenMask | None = None,
    precision: str = "float32",
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Trace | RegressionTrace:
    """Run a model once over data, fit a head on each tap, and write the trace to a run folder.

    Parameters
    ----------
    model : a timm or transformers name, a checkpoint from `train`, "file.py:function", or a module, which is copied.
    data : a path, or a DataLoader, a Dataset or a list of batches.
    output : the run folder.
    test : held-out data of the same kind, halved into `cal` and `test`. By default 30% of `data`.
    limit : take a seeded this many samples from each path.
    probe : "linear" (the default), "paper" or "strong".
    taps : the names of the modules to read, with "pool" for the classifier's input, or "paper".
    weights : a file of weights, for a model given by name.
    classes : the class names, in the order of the model's outputs. For a loader, they name its labels.
    classifier : False ends the trace in a probe, even if the model has as many outputs as the data has classes.
    fit_to : "labels", or "model" for its own classifier's answers. By default it follows the labels and the probe.
    text : the column of a table that holds the text, or two for pairs, if that is not evident.
    max_length : the most tokens of a text that are read. By default as many as the model takes.
    label : the column of a table that holds the classes.
    target : the column of a table that holds a number to regress on.
    keep : columns of a table that become `trace.metadata`.
    group : the column that names each sample's patient, video or the like. Every split keeps a group whole.
    folds : also rank the training samples, by probes that are each fitted on all but one of this many parts of them.
    previews : False keeps no picture or text of any sample in the run.
    corrupt : corruptions to test images under as well, such as "blur:1,2".
    skip_unreadable : leave out images that cannot be decoded.
    image_size, crop, mean, std, interpolation : changes to the model's own preprocessing of image files.
    regression : the loader's answers are numbers, not classes.
    token_mask : a function from a loader's inputs to a mask that is True at real tokens, if none is evident.
    precision : "float32", "bfloat16" or "float16".
    device : "cuda", "cuda:N", "mps" or "cpu". By default the first that works.
    batch_size : for data from a path. By default one that suits the model and the device.
    seed : seeds the splits and the fits.
    overwrite : replace a run that was made with other settings.

    Returns
    -------
    The trace, as `layerlens.load(output)` gives it.
    """
    chosen_device, dtype = choose_device(device), choose_dtype(precision)
    corruptions = parse_corruptions([corrupt] if isinstance(corrupt, str) else corrupt)
    require_choice("probe", probe or "linear", PROBES)
    require_choice("--fit-to", fit_to or LABELS, (LABELS, MODEL))
    image_options: dict[str, Any] = {
        "image_size": image_size,
        "crop": crop,
        "mean": mean,
        "std": std,
        "interpolation": interpolation,
    }
    if test is not None and isinstance(test, str | Path) != isinstance(data, str | Path):
        raise LayerlensError("`data` and `test` must both be paths, or both be loaders.")

    feed: Feed
    kept = Kept.of(keep, group)
    read_with: dict[str, Any] = {"label": label, "keep": list(kept.keep), "group": kept.group}
    if isinstance(data, str | Path):
        _refuse_any("files", regression=regression or None, token_mask=token_mask)
        # Where it can be, the data is opened first: a mistake in it should not wait for a download of weights.
        early = load_model(model, weights) if may_take_text(model) else None
        columns = named_columns(text)
        is_text = bool(columns or max_length or (early and early.takes_text))
        read_with["text"] = columns if is_text else None
        opened = open_data(data, test, target=target, to_fit=True, **read_with)
        sources = [limited(source, limit, seed) for source in opened if source is not None]
        adapter = early or load_model(model, weights)
        feed = _file_feed(Path(data).resolve().name, sources, adapter, max_length, image_options, skip_unreadable)
    else:
        unfitting: dict[str, Any] = {
            "limit": limit,
            "label": label,
            "target": target,
            "text": text or None,
            "max_length": max_length,
            "keep": keep or None,
            "group": group,
        }
        _refuse_any("a loader", batch_size=batch_size, **unfitting, **image_options)
        adapter = load_model(model, weights)
        feed = LoaderFeed(data, test, classes, regression)
    if corruptions and (target or not feed.preprocessing):
        raise LayerlensError("Corruptions are for a classifier on images that layerlens reads itself, from a path.")

    example = feed.example(EXAMPLE_SAMPLES)
    tapped = TappedModel(adapter, example, taps, adapter.signature(example, feed.keywords, token_mask))
    probe = choose_probe(probe, tapped, regression or target is not None)
    staged = StagedModel(tapped.entry, tapped.taps, example, dtype, chosen_device)
    if isinstance(feed, LoaderFeed):
        batch_size = len(example[0])
    job = Job(
        adapter=adapter,
        tapped=tapped,
        extractor=Extractor(staged, tapped.sites, choose_grids(tapped, feed.usual_length) if probe == STRONG else None),
        feed=feed,
        run=Path(output).expanduser(),
        probe=probe,
        fit_to=fit_to,
        classifier=classifier or tapped.has_exits,
        classes=list(classes) if classes is not None and isinstance(feed, FileFeed) else None,
        corruptions=corruptions,
        precision=precision,
        batch_size=choose_batch_size(batch_size, chosen_device, tapped.activation_bytes),
        seed=seed,
        kept=kept,
        folds=folds,
        previews=previews,
        read_with=read_with,
    )
    note(f"{adapter.name}: {tapped.probed} taps, on {describe(chosen_device)}, in batches of {job.batch_size}.")
    if staged.why_whole:
        note(f"The model cannot be cut, so it can be analysed but cannot exit early. Tracing gave: {staged.why_whole}")

    with joined() as ranks:
        with writing_run(job.run, "extract", overwrite) if ranks.leads else nullcontext() as writer:
            if writer:
                bookkeeping.claim(job, writer)
            ranks.wait()
            run_steps(job, ranks, writer)
            if writer:
                bookkeeping.tidy(job)
        ranks.wait()
    return load(job.run)


def _file_feed(
    name: str,
    sources: list[Source],
    adapter: Adapter,
    max_length: int | None,
    image_options: dict[str, Any],
    skip_unreadable: bool,
) -> Feed:
    if sources[0].kind == "text":
        _refuse_any("text files", **image_options)
        return TextFeed(name, sources, adapter.tokenizing(max_length))
    if sources[0].kind == "features":
        return FileFeed(name, sources, None)
    preprocessing = adapter.preprocessing.adjusted(**image_options)
    if preprocessing.std == Preprocessing.std and not image_options["std"]:
        note("Pixels are scaled to 0..1 and not normalised. If the model expects otherwise, give --mean and --std.")
    sources, skipped = without_unreadable(*sources) if skip_unreadable else (sources, [])
    feed = FileFeed(name, sources, preprocessing)
    feed.skipped = skipped
    return feed


def _refuse_any(origin: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise LayerlensError(f"`{name}` does not apply to data from {origin}.")
