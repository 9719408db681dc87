"""The report's list of samples, from the table `samples`."""

from dataclasses import dataclass

import pandas as pd

from layerlens.report.results import Results
from layerlens.report.sample_page import MEANINGS, TITLES
from layerlens.report.wording import percent
from layerlens.tables.measures import has_values
from layerlens.tables.samples import BROWSED
from layerlens.tables.suspects import SORTS, worst_first

HEADINGS = {
    "sample_id": "Id",
    "label": "Label",
    "prediction": "Prediction",
    "confidence": "Confidence",
    "decision_layer": "Settles at layer",
    "split": "Split",
}


@dataclass(frozen=True)
class Cell:
    """`value` orders the cells of a column of numbers."""

    text: str
    value: float | None = None


@dataclass(frozen=True)
class Sample:
    """`ranks` gives its place in each of the lists that it is in."""

    ranks: dict[str, int]
    png: bytes
    text: str
    cells: list[Cell]


@dataclass(frozen=True)
class SampleList:
    """`kinds` has the title and meaning of each list, and `columns` the heading of each of a sample's cells."""

    kinds: dict[str, tuple[str, str]]
    columns: dict[str, str]
    samples: list[Sample]
    command: str

    @property
    def has_previews(self) -> bool:
        return any(sample.png or sample.text for sample in self.samples)


def sample_list(results: Results) -> SampleList | None:
    if (table := results.tables.get("samples")) is None or table.empty:
        return None
    orders = {sort: list(worst_first(table, sort).index[:BROWSED]) for sort in SORTS}
    orders = {sort: order for sort, order in orders.items() if order}
    columns = {name: heading for name, heading in HEADINGS.items() if has_values(table, name)}
    samples = [
        Sample(
            {sort: order.index(place) for sort, order in orders.items() if place in order},
            row["png"],
            row["text"],
            [_cell(row, name) for name in columns],
        )
        for place, row in table.iterrows()
    ]
    kinds = {sort: (TITLES[sort], MEANINGS[sort]) for sort in orders}
    return SampleList(kinds, columns, [sample for sample in samples if sample.ranks], results.command("samples"))


def _cell(row: pd.Series, name: str) -> Cell:
    value = row[name]
    if name == "confidence":
        return Cell(percent(value), float(value))
    if name == "decision_layer":
        return Cell("never", len(row["path_confidence"])) if pd.isna(value) else Cell(f"{value:.0f}", float(value))
    return Cell("" if pd.isna(value) else str(value))
