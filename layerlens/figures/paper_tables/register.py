"""The register of printed tables, which gives each its caption and sample size, and the columns that many share."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from layerlens.figures.catalogue import Catalogue, Entry, Tables
from layerlens.figures.digits import SHARE
from layerlens.figures.typeset import Column, Printed
from layerlens.tables.measures import has_values

LAYER = {"layer": Column("Layer", "d"), "name": Column("Name")}
MODEL = {"model": Column("Model"), "runs": Column("Runs", "d")}
SAMPLES = {"samples": Column("Samples", ",d")}
ACCURACY = {"accuracy": Column("Accuracy", SHARE, interval=True)}
AGREEMENT = {"agreement": Column("Agreement", SHARE, interval=True)}


def sample_counts(tables: Tables) -> tuple[int | None, int | None]:
    """How many `test` samples there are, and how many have a label. None where the saved tables do not say."""
    everyone = len(tables["flips"]) if "flips" in tables else None
    measured = next((tables[name] for name in ("layers", "calibration") if name in tables), None)
    if measured is None:
        return everyone, int((tables["flips"]["label"] >= 0).sum()) if everyone else None
    count = int(measured["samples"].iloc[0])
    return (everyone, count) if has_values(measured, "accuracy") or has_values(measured, "ece") else (count, None)


def _sample_size(frame: pd.DataFrame, everyone: int | None, labelled: int | None) -> str:
    if everyone and labelled and labelled < everyone:
        return f"Measured on {everyone:,} test samples, of which {labelled:,} have labels."
    if everyone:
        return f"Measured on {everyone:,} test samples."
    if labelled:
        return f"The test split has {labelled:,} labelled samples."
    if not has_values(frame, "samples"):
        return ""
    sizes = dict.fromkeys(f"{size:,.0f}" for size in (frame["samples"].min(), frame["samples"].max()))
    return f"Each row is measured on {' to '.join(sizes)} test samples."


class PrintedTables(Catalogue):
    def finished(self, name: str, entry: Entry) -> Callable[..., Printed]:
        def make(frame: pd.DataFrame, tables: Tables) -> Printed:
            everyone, labelled = sample_counts(tables)
            if "samples" not in frame:
                frame = frame.assign(samples=labelled or everyone)
            if "labelled" not in frame:
                frame = frame.assign(labelled=labelled)
            table = entry.make(frame, tables)
            size = table.sample_size or _sample_size(frame, everyone, labelled)
            return replace(table, caption=entry.caption, sample_size=size, name=name)

        return make


PRINTED = PrintedTables()
paper_table = PRINTED.entry
