import matplotlib
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from samples import synthetic_logits

import layerlens as ll
from layerlens.analysis.policies import POLICIES
from layerlens.figures.style import LOOKS, PLOTS
from layerlens.sets import INTERVAL_METHODS, SET_METHODS

AWKWARD = [r"$\broken{$", "_a<b>", "=1+1", "50% & #", "x"]


@pytest.fixture(scope="module")
def tables():
    trace = ll.Trace.from_logits(*synthetic_logits(classes=5), cost=[1, 2, 3, 4, 5], layers=AWKWARD, classes=AWKWARD)
    layers = ll.tables.layers(trace)
    regression = ll.RegressionTrace(
        ids=trace.ids, split=trace.split, layers=trace.layers, costs=trace.costs, targets=trace.labels * 1.0,
        mean=trace.logits()[..., 0], variance=trace.logits()[..., 1] ** 2, noise=layers["nll"].to_numpy(),
    )  # fmt: skip
    made_here = {
        "training": pd.DataFrame({"epoch": [1, 2], "layer": 0, "train_error": 0.3, "test_error": 0.4}),
        "robustness": layers.assign(corruption="blur", severity=1, accuracy_change=-0.1),
        "compare_policies": ll.tables.compare_policies({AWKWARD[1]: [trace]}),
        "intervals": ll.tables.intervals(regression),
        "certified_classes": ll.tables.certified_classes(trace, ll.plan(trace, accuracy=0.6)),
    }
    return lambda name: made_here[name] if name in made_here else getattr(ll.tables, name)(trace)


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_draws_on_the_given_axes_and_leaves_global_state_alone(tables, name):
    table, plot = PLOTS[name]
    assert getattr(ll.figures, name) is plot
    before, ax = dict(matplotlib.rcParams), Figure().subplots()
    assert plot(tables(table), ax=ax) is ax
    ax.figure.draw_without_rendering()
    assert ax.has_data()
    assert ax.get_xlabel()
    assert (dict(matplotlib.rcParams), pyplot.get_fignums()) == (before, [])


def test_a_plot_makes_its_own_axes(tables):
    ax = ll.figures.reliability(tables("reliability"), layer=3)
    assert ax.get_title("left").startswith(AWKWARD[3])
    pyplot.close(ax.figure)
    with pytest.raises(ll.LayerlensError, match="no row with layer 9"):
        ll.figures.reliability(tables("reliability"), layer=9, ax=Figure().subplots())


def test_every_method_has_a_look():
    assert {*POLICIES, *SET_METHODS, *INTERVAL_METHODS} <= set(LOOKS)


def test_figures_need_current_tables_and_name_what_is_missing(trace, arrays, tmp_path):
    ll.tables.analyze(trace.save(tmp_path), only="calibration")
    (drawn,) = ll.figures.regenerate(tmp_path)
    files = list(drawn.folder.glob("[!.]*"))
    assert len(files) == 2 * len(drawn.figures) + 3 * len(drawn.tables) + len(["report", "index"])
    assert "frontier" in drawn.missing["the table `policies`"]
    ll.Trace.from_logits(arrays[0] * 2, arrays[1]).save(tmp_path, overwrite=True)
    assert not any(file.exists() for file in files)
    with pytest.raises(ll.LayerlensError, match="layerlens analyze"):
        ll.figures.regenerate(tmp_path)
