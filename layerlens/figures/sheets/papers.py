"""The figures of the three papers. docs/papers.md maps each to its source."""

import pandas as pd
from matplotlib.figure import Figure

from layerlens.figures import anytime_prediction, calibration, exit_policies, performance, samples, timeline, tradeoff
from layerlens.figures.catalogue import Tables
from layerlens.figures.names import short
from layerlens.figures.sheets.exits import marked_points
from layerlens.figures.sheets.layout import each, panels, shared_legend, sheet, single, wide
from layerlens.figures.style import spread, with_own


@sheet("papers", "Reliability diagrams, layer by layer", "reliability")
def reliability(figure: Figure, bins: pd.DataFrame, _: Tables) -> None:
    """Accuracy against confidence at each layer, or at twelve evenly spaced ones, beside its
    expected calibration error (ECE)."""
    layers = spread(bins["layer"].nunique(), 12)
    axes = each(figure, calibration.reliability, bins, layers, columns=4, size=(2.3, 2.2), sharex=True, sharey=True)
    for position, ax in enumerate(axes):
        ax.set(xlabel="Confidence" * (position >= len(axes) - 4), ylabel="Accuracy" * (position % 4 == 0))
        ax.tick_params(labelbottom=position >= len(axes) - 4)


@sheet("papers", "Temperature scaling", "layers", "ece")
def temperature_scaling(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """Calibration error and log loss at each layer, before and after its logits are divided by one number that is
    fitted on the calibration split."""
    each(figure, calibration.scaling, layers, ("ece", "nll"), size=(4.4, 3.1))


@sheet(
    "papers",
    "Settled, but is it final?",
    "decision_layers",
    "sbw",
    unlabelled="How often the predictions that settle at each layer are not the full model's, and where they settle.",
)
def decisions(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """How often the predictions that settle at each layer are wrong, with 95% intervals, and where they settle."""
    left, right = panels(figure, 2, size=(4.4, 3.3))
    timeline.stable_but_wrong(layers, ax=left)
    timeline.decision_distribution(layers, ax=right)


@sheet("papers", "Predictions settled by each layer", "decision_layers")
def cumulative_decisions(figure: Figure, layers: pd.DataFrame, _: Tables) -> None:
    """The share of samples whose prediction has settled, for stricter and looser meanings of settled."""
    timeline.cumulative_decisions(layers, ax=single(figure))


@sheet("papers", "Changes of prediction", "flips")
def flips(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """How often a sample's prediction changes from layer to layer, where it first does, and how long it stands."""
    each(figure, timeline.flip_histogram, rows, ("flips", "first_flip", "max_run"), size=(3, 2.6))


@sheet(
    "papers",
    "Every exit policy",
    "policies",
    "accuracy",
    unlabelled="Agreement with the full model against compute, for every policy at every threshold.",
)
def frontier_of_all(figure: Figure, policies: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against compute, for every policy at every threshold."""
    tradeoff.frontier(policies, names="all", **marked_points(tables), ax=single(figure, (7.6, 4.2)))


@sheet(
    "papers",
    "Exit policies, by layers run",
    "policies",
    "accuracy",
    unlabelled="Agreement with the full model against the mean number of exits that a sample passes.",
)
def frontier_in_layers(figure: Figure, policies: pd.DataFrame, tables: Tables) -> None:
    """Accuracy against the mean number of exits that a sample passes."""
    tradeoff.frontier(policies, "mean_layers", **marked_points(tables), ax=single(figure, (6.0, 3.9)))


@sheet("papers", "Accuracy against the threshold", "policies", "accuracy")
def accuracy_against_threshold(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """The accuracy that each policy reaches, against the threshold that a sample must pass to leave."""
    exit_policies.target_accuracy(policies, ax=wide(figure))


@sheet("papers", "Where samples leave", "exits")
def exit_shares(figure: Figure, exits: pd.DataFrame, _: Tables) -> None:
    """The share of samples that leave at each layer, as the threshold rises."""
    names = list(with_own(exits, "policy", ("confidence", "pcee"))["policy"].unique())
    each(figure, exit_policies.exit_shares, exits, names, size=(4.4, 3.2))


@sheet("papers", "The layers that samples need", "examples")
def oracle(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """The layers that each sample passes before one of them predicts what the last does, and the rest, which could
    be saved."""
    samples.oracle_map(rows, ax=single(figure))


@sheet("papers", "A confident mistake", "examples", "final_class")
def sample_confidence(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """One sample's confidence at each layer: a confident mistake would make it leave too soon."""
    kind = "misleading" if (rows["kind"] == "misleading").any() else "random"
    samples.add_thumbnail(rows[rows["kind"] == kind], samples.sample_confidence(rows, kind, ax=single(figure)))


@sheet("papers", "Models compared, by layers run", "compare_policies")
def error_against_layers(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """Each model's error against the mean number of exits that a sample passes."""
    exit_policies.model_comparison(policies, "mean_layers", ax=wide(figure))


@sheet("papers", "Accuracy against the threshold, by model", "compare_policies")
def thresholds_by_model(figure: Figure, policies: pd.DataFrame, _: Tables) -> None:
    """The accuracy that each policy reaches against its threshold, as a mean over each model's seeds."""
    models = policies.groupby("model", sort=False)
    axes = panels(figure, len(models))
    for ax, (model, rows) in zip(axes, models, strict=True):
        exit_policies.target_accuracy(rows, ax=ax)
        ax.set_title(short(model))
    shared_legend(figure)


@sheet("papers", "Training", "training")
def training(figure: Figure, history: pd.DataFrame, _: Tables) -> None:
    """Error after each epoch of training."""
    performance.training(history, ax=single(figure))


@sheet("papers", "Anytime prediction", "anytime")
def anytime(figure: Figure, methods: pd.DataFrame, _: Tables) -> None:
    """Three ways to answer if stopped at any layer: its own softmax, the product of the exits so far, and the most
    confident exit so far (caching)."""
    metrics = ("accuracy", "overthinking", "hindsight_improvability", "gain_per_cost", "entropy", "ece")
    each(figure, anytime_prediction.anytime, methods, metrics)


@sheet("papers", "Falls in the true class's probability", "monotonicity")
def monotonicity(figure: Figure, drops: pd.DataFrame, _: Tables) -> None:
    """How often the true class's probability falls from one exit to a later one."""
    anytime_prediction.monotonicity(drops, ax=single(figure))


@sheet("papers", "The true class's probability, sample by sample", "trajectories")
def trajectories(figure: Figure, rows: pd.DataFrame, _: Tables) -> None:
    """The true class's probability at each exit, for the same few samples under each way of answering."""
    each(figure, anytime_prediction.trajectories, rows, rows["method"].unique())


@sheet("papers", "Prediction sets", "sets")
def sets(figure: Figure, methods: pd.DataFrame, _: Tables) -> None:
    """How often each method's set of answers holds the true one (coverage), its size, and the share of it that was
    in all earlier sets (consistency)."""
    each(figure, anytime_prediction.sets, methods, ("coverage", "size", "consistency"))


@sheet("papers", "Intervals at several exits", "intervals")
def regression_bands(figure: Figure, intervals: pd.DataFrame, _: Tables) -> None:
    """The interval around each prediction, where an empty one is the sign of an unfamiliar input."""
    layers = spread(intervals["layer"].nunique(), 4)
    each(figure, anytime_prediction.bands, intervals, layers, columns=2, size=(4.4, 2.7))
