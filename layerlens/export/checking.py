"""Runs the finished file on every `cal` sample, and beside the whole model on the clock."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from layerlens.analysis.seeding import seeded_order
from layerlens.engine import Feed, open_session
from layerlens.errors import LayerlensError
from layerlens.export.composing import compose, whole_model
from layerlens.export.forms import READ_TOGETHER, Form
from layerlens.export.timing import median_seconds
from layerlens.planning.policy import Policy
from layerlens.progress import progress
from layerlens.trace import Trace

# Floating-point ties can change the exit of a few samples. More than this is a fault.
TIES, MOST_TIED = 1, 0.01
# It takes more texts to fill batches of like length.
TIMED_SAMPLES, TIMED_TEXTS = 128, 512
# Against the trace's confidences. Half precision at extraction, or another processor, explains this much.
SAME_CONFIDENCE = 0.03


@dataclass(frozen=True)
class Built:
    """A form with a policy's gates, as a serialised `model`, and what that answers for each `cal` sample.

    `gate` counts among the form's exits, as the policy's layers do. `departures` counts the unplanned answers.
    """

    form: Form
    policy: Policy
    model: bytes
    prediction: np.ndarray
    gate: np.ndarray
    departures: int

    @property
    def follows_plan(self) -> bool:
        return self.departures <= TIES + MOST_TIED * len(self.gate)

    @property
    def exits(self) -> list[int]:
        """The run's layers that the policy reads."""
        return np.take(list(self.form.network.logits), self.policy.layers).tolist()


def require_the_runs_samples(exact: Form) -> None:
    """One check of both the conversion and the data: the first few `cal` samples give what the trace holds."""
    stored = exact.assumed.readings("cal").confidence
    places = np.arange(min(2 * READ_TOGETHER, stored.shape[1]))
    gap = np.abs(exact.measured(places).readings("cal").confidence - stored)[:, places].mean(axis=1).max()
    if not gap <= SAME_CONFIDENCE:
        raise LayerlensError(
            f"On the same sample ids, confidences differ from the run's by {gap:.2f} on average. Either this is not "
            "the data that the run was made from, or the model does not keep its meaning in ONNX. Nothing was written."
        )


def build(form: Form, policy: Policy, planned_on: Trace, batch_size: int) -> Built:
    """Compose the file, and compare it with what the policy does on `planned_on`."""
    layers = list(form.network.logits)
    gates = [replace(gate, layer=layers[gate.layer]) for gate in policy.gates]
    model = compose(form.network, gates).SerializeToString()
    session, count = open_session(model), len(planned_on)
    prediction, layer = np.zeros(count, int), np.zeros(count, int)
    with progress("Checking the file", count, "samples") as advance:
        for places, feed in form.samples.cal(np.arange(count), batch_size):
            prediction[places], layer[places] = session.run(["prediction", "layer"], feed)
            advance(len(places))
    gate, planned = np.searchsorted(layers, layer), policy.exits(planned_on)
    differs = (gate != planned) | (prediction != planned_on.readings("cal").prediction[planned, np.arange(count)])
    return Built(form, policy, model, prediction, gate, int(differs.sum()))


def speedup_over_whole(built: Built, ids: np.ndarray, batch_size: int) -> float:
    """Against the same form without exits, on a seeded few of the `cal` samples."""
    count = max(TIMED_TEXTS if built.form.samples.signature.pads else TIMED_SAMPLES, 4 * batch_size)
    places = np.sort(seeded_order(ids, 0, "timing")[:count])
    feeds = [feed for _, feed in built.form.samples.cal(places, batch_size)]

    models = whole_model(built.form.network), built.model
    whole, ours = (median_seconds(partial(_run_all, open_session(model), feeds), least_rounds=2) for model in models)
    return whole / ours


def _run_all(session: Any, feeds: list[Feed]) -> None:
    for feed in feeds:
        session.run(None, feed)
