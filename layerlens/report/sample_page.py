"""The ranked samples of `layerlens samples`: as lines of text, as a table file, or as a page to look through."""

import re
from base64 import b64encode
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader

from layerlens.errors import LayerlensError
from layerlens.files.access import require_unused_name, write_bytes, write_result
from layerlens.report.text import grid
from layerlens.trace import BaseTrace

SUFFIXES = (".parquet", ".csv", ".html")
TITLES = {
    "suspect": "Suspect labels",
    "hard": "Hard samples",
    "unsure": "Unsure answers",
    "wrong": "Confident mistakes",
}
MEANINGS = {
    "suspect": "First come the labels that the deeper layers believe least. The model may be the one at fault.",
    "hard": "First come the samples for which the fewest layers give the final answer, or are sure of it.",
    "unsure": "First come the samples whose final answer is least confident.",
    "wrong": "These are the wrong final answers, the most confident first.",
}
# A spreadsheet runs a cell that starts like this as a formula, unless it is only a number.
FORMULA = re.compile(r"^(?![-+]?\d+(\.\d+)?$)(?=\s*[=+\-@]|[\t\r])")
LISTED_CHARACTERS = 60


def listing(ranked: pd.DataFrame) -> str:
    """The rows of `tables.samples.ranking`, for a terminal."""
    sort = ranked.attrs["sort"]
    if ranked.empty:
        return f"{TITLES[sort]}: none."
    texts = {"sample_id": "sample", "split": "split", "label": "label"}
    texts |= {"suggested": "suggested"} if sort == "suspect" else {"prediction": "prediction"}
    formats = {name: (heading, "s") for name, heading in texts.items()}
    formats |= {"confidence": ("confidence", ".1%")} if sort != "suspect" else {}
    formats |= {sort: ("score", ".2f"), "text": ("text", "s")}
    shown = ranked.dropna(axis=1, how="all")
    shown = shown.assign(**{n: shown[n].map(_one_line, na_action="ignore") for n in (*texts, "text") if n in shown})
    heading = f"{TITLES[sort]}: the first {len(ranked):,} of {ranked.attrs['ranked']:,}.\n{MEANINGS[sort]}"
    return "\n\n".join([heading, grid(shown, formats), "For a page with each sample's path, add -o samples.html."])


def _one_line(value: object) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return text if len(text) <= LISTED_CHARACTERS else text[: LISTED_CHARACTERS - 3] + "..."


def require_writable(path: Path, overwrite: bool) -> str:
    """Returns the suffix, which decides the format."""
    if path.suffix.lower() not in SUFFIXES:
        raise LayerlensError(f"Cannot tell the format of {path}. End its name in {', '.join(SUFFIXES)}.")
    require_unused_name(path, overwrite)
    return path.suffix.lower()


def write_ranking(ranked: pd.DataFrame, trace: BaseTrace, path: Path) -> None:
    """In the format that the suffix names. A page needs the samples' paths."""
    if path.suffix.lower() == ".html":
        write_bytes(_page(ranked, trace).encode(), path)
    elif path.suffix.lower() == ".csv":
        table = ranked.drop(columns="png", errors="ignore").map(_as_text).rename(columns=_as_text)
        # The mark at the start makes Excel read UTF-8.
        write_bytes(table.to_csv(index=False).encode("utf-8-sig"), path)
    else:
        write_result(ranked, path, overwrite=True)


def _as_text(cell: Any) -> Any:
    return FORMULA.sub("'", cell) if isinstance(cell, str) else cell


@dataclass(frozen=True)
class Step:
    """One layer's answer for a sample. `kind` is `label`, `final` or `other`, after the class that it names."""

    layer: str
    prediction: str
    confidence: float
    kind: str


def _steps(sample: dict[str, Any], layers: list[str]) -> list[Step]:
    kinds = {sample["prediction"]: "final", sample["label"]: "label"}
    path = zip(layers, sample["path_prediction"], sample["path_confidence"], strict=False)
    return [Step(layer, name, confidence, kinds.get(name, "other")) for layer, name, confidence in path]


def _stretches(steps: list[Step]) -> list[tuple[Step, str]]:
    """The first step of each run of equal answers, and the run's layers."""
    runs = [list(run) for _, run in groupby(range(len(steps)), lambda at: steps[at].prediction)]
    return [(steps[run[0]], f"{run[0]}\N{EN DASH}{run[-1]}" if len(run) > 1 else str(run[0])) for run in runs]


def _page(ranked: pd.DataFrame, trace: BaseTrace) -> str:
    sort, layers, cards = ranked.attrs["sort"], ranked.attrs["layers"], []
    for sample in ranked.astype(object).where(ranked.notna(), None).to_dict("records"):
        steps = _steps(sample, layers)
        picture = b64encode(sample.get("png") or b"").decode()
        details = {name: sample[name] for name in ranked.attrs["kept"] if sample[name] is not None}
        cards.append(
            {"sample": sample, "picture": picture, "details": details, "steps": steps, "stretches": _stretches(steps)}
        )
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True)
    return environment.get_template("sample_page.html.jinja").render(
        title=TITLES[sort],
        meaning=MEANINGS[sort],
        sort=sort,
        run=trace.path.resolve().name if trace.path else "",
        total=ranked.attrs["ranked"],
        cards=cards,
        layers=layers,
        has_labels=ranked["label"].notna().any(),
        has_training=(ranked["split"] == "train").any(),
        unseen=sum(not (card["picture"] or card["sample"].get("text")) for card in cards),
    )
