"""Printed tables of single samples."""

from dataclasses import replace

import pandas as pd

from layerlens.figures.catalogue import Tables
from layerlens.figures.paper_tables.register import paper_table
from layerlens.figures.typeset import Column, Printed, printed

SUSPECTS = 20


@paper_table("samples", "The most suspect labels", "suspects")
def suspects(ranked: pd.DataFrame, _: Tables) -> Printed:
    """The samples with the most evidence against their label (score), and the class that the deeper layers suggest."""
    table = printed(
        ranked.head(SUSPECTS),
        sample_id=Column("Sample"),
        split=Column("Split"),
        label=Column("Label"),
        suggested=Column("Suggested"),
        score=Column("Score", ".1f"),
    )
    return replace(table, sample_size=f"The first {len(table.rows)} of {len(ranked):,} labelled samples.")
