"""Whether the certificate holds. A run is the population, and calibration sets are drawn from it with replacement.

    python benchmarks/certificate.py RUN [DRAWS]

The accuracy target is 10 points under the last exit, and the largest drop 2 points. PCEE aims at the same accuracy.
"""

import sys

import numpy as np
import pandas as pd

import layerlens as ll
from layerlens.analysis.policies import POLICIES, Calibration

GAP, DROP = 0.10, 0.02


def one_draw(population, rows, seed):
    """Ids are row numbers, so a sorted set is not the shuffled one under other names."""
    everyone, last = population.readings(), len(population.layers) - 1
    drawn = everyone.select(np.s_[:, rows])
    trace = ll.Trace(
        ids=np.arange(len(rows)), split=np.full(len(rows), "cal"), layers=population.layers, costs=population.costs,
        labels=population.labels[rows], classes=population.classes, blocks=(), known_readings=lambda _: drawn,
    )  # fmt: skip
    right = everyone.label_rank == 0
    (pcee,) = POLICIES["pcee"].fit(Calibration(drawn, len(trace.classes)))

    def judged(exits, costs, floor):
        return {"missed": right[exits, np.arange(len(exits))].mean() < floor, "cost": costs[exits].mean()}

    for kind, floor in (("accuracy", right[last].mean() - GAP), ("max_drop", right[last].mean() - DROP)):
        try:
            policy = ll.plan(trace, **{kind: floor if kind == "accuracy" else DROP}, seed=seed)
        except ll.NotCertified:
            ours = {"missed": False, "certified": False}
        else:
            ours = judged(policy.exits(population), trace.relative_costs(policy.layers), floor)
            ours["certified"] = policy.layers != (last,)
        theirs = judged(pcee.exits(everyone, floor), trace.relative_costs(), floor)
        yield {"goal": kind, **ours, **{f"pcee_{key}": value for key, value in theirs.items()}}


def main(run, draws="500"):
    population, results = ll.load(run), []
    for samples in (500, 5000):
        for draw in range(int(draws)):
            rows = np.random.default_rng([samples, draw]).integers(len(population), size=samples)
            for order, picked in (
                ("random", rows),
                ("by class", rows[np.argsort(population.labels[rows], kind="stable")]),
            ):
                results += [{"samples": samples, "order": order, **row} for row in one_draw(population, picked, seed=0)]
    print(pd.DataFrame(results).groupby(["goal", "samples", "order"]).mean().round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
