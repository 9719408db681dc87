"""A Trace's outputs, to and from its run folder."""

import zlib
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from layerlens.analysis.parallel import thread_map
from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.errors import LayerlensError
from layerlens.files.access import digest
from layerlens.files.arrays import read_arrays, write_arrays
from layerlens.trace.attachments import Baseline, Posterior, read_excerpts, read_thumbnails, write_thumbnails
from layerlens.trace.blockwise import BlockwiseTrace
from layerlens.trace.folder.logits import Block, open_logits, parts_of, write_logits
from layerlens.trace.folder.manifest import present_manifest
from layerlens.trace.folder.predictions import read_predictions, write_predictions


def write_parts(trace: BlockwiseTrace, folder: Path, known: Readings | None = None, share: slice = slice(None)) -> None:
    """Those of a `share` of the logits' files that `folder` lacks.

    Each is followed by a receipt, with its readings and checksums. Unless the readings are `known`, they are
    computed in the same pass.
    """
    ids = pa.array(trace.ids)

    def write(part: tuple[str, list[Block]]) -> None:
        name, blocks = part
        pieces, checksums = [], []

        def prepare(block: Block, logits: np.ndarray) -> tuple[Block, np.ndarray]:
            rows = block.rows
            pieces.append(known.take(rows) if known else read_softmax(logits, trace.labels[rows]))
            checksums.append(zlib.crc32(np.ascontiguousarray(logits).data))
            return block, logits

        write_logits(folder / name, ids, trace.map_blocks(prepare, blocks, threads=1))
        readings = Readings(*(np.concatenate(column, axis=1) for column in zip(*pieces, strict=True)))
        write_arrays(_receipt(folder / name), readings._asdict() | {"checksums": checksums})

    mine = list(parts_of(trace.blocks).items())[share]
    list(thread_map(write, [part for part in mine if not _is_written(folder / part[0])]))


def _receipt(part: Path) -> Path:
    return part.with_suffix(".safetensors")


def _is_written(part: Path) -> bool:
    return part.exists() and _receipt(part).exists()


def staged_readings(trace: BlockwiseTrace, folder: Path) -> Readings:
    """Those that `write_parts` has computed."""
    readings = Readings.empty(len(trace.layers), len(trace))
    for name, blocks in parts_of(trace.blocks).items():
        receipt = read_arrays(_receipt(folder / name))
        del receipt["checksums"]
        readings.assign(np.s_[:, np.concatenate([block.rows for block in blocks])], Readings(**receipt))
    return readings


def write_outputs(
    trace: BlockwiseTrace, keys: pa.Table, known: Readings | None, folder: Path
) -> tuple[dict[str, Any], str]:
    write_parts(trace, folder, known)
    logits = parts_of(trace.blocks)
    readings = known if known and not logits else staged_readings(trace, folder)
    checksums = {name: read_arrays(_receipt(folder / name))["checksums"].tolist() for name in logits}
    parts = {"logits": list(logits)}
    parts["predictions"] = write_predictions(folder, keys, readings._asdict())
    if trace.posterior:
        trace.posterior().write(folder)
    if trace.thumbnails:
        write_thumbnails(trace.thumbnails(), folder)
    described = {"classes": trace.classes, "raw": trace.raw, "parts": parts, "crcs": checksums}
    described |= {"has_posterior": bool(trace.posterior), "has_thumbnails": bool(trace.thumbnails)}
    return described, digest(sorted(chain(*checksums.values())), trace.labels, readings.prediction, readings.confidence)


def stored_outputs(run: Path, manifest: dict[str, Any], samples: pa.Table, split: np.ndarray) -> dict[str, Any]:
    """The fields of a Trace, each read from disk when it is first used."""

    def readings(name: str) -> Readings:
        if present_manifest(run)["id"] != manifest["id"]:
            raise LayerlensError(f"{run} has changed since it was loaded. Load it again.")
        rows = np.flatnonzero(split == name)
        return Readings(*read_predictions(run, manifest, samples["sample_id"], Readings._fields, rows))

    baseline = [samples[name].to_numpy() for name in samples.column_names if name.startswith("baseline_")]
    return {
        "labels": samples["label"].to_numpy(),
        "classes": tuple(manifest["classes"]),
        "blocks": open_logits(run, manifest, samples["sample_id"], split) if manifest["parts"]["logits"] else (),
        "raw": manifest["raw"],
        "baseline": Baseline(*baseline) if baseline else None,
        "posterior": partial(Posterior.read, run) if manifest["has_posterior"] else None,
        "thumbnails": partial(read_thumbnails, run, manifest) if manifest["has_thumbnails"] else None,
        "excerpts": partial(read_excerpts, run, manifest) if manifest.get("has_excerpts") else None,
        "known_readings": readings,
    }
