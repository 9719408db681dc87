"""The tables without anything of the user's samples, for a report that is to be sent on."""

import pandas as pd

from layerlens.report.results import Tables

# Tables with one of these columns show samples: their pictures, text, inputs or metadata values.
SAMPLE_COLUMNS = {"png", "text", "value", "x"}
# These have a row per sample, but are only drawn as distributions or as nameless lines.
DRAWN_WITHOUT_IDS = {"decisions", "flips", "anytime_samples", "trajectories"}


def without_samples(tables: Tables) -> Tables:
    """A table with ids is left out unless it is known to be harmless, and even then loses them."""
    kept = {}
    for name, frame in tables.items():
        if name in DRAWN_WITHOUT_IDS:
            kept[name] = frame.drop(columns="value", errors="ignore").assign(
                sample_id=pd.factorize(frame["sample_id"], sort=True)[0]
            )
        elif not {"sample_id", *SAMPLE_COLUMNS} & set(frame):
            kept[name] = frame
    return kept
