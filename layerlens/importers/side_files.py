"""Labels or class names in a file of their own: an array, a table, a JSON list, or one per line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerlens.analysis.inputs import as_array
from layerlens.errors import LayerlensError
from layerlens.files.access import read_json
from layerlens.importers.bundles import NUMPY_SUFFIXES, TORCH_SUFFIXES, read_bundle
from layerlens.importers.columns import as_classes
from layerlens.importers.delimited import SEPARATORS, opened_text
from layerlens.importers.kinds import TEXT_SUFFIXES, suffix_of, table_chunks
from layerlens.importers.roles import ALIASES, ask_for, assign_roles, plain


def read_side_file(file: Path, role: str, keys: Mapping[str, str], ids: Any) -> Any:
    """If the file has ids, and so do the logits, its values come in the order of the logits' `ids`."""
    if file.suffix.lower() == ".json":
        if not isinstance(listed := read_json(file), list):
            raise LayerlensError(f"{file} must hold a list of the {role}, in order.")
        return listed
    if (suffix := suffix_of(file)) in TEXT_SUFFIXES:
        with opened_text(file) as text:
            lines = [line.strip() for line in text.read().strip().splitlines()] or [""]
        if suffix == ".txt" or not set(lines[-1]) & set(SEPARATORS):
            values = pd.Series(
                [line.strip('"') for line in lines[plain(lines[0]) in ALIASES[role] :] if line], dtype=object
            )
            return as_classes(values) if role == "labels" else values.to_numpy(str)
    if suffix in NUMPY_SUFFIXES + TORCH_SUFFIXES:
        content = read_bundle(file)
    else:
        table = pd.concat(list(table_chunks(file, keys)) or [pd.DataFrame()])
        content = {name: as_classes(column) for name, column in table.items()}
    if len(content) == 1:
        return next(iter(content.values()))
    chosen = {key: name for key, name in keys.items() if name in content}
    if role not in (roles := assign_roles(content, chosen, file)):
        raise ask_for(role, content, file)
    found = content[roles[role][0]]
    return as_array(found)[_order(content[roles["ids"][0]], ids, file)] if "ids" in roles else found


def _order(own: Any, ids: Any, file: Path) -> np.ndarray | slice:
    own = as_array(own).reshape(-1)
    if ids is None:
        if own.dtype.kind in "iu" and len(own) and np.ptp(own) == len(own) - 1 and (np.diff(own) != 1).any():
            raise LayerlensError(
                f"The ids in {file} are row numbers in another order, and the logits have no ids to match them by. "
                "Sort the file by them, or remove them if its rows are in the order of the logits already."
            )
        return slice(None)
    index, wanted = pd.Index(own.astype(str)), as_array(ids).reshape(-1).astype(str)
    if index.has_duplicates:
        raise LayerlensError(f"{file} has the id {index[index.duplicated()][0]} more than once. Keep one.")
    if ((rows := index.get_indexer(wanted)) < 0).any():
        raise LayerlensError(f"{file} has no row for sample {wanted[rows.argmin()]}. Give it -1 if it has no label.")
    return rows
