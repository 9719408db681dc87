"""Text files, compressed or not, in the encodings that programs and spreadsheets save."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

import chardet

from layerlens.errors import LayerlensError
from layerlens.files.access import reading

# Among all encodings, a few accents cannot tell Western text from Baltic or Thai.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
BLOCK_BYTES = 1 << 20


def format_suffix(path: Path) -> str:
    """`.csv` for both a.csv and a.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@lru_cache(maxsize=16)
def _encoding_of(path: Path, version: tuple[int, ...]) -> str:
    """Remembered for each `version` of a file, since finding it may take a pass over the whole."""
    with _open_bytes(path) as stream:
        # ASCII is the same in all of them, so it shows nothing.
        while (sample := stream.read(BLOCK_BYTES)) and sample.isascii():
            pass
        sample += stream.readline(BLOCK_BYTES)
    return chardet.detect(sample, include_encodings=ENCODINGS, max_bytes=2 * BLOCK_BYTES)["encoding"] or "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as text, with every kind of line ending read as a newline. Errors name the file."""
    with reading(path), _open_bytes(path) as stream:
        try:
            status = path.stat()
            yield io.TextIOWrapper(stream, _encoding_of(path, (status.st_ino, status.st_size, status.st_ctime_ns)))
        except UnicodeError as error:
            raise LayerlensError(f"{path} is not text in one encoding. Save it as UTF-8.") from error
        except (EOFError, zlib.error) as error:
            raise ValueError(error) from error
