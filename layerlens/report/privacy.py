"""The tables without anything of the user's samples, for a report that is to be sent on."""

import pandas as pd

from layerlens.report.results import Tables

# Tables with one of these columns show samples: single ones, or the values of their metadata.
SAMPLE_COLUMNS = {"sample_id", "value"}
# These have a row per sample, but are only drawn as distributions or as nameless lines.
DRAWN_WITHOUT_IDS = {"decisions", "flips", "anytime_samples", "trajectories"}


def shows_samples(name: str, frame: pd.DataFrame) -> bool:
    """A table with ids counts unless it is known to be harmless, so that a new one is left out by default."""
    return name not in DRAWN_WITHOUT_IDS and not SAMPLE_COLUMNS.isdisjoint(frame)


def without_samples(tables: Tables) -> Tables:
    kept = {name: frame for name, frame in tables.items() if not shows_samples(name, frame)}
    for name in DRAWN_WITHOUT_IDS & kept.keys():
        kept[name] = kept[name].assign(sample_id=pd.factorize(kept[name]["sample_id"], sort=True)[0])
    return kept
