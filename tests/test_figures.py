import re
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from samples import synthetic_logits

import layerlens as ll
from layerlens.analysis.calibrators import CALIBRATORS
from layerlens.analysis.policies import POLICIES
from layerlens.figures import names
from layerlens.figures.catalogue import QUESTIONS
from layerlens.figures.paper_tables import PRINTED
from layerlens.figures.sheets import SHEETS
from layerlens.figures.style import LOOKS, OWN_COLOURS, PLOTS, labelled_artists, looks, styled
from layerlens.sets import INTERVAL_METHODS, SET_METHODS

AWKWARD = [r"$\broken{$", "_a<b>", "=1+1", "50% & #", "x"]


@pytest.fixture(scope="module")
def tables():
    trace = ll.Trace.from_logits(*synthetic_logits(classes=5), cost=[1, 2, 3, 4, 5], layers=AWKWARD, classes=AWKWARD)
    layers, policy = ll.tables.layers(trace), ll.plan(trace, accuracy=0.6)
    regression = ll.RegressionTrace(
        ids=trace.ids, split=trace.split, layers=trace.layers, costs=trace.costs, targets=trace.labels * 1.0,
        mean=trace.logits()[..., 0], variance=trace.logits()[..., 1] ** 2, noise=layers["nll"].to_numpy(),
    )  # fmt: skip
    made = {
        "training": pd.DataFrame({"epoch": [1, 2], "layer": 0, "train_error": 0.3, "test_error": 0.4}),
        "robustness": layers.assign(corruption="blur", severity=1, accuracy_change=-0.1),
        "compare_policies": ll.tables.compare_policies({AWKWARD[1]: [trace]}),
        "intervals": ll.tables.intervals(regression),
        "certified": ll.tables.certified(trace, policy),
        "certified_classes": ll.tables.certified_classes(trace, policy),
    }

    def table(name):
        if name not in made:
            made[name] = getattr(ll.tables, name)(trace, *["class"] * name.endswith("_by"))
        return made[name]

    return table


def drawn(plot, *arguments, **options):
    return plot(*arguments, ax=Figure().subplots(), **options)


def sheet(name, tables):
    ((_, entry, frame),) = [found for found in SHEETS.available(tables, {}) if found[0] == name]
    with styled():
        entry.make(figure := Figure(), frame, tables)
    return figure


def words(drawing):
    return [text.get_text() for text in drawing.findobj(Text) if text.get_text()]


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def lines(ax):
    return {line.get_label(): line for line in labelled_artists(ax)}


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
        drawn(ll.figures.reliability, tables("reliability"), layer=9)


def test_every_method_has_a_look():
    assert {*POLICIES, *SET_METHODS, *INTERVAL_METHODS, *CALIBRATORS} <= set(LOOKS)


def test_every_entry_has_a_question_a_title_and_one_plain_sentence():
    for entry in (*SHEETS.values(), *PRINTED.values()):
        assert (entry.question in QUESTIONS, bool(entry.title)) == (True, True)
        for caption in filter(None, (entry.caption, entry.unlabelled)):
            assert re.fullmatch(r"[A-Z]([^`.]|\.\d)+\.", caption), caption


def test_figures_need_current_tables_and_name_what_is_missing(trace, arrays, tmp_path):
    ll.tables.analyze(trace.save(tmp_path), only="sets")
    (result,) = ll.figures.regenerate(tmp_path)
    files = list(result.folder.glob("[!.]*"))
    assert len(files) == 2 * len(result.figures) + 3 * len(result.tables) + len(["report", "index"])
    assert "frontier" in result.missing["the table `policies`"]
    ll.Trace.from_logits(arrays[0] * 2, arrays[1]).save(tmp_path, overwrite=True)
    assert not any(file.exists() for file in files)
    with pytest.raises(ll.LayerlensError, match="layerlens analyze"):
        ll.figures.regenerate(tmp_path)


@pytest.fixture(scope="module")
def restless():
    """Of ten samples of class 0, five settle at once on it, two at layer 1 on another class, and three never do."""
    paths = np.array([[0, 0, 0, 0]] * 5 + [[0, 1, 1, 1]] * 2 + [[0, 1, 0, 1]] * 3)
    return ll.Trace.from_logits(3.0 * np.eye(2)[paths.T] - 1, np.zeros(10, int), split=["test"] * 10)


def test_samples_that_never_settle_have_their_own_bar(restless):
    layers = ll.tables.decision_layers(restless)
    ax = drawn(ll.figures.settling, layers)
    right, wrong = ([np.ptp(path.vertices[:, 1]) for path in bars.get_paths()] for bars in ax.collections)
    assert ticks(ax.xaxis) == ["L0", "L1", "L2", "never"]
    assert [*right, *wrong, ax.patches[0].get_height()] == pytest.approx([0.5, 0, 0, 0, 0.2, 0, 0.3])
    assert ax.patches[0].get_center()[0] == pytest.approx(ax.get_xticks()[-1])
    for plot in (ll.figures.stable_but_wrong, ll.figures.decision_distribution):
        assert ticks(drawn(plot, layers).xaxis)[-2:] == ["L2", "never"]
    curve = lines(drawn(ll.figures.cumulative_decisions, layers))["for 3 layers (k = 2); 30.0% never do"]
    assert list(curve.get_ydata()) == pytest.approx([0.5, 0.7, 0.7, 0.7])
    ax = drawn(ll.figures.flip_histogram, ll.tables.flips(restless), "first_flip")
    assert (ticks(ax.xaxis), ax.patches[0].get_height()) == (["1", "never"], 0.5)


def test_no_count_stands_above_a_bar_of_percentages(tables):
    assert not drawn(ll.figures.stable_but_wrong, tables("decision_layers")).texts
    assert not drawn(ll.figures.reliability, tables("reliability")).texts


def test_of_many_classes_the_worst_are_shown_and_it_says_so():
    trace = ll.Trace.from_logits(*synthetic_logits(classes=100))
    classes = ll.tables.decision_classes(trace, k=2).set_index("class", drop=False)
    hit = ll.tables.certified_classes(trace, ll.plan(trace, budget=0.6))
    served = ll.tables.exits_by(trace, "class", policy="confidence", threshold=0.3)
    for plot, frame, badness in (
        (ll.figures.decisions_by_class, classes, classes["decision_layer"]),
        (ll.figures.change_by_class, hit, -hit.groupby("class")["change"].first()),
        (ll.figures.exits_by_class, hit, -hit.groupby("class")["change"].first()),
        (ll.figures.exits_by, served, -served.set_index("value")["change"]),
    ):
        ax = drawn(plot, frame)
        shown = [label.split()[0] for label in ticks(ax.yaxis)]
        assert list(badness[shown]) == sorted(badness, reverse=True)[:24]
        assert f"24 of {len(badness)}" in ax.get_title("left")
        assert ax.yaxis_inverted()


def test_examples_have_ids_final_predictions_and_labels_and_no_blank_picture(tables):
    examples = tables("examples").copy()
    picked = examples[examples["kind"].isin(["early-wrong", "late-right"])]
    examples.at[picked.index[0], "png"] = (matplotlib.cbook.get_sample_data("logo2.png")).read()
    axes = sheet("examples", {"examples": examples}).axes
    assert [len(ax.artists) for ax in axes] == [1] + [0] * (len(axes) - 1)
    for ax, (sample_id, rows) in zip(axes, picked.groupby("sample_id", sort=False), strict=True):
        title = ax.get_title("left").splitlines()
        assert (title[0], ax.get_xlabel()) == (f"id {sample_id}", "Layer")
        assert title[-1] == f"ends as {rows['prediction'].iloc[-1]}"
    assert axes[0].get_ylabel() == "Confidence"


def test_suspects_are_counted_by_label_and_suggestion():
    ranked = pd.DataFrame({"label": list("abbab"), "suggested": list("baaab"), "score": [5, 4, 3, 2, 1]})
    ax = drawn(ll.figures.suspect_pairs, ranked)
    assert (ticks(ax.yaxis), [bar.get_width() for bar in ax.patches]) == (["b → a", "a → b"], [2, 1])
    assert "No other class is suggested." in words(drawn(ll.figures.suspect_pairs, ranked.tail(2)))


def test_the_frontier_shows_what_matters_and_the_rest_on_request(tables):
    policies, certified = tables("policies"), tables("certified")
    ax = drawn(ll.figures.frontier, policies, certified=certified, full_model=0.987)
    assert 3 <= len(lines(ax)) <= 4
    assert len({line.get_color() + line.get_linestyle() for line in lines(ax).values()}) == len(lines(ax))
    assert "cut short at one layer" in lines(ax)
    point = certified.iloc[0]
    assert {text.get_text(): text.xy for text in ax.texts} == {
        "full model\n98.7%": (1.0, 0.987),
        f"certified for 60% accuracy\ngets {point.accuracy:.1%} for {point.cost:.0%} of the compute": (
            point.cost,
            point.accuracy,
        ),
    }
    assert len(lines(drawn(ll.figures.frontier, policies, names="all"))) == policies["policy"].nunique()
    assert list(lines(drawn(ll.figures.frontier, policies, names=["entropy"]))) == ["leave at low entropy (entropy)"]
    better = policies.assign(accuracy=policies["accuracy"] + 0.5 * (policies["policy"] == "entropy"))
    assert "leave at low entropy (entropy)" in lines(drawn(ll.figures.frontier, better))
    with pytest.raises(ll.LayerlensError, match="Unknown policy 'entopy'"):
        drawn(ll.figures.frontier, policies, names=["entopy"])


def test_own_methods_join_the_figures_each_in_one_colour_of_its_own(trace, monkeypatch):
    for register, name in ((POLICIES, "margin"), (CALIBRATORS, "halved")):
        monkeypatch.setitem(register, name, None)
        del register[name]
    ll.policy("margin")(lambda seen: seen.margin)
    ll.calibrator("halved")(lambda logits, labels: lambda new: new / 2)
    policies, study = ll.tables.policies(trace), ll.tables.calibration(trace)
    for name, axes in {
        "margin": [drawn(ll.figures.frontier, policies), drawn(ll.figures.target_accuracy, policies)],
        "halved": [drawn(ll.figures.calibrators_by_layer, study)],
    }.items():
        assert {lines(ax)[name].get_color() for ax in axes} == {looks([name])[name]["color"]}
    dots = lines(drawn(ll.figures.exits_by, ll.tables.exits_by(trace, "class")))["margin"]
    assert to_hex(dots.get_facecolor()[0]) == looks(["margin"])["margin"]["color"].lower()
    assert "halved" in ticks(drawn(ll.figures.calibrators, study).yaxis)
    assert "margin" in ticks(drawn(ll.figures.policy_differences, ll.tables.policy_differences(trace)).yaxis)
    assert {style["color"] for style in looks("abcde").values()} == set(OWN_COLOURS)
    assert not set(OWN_COLOURS) & {colour for colour, _ in LOOKS.values()}


def test_intervals_and_the_noise_floor_are_drawn_from_the_table(tables):
    layers = tables("layers")
    interval, floor = drawn(ll.figures.calibration_error, layers).collections
    assert set(interval.get_paths()[0].vertices[:, 1]) == {*layers["ece_low"], *layers["ece_high"]}
    assert set(floor.get_paths()[0].vertices[:, 1]) == {0, *layers["ece_floor"]}
    bins = tables("reliability").query("layer == 4 and count > 0")
    band = drawn(ll.figures.reliability, tables("reliability")).collections[0]
    assert set(band.get_paths()[0].vertices[:, 1]) == {*bins["accuracy_low"], *bins["accuracy_high"]}


def test_long_names_keep_their_start_and_stay_apart():
    layers = ["distilbert.embeddings", *(f"distilbert.transformer.layer.{block}" for block in (0, 10))]
    assert names.short_names(layers) == ["distilbert.embeddings", "distilbert…layer.0", "distilbert…layer.10"]
    for alike in (
        [f"model.language_model.layers.{block}.post_attention_layernorm" for block in range(12)],
        [f"a sentence that goes on for a very long time before it says {word}" for word in ("yes", "no")],
    ):
        shortened = names.short_names(alike)
        assert len(set(shortened)) == len(alike)
        assert all(short[:5] == name[:5] and len(short) < 45 for short, name in zip(shortened, alike, strict=True))


def test_a_hundred_layers_get_few_ticks_and_few_artists():
    layers = ll.tables.decision_layers(ll.Trace.from_logits(*synthetic_logits(layers=120, samples=100)))
    ax = drawn(ll.figures.decision_distribution, layers)
    assert ticks(ax.xaxis) == ["0", "20", "40", "60", "80", "100", "never"]
    assert len(ax.get_children()) < 30


def with_layer_named(tables, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = sheet("agreement", {"layers": tables("layers").assign(name=name)})
        figure.draw_without_rendering()
    return words(figure), [str(warning.message) for warning in caught]


def test_cjk_names_are_drawn_in_an_installed_font(tables):
    if not all(map(names._family_with, "猫고ね")):
        pytest.skip("no CJK font is installed")
    shown, warned = with_layer_named(tables, "猫고ね")
    assert ("猫고ね" in shown, warned) == (True, [])


def test_with_no_font_a_name_is_spelt_out_with_one_warning(tables):
    names._warn_once.cache_clear()
    shown, warned = with_layer_named(tables, "a\U0002fffd")
    assert ("a[U+2FFFD]" in shown, len(warned)) == (True, 1)
    assert "Install a font" in warned[0]
