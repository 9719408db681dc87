"""Chooses which layers stay in float, on samples that play no part in the certificate."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from layerlens.engine import Feed, open_session
from layerlens.export.forms import READ_TOGETHER, Form
from layerlens.export.graphs import Network
from layerlens.export.quantising import Quantiser
from layerlens.planning.goals import AGREEMENT, MAX_DROP, Goal
from layerlens.planning.variants import choosing_rows, forecast_cost

RANGE_SAMPLES = 128
# The backbone's layers are tried in this many runs of neighbours, on this many batches.
GROUPS, PROBING_BATCHES = 8, 4
KEPT_IN_FLOAT = (1, 2, 4)
# If int8's rounding makes the policy dearer by no more than this, no layer is worth keeping in float.
HARMLESS = 1.2
# With few `cal` samples, training samples judge. int8 may then use up this share of what the goal allows.
JUDGING_SAMPLES, SHARE_OF_SLACK, USUAL_SLACK = 512, 0.25, 0.04


def choose_int8(exact: Form, goal: Goal, seed: int) -> Form | None:
    """The form with some int8 that should meet the goal soonest, or None if none should meet it."""
    quantiser = Quantiser(exact.network, exact.samples.training(RANGE_SAMPLES, READ_TOGETHER))
    if not quantiser.layers:
        return None

    def form_with(layers: Sequence[str]) -> Form:
        share = len(layers) / len(quantiser.layers)
        return Form(quantiser(layers), exact.assumed, exact.samples, exact.typical, share)

    seconds = _forecaster(exact, goal, seed)
    best = form_with(quantiser.layers)
    least = seconds(best, True)
    if not least <= HARMLESS * seconds(best, False) < np.inf:
        for layers in _safer_choices(quantiser, exact):
            if (forecast := seconds(form := form_with(layers), True)) < least:
                best, least = form, forecast
            elif least < np.inf:
                break
    return best if least < np.inf else None


def _forecaster(exact: Form, goal: Goal, seed: int) -> Callable[[Form, bool], float]:
    """Gives a form's seconds per sample under the goal, with its own answers or as if it lost nothing."""
    rows = choosing_rows(exact.assumed, goal, seed)

    def on_cal(form: Form, own_answers: bool) -> float:
        return forecast_cost(exact.assumed, form.measured(rows) if own_answers else form.assumed, goal, "time", seed)

    if len(rows):
        return on_cal
    feeds = exact.samples.training(JUDGING_SAMPLES, READ_TOGETHER)
    slack = {AGREEMENT: 1 - goal.value, MAX_DROP: goal.value}.get(goal.kind, USUAL_SLACK)

    def answers(form: Form) -> np.ndarray:
        return _centred_logits(form.network, feeds)[-1].argmax(axis=1)

    reference = answers(exact)

    def on_training(form: Form, own_answers: bool) -> float:
        is_harmful = own_answers and (answers(form) != reference).mean() > SHARE_OF_SLACK * slack
        return np.inf if is_harmful else form.assumed.costs_in("time").plain

    return on_training


def _safer_choices(quantiser: Quantiser, exact: Form) -> Iterator[list[str]]:
    """The layers to quantise, without more and more of the groups that move the logits most."""
    network = quantiser.network
    backbone = {name for node in network.needed_for([network.logits[max(network.logits)]]) for name in node.output}
    in_order = np.array([layer for layer in quantiser.layers if layer in backbone], object)
    groups = [list(group) for group in np.array_split(in_order, GROUPS)]
    groups = [group for group in (*groups, [layer for layer in quantiser.layers if layer not in backbone]) if group]
    feeds = exact.samples.training(PROBING_BATCHES * READ_TOGETHER, READ_TOGETHER)
    expected = _centred_logits(network, feeds)

    def damage(group: list[str]) -> float:
        error = _centred_logits(quantiser(group), feeds) - expected
        return float(np.mean(error.var(axis=(1, 2)) / expected.var(axis=(1, 2)).clip(min=1e-12)))

    groups.sort(key=damage, reverse=True)
    for kept in KEPT_IN_FLOAT:
        if kept < len(groups):
            yield [layer for group in groups[kept:] for layer in group]


def _centred_logits(network: Network, feeds: Sequence[Feed]) -> np.ndarray:
    session = open_session(network.serialised())
    logits = np.concatenate([session.run(None, feed) for feed in feeds], axis=1).clip(-1e4, 1e4)
    return logits - logits.mean(axis=2, keepdims=True)
