"""Whether the audit stays quiet on clean streams, and how soon it notices a shift.

    python benchmarks/audit.py [RUN]

Clean streams are simulated: a million samples each, whose disagreement is exactly the bound, the worst that is normal.
A RUN with corruptions is replayed: its `test` samples, clean and corrupted, are drawn with replacement in batches.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import layerlens as ll
from layerlens.planning import Audit, AuditAlarm

CLEAN_STREAMS, CLEAN_SAMPLES, CLEAN_BATCH = 300, 1_000_000, 500
REPLAYS, REPLAYED_SAMPLES, BATCH = 100, 6400, 32
GAPS = (0.05, 0.10, 0.15)


def clean_stream(bound, seed):
    audit, random = Audit(bound, seed=seed), np.random.default_rng([1, seed])
    while audit.samples < CLEAN_SAMPLES and not audit.alarms:
        audit.observe(random.random(audit.pick(CLEAN_BATCH).sum()) < bound)
    return {"bound": bound, "alarmed": audit.alarms > 0, "audited": audit.audited / audit.samples}


def replay(policy, trace, seed):
    prediction, labels = trace.readings("test").prediction, trace.labels[trace.rows("test")]
    exits = trace.cached(("exits", policy.goal), lambda: policy.exits(trace, "test"))
    own, full = prediction[exits, np.arange(len(exits))], prediction[-1]
    audit, random = Audit(policy.disagreement_bound, seed=seed), np.random.default_rng([1, seed])
    after, full_after = [], []
    for rows in random.integers(len(labels), size=(REPLAYED_SAMPLES // BATCH, BATCH)):
        if audit.alarms:
            after.append((full if audit.fallen_back else own)[rows] == labels[rows])
            full_after.append(full[rows] == labels[rows])
        audit.observe((own != full)[rows[audit.pick(BATCH)]])
    return {
        "policy": (own == labels).mean(),
        "full": (full == labels).mean(),
        "first_alarm": audit.first_alarm or np.inf,
        "after_alarm": np.mean(after) if after else np.nan,
        "full_after": np.mean(full_after) if after else np.nan,
    }


def shifts(run):
    clean = ll.load(run)
    accuracy = ll.tables.layers(clean)["accuracy"].iloc[-1]
    for gap in GAPS:
        policy = ll.plan(clean, accuracy=round(accuracy - gap, 2), cost="macs")
        for name, trace in {"clean": clean, **clean.corrupted()}.items():
            replays = pd.DataFrame([replay(policy, trace, seed) for seed in range(REPLAYS)])
            alarms = replays.pop("first_alarm")
            row = {"target": policy.goal.value, "data": name, "bound": policy.disagreement_bound, **replays.mean()}
            yield row | {"alarmed": (alarms < np.inf).mean(), "median": alarms.median(), "latest": alarms.max()}


def main(run=None):
    warnings.simplefilter("ignore", AuditAlarm)
    if run:
        print(pd.DataFrame(shifts(run)).round(3).to_string(index=False))
    else:
        streams = [clean_stream(bound, seed) for bound in (0.01, 0.035, 0.15) for seed in range(CLEAN_STREAMS)]
        print(pd.DataFrame(streams).groupby("bound").mean().round(4).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
