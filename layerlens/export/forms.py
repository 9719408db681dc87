"""A form of the network, such as in float or in int8: what it says about the `cal` samples, and how long it takes."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from layerlens.analysis.softmax import Readings, read_softmax
from layerlens.engine import Feed, open_session
from layerlens.export.graphs import Network
from layerlens.export.samples import Samples
from layerlens.export.timing import time_stages
from layerlens.progress import progress
from layerlens.trace import Trace
from layerlens.trace.full_model import with_classifier

# Every exit's map is kept until its head has run, so large batches would fall out of the cache.
READ_TOGETHER = 8


def calibration_trace(run: Trace, layers: list[int]) -> Trace:
    """What the user's float model said at `layers`, about the `cal` samples alone."""
    whole, rows = with_classifier(run), run.rows("cal")
    stages = np.diff(np.cumsum(whole.costs.stages)[layers], prepend=0)
    bare = Trace(
        ids=run.ids[rows],
        split=run.split[rows],
        layers=tuple(whole.layers[layer] for layer in layers),
        costs=replace(whole.costs, stages=tuple(stages), heads=tuple(whole.costs.heads[layer] for layer in layers)),
        lengths=run.lengths_in("cal"),
        copies=run.units()[rows],
        labels=run.labels[rows],
        classes=run.classes,
        blocks=(),
    )
    return with_readings(bare, whole.readings("cal").select(layers))


def with_readings(trace: Trace, readings: Readings) -> Trace:
    """For a trace whose samples are all `cal`."""
    return replace(trace, known_readings=lambda split: readings.take(trace.rows(split)))


class Form:
    """`exact` is the `calibration_trace` of the network's exits. `typical` is a batch of the size to be served.

    `int8_share` is the share of the layers that run in int8, among those that can.
    """

    def __init__(self, network: Network, exact: Trace, samples: Samples, typical: Feed, int8_share: float = 0) -> None:
        self.network, self.samples, self.typical, self.int8_share = network, samples, typical, int8_share
        self._exact = exact
        self._readings = Readings(*(column.copy() for column in exact.readings("cal")))
        self._is_read = np.zeros(len(exact), bool)

    @cached_property
    def assumed(self) -> Trace:
        """This form's times, with the float model's answers."""
        return replace(self._exact, times=time_stages(self.network, self.typical))

    def measured(self, places: np.ndarray | None = None) -> Trace:
        """With this form's own answers for the `cal` samples at `places`, or for all. None is run twice."""
        places = np.arange(len(self._exact)) if places is None else places
        unread = places[~self._is_read[places]]
        session = open_session(self.network.serialised())
        with progress("Calibration samples", len(unread), "samples") as advance:
            for rows, feed in self.samples.cal(unread, READ_TOGETHER):
                logits = np.array(session.run(None, feed))
                self._readings.assign(np.s_[:, rows], read_softmax(logits, self._exact.labels[rows]))
                advance(len(rows))
        self._is_read[unread] = True
        return with_readings(self.assumed, self._readings)
