"""Small pictures and short texts, by which a person can judge a sample."""

import io
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from layerlens.data.decoding import decode
from layerlens.data.locate import open_data
from layerlens.data.source import Record, Source
from layerlens.data.texts import texts_of
from layerlens.errors import LayerlensError, some
from layerlens.progress import note
from layerlens.trace import BaseTrace, Trace

THUMBNAIL_SIDE, EXCERPT_CHARACTERS = 96, 500


def previews_of(source: Source) -> list[bytes | str]:
    """A PNG of each image, or the start of each text."""
    preview = _thumbnail if source.kind == "images" else _excerpt
    return list(map(preview, source.records(), source.ids))


def _thumbnail(record: Record, sample_id: str) -> bytes:
    image, file = decode(record, sample_id), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def _excerpt(record: Record, _: str) -> str:
    cut = (text if len(text) <= EXCERPT_CHARACTERS else text[:EXCERPT_CHARACTERS] + "…" for text in texts_of(record))
    return "\n".join(cut)


def preview_finder(trace: BaseTrace, data: Sequence[str]) -> Callable[[Trace, np.ndarray], dict[int, bytes | str]]:
    """Looks for a trace's samples in each of `data`, which is opened as `extract` opened it."""
    read_with = trace.provenance.get("read_with", {"text": [] if trace.lengths is not None else None})
    sources = [source for path in data for source in open_data(path, **read_with) if source is not None]
    sources = [source for source in sources if source.kind in ("images", "text")]
    if not sources:
        raise LayerlensError(f"--data supplies pictures and texts, but {data[0]} holds neither.")

    def find(part: Trace, rows: np.ndarray) -> dict[int, bytes | str]:
        found = _find(sources, part, rows) if len(rows) else {}
        if len(found) < len(rows):
            lacking = next(part.ids[row] for row in rows if row not in found)
            note(f"{len(rows) - len(found):,} samples, such as {lacking}, are not in {some(data)}, or have changed.")
        return found

    return find


def _find(sources: Sequence[Source], trace: Trace, rows: np.ndarray) -> dict[int, bytes | str]:
    """The previews of those of the trace's `rows` that are in `sources`.

    A sample is found by its content where the run knows that, and otherwise by its file name.
    """
    by_content = "read_with" in trace.provenance
    found: dict[int, bytes | str] = {}
    # The sources that have the ids come first, so that the others need not be read.
    for source in sorted(sources, key=lambda each: -pd.Index(each.ids).isin(trace.ids[rows]).sum()):
        places = _places_by_name(source, trace.ids[rows].astype(str))
        if by_content:
            contents, named = np.asarray(trace.copies)[rows], np.unique(places[places >= 0])
            # Reading only the samples with the right ids is much faster, if those are all the right ones.
            among = named if np.isin(contents, source.subset(named).fingerprints).all() else np.arange(len(source))
            places = np.append(among, -1)[_places(source.subset(among).fingerprints, contents)]
        distinct, place_of_row = np.unique(places[places >= 0], return_inverse=True)
        previews = previews_of(source.subset(distinct))
        found |= {int(row): previews[at] for row, at in zip(rows[places >= 0], place_of_row, strict=True)}
        rows = rows[places < 0]
    return found


def _places(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` first is among `keys`, or -1."""
    distinct, firsts = np.unique(keys, return_index=True)
    return np.append(firsts, -1)[pd.Index(distinct).get_indexer(wanted)]


def _places_by_name(source: Source, ids: np.ndarray) -> np.ndarray:
    """By the whole id, or by a file name, with or without its suffix, that only one sample has."""
    places = _places(source.ids, ids)
    for part in ("name", "stem") if source.kind == "images" else ():
        names = pd.Index([getattr(PurePosixPath(name), part) for name in source.ids if "#" not in name])
        if len(names) == len(source):
            is_alone = np.append(~names.duplicated(keep=False), False)
            by_name = _places(names.to_numpy(), ids)
            places = np.where((places < 0) & is_alone[by_name], by_name, places)
    return places
