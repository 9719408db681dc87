"""docs/tables.md defines every column of every table, and none that is not there."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from samples import synthetic_logits

import layerlens as ll
from layerlens.tables.comparison import COMPARISONS
from layerlens.tables.registry import TABLES
from layerlens.tables.saving import save_policy
from layerlens.trace.attachments import Baseline

PAGE = (Path(__file__).parents[1] / "docs" / "tables.md").read_text()
COMMON = "Columns of many tables"


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGE, re.MULTILINE | re.DOTALL)[1]


def listed_in(text):
    """The names in the first cell of each row. A ± stands for an interval's two ends."""
    cells = " ".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
    ends = {name + end for name in re.findall(r"`(\w+)` ±", cells) for end in ("_low", "_high")}
    return set(re.findall(r"`(\w+)`", cells)) | ends


def defined_for(table):
    text = section(f"`{table}`")
    return listed_in(text).union(*map(defined_for, re.findall(r"has the columns of `(\w+)`", text)))


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    """Of each table, on a run that has everything, and on a regression."""
    folder, (logits, labels) = tmp_path_factory.mktemp("runs"), synthetic_logits(4, 400, 3)
    bare = ll.Trace.from_logits(logits, labels, cost=[1, 2, 3, 4])
    history = dict.fromkeys(("epoch", "layer", "train_loss", "train_error", "test_error", "seconds"), 1)
    own = Baseline(bare.readings().prediction[-1], bare.readings().confidence[-1])
    trace = replace(bare, baseline=own, provenance={"history": [history], "shapes": [[3]] * 4}).save(folder / "large")
    corruption = {"corruption": {"kind": "noise", "severity": 1}, "clean_trace": trace.id}
    replace(bare, provenance=corruption).save(trace.path / "corrupted" / "noise1")
    save_policy(ll.plan(trace, accuracy=0.5), trace)
    small = ll.Trace.from_logits(logits[:2], labels, cost=[1, 2]).save(folder / "small")
    shared = {name: getattr(bare, name) for name in ("ids", "split", "layers", "costs")}
    mean = logits[..., 0].astype(float)
    regression = ll.RegressionTrace(**shared, targets=mean[0], mean=mean, variance=mean**2, noise=np.ones(4))
    analyses = [ll.tables.analyze(trace, by="class"), ll.tables.compare([small, trace])]
    analyses.append(ll.tables.analyze(regression.save(folder / "regression")))
    found = {"exits": set(ll.tables.exits(trace, by="class"))}
    for analysis in analyses:
        for name, frame in analysis.tables.items():
            found[name] = found.get(name, set()) | set(frame)
    return found


@pytest.mark.parametrize("table", [*TABLES, *COMPARISONS])
def test_the_page_defines_each_column_and_no_other(columns, table):
    real = {name.removesuffix("_sd") for name in columns[table]} if table in COMPARISONS else columns[table]
    assert real - defined_for(table) - listed_in(section(COMMON)) == set()
    assert listed_in(section(f"`{table}`")) - real == set()


def test_each_table_is_listed_under_its_group():
    for name, table in TABLES.items():
        assert f"`{name}`" in re.search(rf"^\| \[`{table.group}`\].*\|(.*)\|$", PAGE, re.MULTILINE)[1]
