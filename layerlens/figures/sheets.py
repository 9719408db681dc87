"""The figures that `layerlens figures` writes: plots laid out on a page. A new one is one function here."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerlens.figures import anytime_prediction, calibration, exit_policies, samples, timeline
from layerlens.figures.catalogue import Catalogue, Tables
from layerlens.figures.style import short, spread

SHEETS = Catalogue()
sheet = SHEETS.entry


def panels(
    figure: Figure, count: int, columns: int = 3, size: tuple[float, float] = (3.7, 3.1), **shared: Any
) -> list[Axes]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure.set_size_inches(size[0] * columns, size[1] * rows)
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel().tolist()
    for unused in axes[count:]:
        unused.remove()
    return axes[:count]


def _each(
    figure: Figure, draw: Callable[..., Axes], frame: pd.DataFrame, variants: Sequence[Any], **layout: Any
) -> list[Axes]:
    """One panel per variant of a plot, with the legend in the first only."""
    axes = panels(figure, len(variants), **layout)
    for ax, variant in zip(axes, variants, strict=True):
        legend = draw(frame, variant, ax=ax).get_legend()
        if legend and ax is not axes[0]:
            legend.remove()
    return axes


def _wide(figure: Figure) -> Axes:
    return panels(figure, 1, size=(6.6, 3.7))[0]


def _shared_legend(figure: Figure, ax: Axes) -> None:
    handles, labels = ax.get_legend_handles_labels()
    if legend := ax.get_legend():
        legend.remove()
    # About 14 characters fit in an inch, and a handle is as wide as 7.
    in_one_row = sum(len(label) + 7 for label in labels) <= 14 * figure.get_figwidth()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels) if in_one_row else 1)
    figure.set_figheight(figure.get_figheight() + (0 if in_one_row else 0.17 * len(labels)))


@sheet("decisions", "Accuracy at each layer", "layers", "accuracy")
def accuracy(figure: Figure, layers: pd.DataFrame, tables: Tables) -> None:
    """How often each layer's prediction is right, beside its mean confidence."""
    own = tables["baseline"]["accuracy"].iloc[0] if "baseline" in tables else None
    calibration.accuracy(layers, baseline=own, ax=figure.subplots())


@sheet("decisions", "Agreement with the full model", "layers", "agreement")
def agreement(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """The share of samples for which each layer predicts what the full model does."""
    calibration.agreement(layers, ax=figure.subplots())


@sheet("papers", "Temperature scaling", "layers", "ece")
def temperature_scaling(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """Calibration error and log loss at each layer, before and after its logits are divided by one number that is
    fitted on the calibration split."""
    _each(figure, calibration.scaling, layers, ("ece", "nll"), size=(4.4, 3.1))


@sheet("papers", "Reliability diagrams, layer by layer", "reliability")
def reliability(figure: Figure, bins: pd.DataFrame, _: Tables) -> None:
    """Accuracy against confidence at each layer, which is on the diagonal where the layer is calibrated."""
    layers = spread(bins["layer"].nunique(), 12)
    axes = _each(figure, calibration.reliability, bins, layers, columns=4, size=(2.35, 2.35), sharex=True, sharey=True)
    for position, ax in enumerate(axes):
        ax.set(xlabel="Confidence" * (position >= len(axes) - 4), ylabel="Accuracy" * (position % 4 == 0))
        ax.tick_params(labelbottom=position >= len(axes) - 4)
    _shared_legend(figure, axes[0])


@sheet(
    "decisions",
    "Where predictions settle",
    "decision_layers",
    "sbw",
    unlabelled="A prediction settles at the first of three layers in a row that share it, and may still change.",
)
def decisions(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """A prediction settles at the first of three layers in a row that share it, and may still be wrong there."""
    left, right = panels(figure, 2, size=(4.4, 3.2))
    timeline.stable_but_wrong(layers, ax=left)
    timeline.decision_distribution(layers, ax=right)


@sheet("papers", "Predictions settled by each layer", "decision_layers")
def cumulative_decisions(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """The share of samples whose prediction has settled, for stricter and looser meanings of settled."""
    timeline.cumulative_decisions(layers, ax=figure.subplots())


@sheet("papers", "Changes of prediction", "flips")
def flips(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """How often a sample's prediction changes from layer to layer, where it first does, and how long it stands."""
    _each(figure, timeline.flip_histogram, rows, ("flips", "first_flip", "max_run"), size=(3, 2.6))


@sheet("samples", "Where each class settles", "decision_classes")
def decisions_by_class(figure: Figure, classes: pd.DataFrame, _: Tables) -> None:
    """The mean layer at which each class's predictions settle, with the slowest class first."""
    height = 1.3 + 0.17 * min(classes["label"].nunique(), timeline.MAX_CLASSES)
    timeline.decisions_by_class(classes, ax=panels(figure, 1, size=(5.2, height))[0])


@sheet("samples", "Samples, layer by layer", "examples")
def examples(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """Samples that settle early on a wrong class (top), and late on the right one (bottom)."""
    pictured = bool(rows["png"].map(len).any())
    figure.set_size_inches(12 if pictured else 10, 3.9)
    grid = figure.add_gridspec(2, 8, width_ratios=[0.45 if pictured else 1e-3, 1] * 4)
    for line, kind in enumerate(("early-wrong", "late-right")):
        for number, (_id, own) in enumerate(rows[rows["kind"] == kind].groupby("sample_id", sort=False)):
            samples.thumbnail(own, figure.add_subplot(grid[line, 2 * number]))
            ax = samples.sample_timeline(rows, kind, number, ax=figure.add_subplot(grid[line, 2 * number + 1]))
            ax.tick_params(labelleft=number == 0)
    if not figure.axes:
        figure.text(0.5, 0.5, "No prediction stands for three layers.", ha="center")


@sheet("papers", "A confident mistake", "examples")
def sample_confidence(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """One sample's confidence at each layer: a confident mistake would make it leave too soon."""
    kind = "misleading" if (rows["kind"] == "misleading").any() else "random"
    own = rows[rows["kind"] == kind]
    picture, ax = figure.subplots(1, 2, width_ratios=[0.25 if own["png"].iloc[0] else 1e-3, 1])
    samples.thumbnail(own, picture)
    samples.sample_confidence(rows, kind, ax=ax)


@sheet("papers", "The layers that samples need", "examples")
def oracle(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """The layers that each sample passes before one of them predicts what the last does, and the rest, which could
    be saved."""
    samples.oracle_map(rows, ax=figure.subplots())


@sheet(
    "exits",
    "What exiting early saves",
    "policies",
    "accuracy",
    unlabelled="Agreement with the full model against compute, where up and to the left is better.",
)
def frontier(figure: Figure, policies: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against compute, where up and to the left is better, and cutting the model short is the line to beat."""
    exit_policies.frontier(policies, certified=_certified_points(tables), ax=_wide(figure))


@sheet(
    "papers",
    "Exit policies, by layers run",
    "policies",
    "accuracy",
    unlabelled="Agreement with the full model against the mean number of exits that a sample passes.",
)
def frontier_in_layers(figure: Figure, policies: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against the mean number of exits that a sample passes."""
    exit_policies.frontier(policies, "mean_layers", certified=_certified_points(tables), ax=_wide(figure))


def _certified_points(tables: Tables) -> pd.DataFrame | None:
    """The run's own policy, or else those that `analyze` planned."""
    planned = tables["targets"].query("policy == 'certified'") if "targets" in tables else None
    return tables.get("certified", planned)


@sheet("exits", "Do policies meet their target?", "targets")
def target_against_achieved(figure: Figure, targets: pd.DataFrame, _: Tables) -> None:
    """How far each policy lands from its target on the test split, and at what cost: only the certified one promises
    to stay above it."""
    _shared_legend(figure, _each(figure, exit_policies.targets, targets, ("surplus", "cost"), size=(4.2, 3.2))[0])


@sheet("samples", "What exiting costs each class", "certified_classes")
def exits_by_class(figure: Figure, classes: pd.DataFrame, _: Tables) -> None:
    """Each class's change in accuracy under the certified policy, worst first, beside the exits that it takes."""
    height = 1.6 + 0.19 * min(classes["label"].nunique(), timeline.MAX_CLASSES)
    exit_policies.exits_by_class(classes, ax=panels(figure, 1, size=(6.2, height))[0])


@sheet("papers", "Accuracy against the threshold", "policies", "accuracy")
def accuracy_against_threshold(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """The accuracy that each policy reaches, against the threshold that a sample must pass to leave."""
    exit_policies.target_accuracy(policies, ax=_wide(figure))


@sheet("papers", "Where samples leave", "exits")
def exit_shares(figure: Figure, exits: pd.DataFrame, _: Tables) -> None:
    """The share of samples that leave at each layer, as the threshold rises."""
    names = [name for name in ("confidence", "pcee") if name in set(exits["policy"])]
    _each(figure, exit_policies.exit_shares, exits, names, size=(4.4, 3.2))


@sheet("papers", "Anytime prediction", "anytime")
def anytime(figure: Figure, methods: pd.DataFrame, _: Tables) -> None:
    """Three ways to answer if stopped at any layer: its own softmax, the product of the exits so far, and the most
    confident exit so far (caching)."""
    metrics = ("accuracy", "overthinking", "hindsight_improvability", "gain_per_cost", "entropy", "ece")
    _shared_legend(figure, _each(figure, anytime_prediction.anytime, methods, metrics)[0])


@sheet("papers", "Falls in the true class's probability", "monotonicity")
def monotonicity(figure: Figure, drops: pd.DataFrame, _: Tables) -> None:
    """How often the true class's probability falls from one exit to a later one."""
    anytime_prediction.monotonicity(drops, ax=figure.subplots())


@sheet("papers", "The true class's probability, sample by sample", "trajectories")
def trajectories(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """The true class's probability at each exit, for the same few samples under each way of answering."""
    _each(figure, anytime_prediction.trajectories, rows, rows["method"].unique())


@sheet("papers", "Prediction sets", "sets")
def sets(figure: Figure, methods: pd.DataFrame, _: Tables) -> None:
    """How often each method's set of answers holds the true one (coverage), its size, and the share of it that was
    in all earlier sets (consistency)."""
    _shared_legend(figure, _each(figure, anytime_prediction.sets, methods, ("coverage", "size", "consistency"))[0])


@sheet("papers", "Intervals at several exits", "intervals")
def regression_bands(figure: Figure, intervals: pd.DataFrame, _: Tables) -> None:
    """The interval around each prediction, where an empty one is the sign of an unfamiliar input."""
    layers = spread(intervals["layer"].nunique(), 4)
    _shared_legend(figure, _each(figure, anytime_prediction.bands, intervals, layers, columns=2, size=(4.4, 2.7))[0])


@sheet("papers", "Training", "training")
def training(figure: Figure, history: pd.DataFrame, _: Tables) -> None:
    """Error after each epoch of training."""
    calibration.training(history, ax=figure.subplots())


@sheet("calibration", "Corrupted images", "robustness")
def robustness(figure: Figure, changes: pd.DataFrame, _: Tables) -> None:
    """How accuracy and calibration error change on corrupted images, with nothing refitted."""
    left, right = panels(figure, 2, size=(4.8, 3.2))
    calibration.robustness(changes, "accuracy", ax=left).get_legend().remove()  # type: ignore[union-attr]
    calibration.robustness(changes, "ece", ax=right)


@sheet("exits", "Models compared, by compute", "compare_policies", "macs")
def error_against_macs(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """Each model's error against its multiply-adds (MACs), with a band of one standard deviation over seeds."""
    exit_policies.model_comparison(policies, "macs", ax=_wide(figure))


@sheet("papers", "Models compared, by layers run", "compare_policies")
def error_against_layers(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """Each model's error against the mean number of exits that a sample passes."""
    exit_policies.model_comparison(policies, "mean_layers", ax=_wide(figure))


@sheet("papers", "Accuracy against the threshold, by model", "compare_policies")
def thresholds_by_model(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """The accuracy that each policy reaches against its threshold, as a mean over each model's seeds."""
    models = policies.groupby("model", sort=False)
    axes = panels(figure, len(models))
    for ax, (model, rows) in zip(axes, models, strict=True):
        exit_policies.target_accuracy(rows, ax=ax).get_legend().remove()  # type: ignore[union-attr]
        ax.set_title(short(model))
    _shared_legend(figure, axes[0])
