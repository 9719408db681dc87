"""`extract`: checks the arguments, prepares the model and the data, and starts the job."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from layerlens.data.batches import without_unreadable
from layerlens.data.corruptions import parse_corruptions
from layerlens.data.images import Preprocessing
from layerlens.data.loaders import TokenMask
from layerlens.data.locate import open_data
from layerlens.data.splits import limited
from layerlens.devices import choose_batch_size, choose_device, choose_dtype, describe
from layerlens.errors import LayerlensError, require_choice
from layerlens.extract.extractor import Extractor
from layerlens.extract.feeds import FileFeed, LoaderFeed
from layerlens.extract.fitting import choose_probe
from layerlens.extract.grids import choose_grids
from layerlens.extract.job import Job
from layerlens.heads.probes import PROBES, STRONG
from layerlens.models.loading import load_model
from layerlens.models.tapped import TappedModel
from layerlens.progress import note
from layerlens.ranks import joined
from layerlens.trace import RegressionTrace, Trace, load
from layerlens.trace.folder.runs import writing_run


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
    label: str | None = None,
    target: str | None = None,
    corrupt: str | Sequence[str] = (),
    skip_unreadable: bool = False,
    image_size: int | None = None,
    crop: float | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    classes: Sequence[str] | None = None,
    regression: bool = False,
    token_mask: TokenMask | None = None,
    precision: str = "float32",
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Trace | RegressionTrace:
    """Run `model` once over `data`, fit a head on each tap, and write the trace to the folder `output`.

    `data` and `test` are paths, or else DataLoaders, Datasets or lists of batches; `classes`, `regression`
    and `token_mask` describe the latter. The other options are those of `layerlens extract`.
    """
    chosen_device, dtype = choose_device(device), choose_dtype(precision)
    corruptions = parse_corruptions([corrupt] if isinstance(corrupt, str) else corrupt)
    require_choice("probe", probe or "linear", PROBES)
    from_files = isinstance(data, str | Path)
    misplaced: dict[str, Any] = {"classes": classes, "regression": regression or None, "token_mask": token_mask}
    if not from_files:
        misplaced = {"limit": limit, "label": label, "target": target, "image_size": image_size, "crop": crop}
        misplaced |= {"mean": mean, "std": std, "batch_size": batch_size}
    if given := [name for name, value in misplaced.items() if value is not None]:
        raise LayerlensError(f"`{given[0]}` does not apply to data from {'files' if from_files else 'a loader'}.")
    if test is not None and isinstance(test, str | Path) != from_files:
        raise LayerlensError("`data` and `test` must both be paths, or both be loaders.")

    # The data is opened first: a mistake in it should not wait for a download of weights.
    sources = open_data(data, test, label=label, target=target) if from_files else None
    if corruptions and (target or not sources or sources[0].kind != "images"):
        raise LayerlensError("Corruptions are for a classifier on images that layerlens reads itself, from a path.")
    loaded = load_model(model, weights)
    loaded = replace(loaded, preprocessing=adjusted(loaded.preprocessing, image_size, crop, mean, std))
    feed: FileFeed | LoaderFeed
    skipped: dict[str, Any] = {}
    if sources:
        main, held_out = (source and limited(source, limit, seed) for source in sources)
        if skip_unreadable:
            (main, held_out), skipped["skipped"] = without_unreadable(main, held_out)
        assert main is not None
        feed = FileFeed(main, held_out, loaded.preprocessing, chosen_device)
    else:
        feed = LoaderFeed(data, test, classes, regression, chosen_device)

    tapped = TappedModel(loaded.module, feed.example(3), taps, feed.keywords)
    probe = choose_probe(probe, tapped, regression or target is not None)
    grids = choose_grids(tapped) if probe == STRONG else None
    extractor = Extractor(tapped, dtype, token_mask or feed.token_mask(loaded.module), grids)
    batch_size = choose_batch_size(batch_size, chosen_device, tapped.activation_bytes)
    batch_size = batch_size if sources else len(feed.example(batch_size)[0])
    about = {"data": Path(data).resolve().name if from_files else type(getattr(data, "dataset", data)).__name__}
    run = Path(output).expanduser()
    job = Job(loaded, feed, extractor, run, probe, precision, batch_size, seed, about | skipped)
    note(f"{loaded.name}: {len(tapped.taps)} layers, on {describe(chosen_device)}, in batches of {batch_size}.")
    if sources and sources[0].kind == "images" and loaded.preprocessing.std == Preprocessing.std and not std:
        note("Pixels are scaled to 0..1 and not normalised. If the model expects otherwise, give --mean and --std.")
    with joined(chosen_device) as ranks:
        with writing_run(run, "extract", overwrite) if ranks.leads else nullcontext() as writer:
            job.finish(writer, ranks, corruptions)
        ranks.wait()
    return load(run)


def adjusted(
    preprocessing: Preprocessing,
    image_size: int | None = None,
    crop: float | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Preprocessing:
    """The model's own preprocessing, with the user's changes. One mean or sd means grey images."""
    positive = [value for value in (image_size, crop, *(std or ())) if value is not None]
    if min(positive, default=1) <= 0 or (crop or 1) > 1 or not {len(mean or [0]), len(std or [0])} <= {1, 3}:
        raise LayerlensError(
            "--image-size and --std must be above 0, --crop at most 1, and --mean and --std one number or three."
        )
    channels = preprocessing.input_size[0] if preprocessing.input_size else len(mean or std or "RGB")
    changes: dict[str, Any] = {
        "input_size": image_size and (channels, image_size, image_size),
        "crop_pct": crop,
        "mean": mean and (tuple(mean) * 3)[:3],
        "std": std and (tuple(std) * 3)[:3],
    }
    return replace(preprocessing, **{name: value for name, value in changes.items() if value})
