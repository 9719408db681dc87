"""Printed tables of anytime prediction and of prediction sets."""

import pandas as pd

from layerlens.figures.catalogue import Tables
from layerlens.figures.digits import GAP, SCORE, SHARE
from layerlens.figures.paper_tables.register import ACCURACY, LAYER, paper_table
from layerlens.figures.typeset import Column, Printed, printed


@paper_table("papers", "Anytime prediction", "anytime")
def anytime(methods: pd.DataFrame, _: Tables) -> Printed:
    """Each way of answering at the last layer, where overthinking is the share of samples that it has wrong and an
    earlier exit had right."""
    return printed(
        methods.drop_duplicates("method", keep="last"),
        method=Column("Method"),
        **ACCURACY,
        overthinking=Column("Overthinking", SHARE),
        largest_drop=Column("Mean largest drop", SCORE),
        ece=Column("ECE", GAP),
    )


@paper_table("papers", "Coverage of prediction sets", "sets")
def coverage(methods: pd.DataFrame, _: Tables) -> Printed:
    """How often each method's set holds the true answer (coverage) at the first and last layers, beside the level
    asked for."""
    return printed(
        methods[methods["layer"].isin([0, methods["layer"].max()])],
        method=Column("Method"),
        **LAYER,
        level=Column("Asked", ".1%"),
        coverage=Column("Coverage", SHARE, interval=True),
        size=Column("Size", "#.3g"),
        consistency=Column("Consistency", SHARE),
    )
