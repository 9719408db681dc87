"""Whether the certificate holds. A run is the population, and calibration sets are drawn from it with replacement.

    python benchmarks/certificate.py RUN [DRAWS] [promises|groups|classes]

The accuracy target is 10 points under the last exit, and the largest drop 2 points. PCEE aims at the same accuracy.
Agreement is 0.97, with the labels removed. `max_drop, half` keeps the labels of a random half of the samples.
`groups` repeats each of 400 samples 10 times, and plans with and without being told so.
`classes` plans on 5,000 samples with the guard on classes, without it, and with a class drop of 10 points.
"""

import sys

import numpy as np
import pandas as pd

import layerlens as ll
from layerlens.analysis.policies import POLICIES, Calibration

GAP, DROP, AGREEMENT, CLASS_DROP = 0.10, 0.02, 0.97, 0.10


def calibration_set(population, rows, labelled=True, groups=None):
    """Ids are row numbers, so a sorted set is not the shuffled one under other names.

    A sample that is drawn twice is two independent draws, so no row is declared a copy of another.
    """
    drawn = population.cached("everyone", population.readings).take(rows)
    drawn = drawn._replace(label_rank=np.where(labelled, drawn.label_rank, -1))
    return ll.Trace(
        ids=np.arange(len(rows)), split=np.full(len(rows), "cal"), layers=population.layers, costs=population.costs,
        labels=np.where(labelled, population.labels[rows], -1), classes=population.classes, blocks=(),
        groups=groups, copies=np.arange(len(rows)),
        known_readings=lambda split: drawn if split == "cal" else drawn.take(rows[:0]),
    )  # fmt: skip


def with_fewer_labels(population, rows, random):
    everyone, last = population.readings(), len(population.layers) - 1
    agrees, right = everyone.prediction == everyone.prediction[last], everyone.label_rank == 0
    half = random.random(len(rows)) < 0.5
    for name, labelled, goal, good, floor in (
        ("agreement", False, {"agreement": AGREEMENT}, agrees, AGREEMENT),
        ("max_drop, half", half, {"max_drop": DROP}, right, right[last].mean() - DROP),
    ):
        policy = ll.plan(calibration_set(population, rows, labelled), **goal)
        exits = policy.exits(population)
        missed = good[exits, np.arange(len(exits))].mean() < floor
        cost = population.relative_costs(policy.layers)[exits].mean()
        yield {"goal": name, "missed": missed, "cost": cost, "certified": policy.layers != (last,)}


def one_draw(population, rows, seed):
    everyone, last = population.readings(), len(population.layers) - 1
    trace, right = calibration_set(population, rows), everyone.label_rank == 0
    (pcee,) = POLICIES["pcee"].fit(Calibration(trace.readings("cal"), len(trace.classes)))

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


def promises(population, draw):
    for samples in (500, 5000):
        random = np.random.default_rng([samples, draw])
        rows = random.integers(len(population), size=samples)
        for row in with_fewer_labels(population, rows, random):
            yield {"case": f"{samples}, random", **row}
        for order, picked in (("random", rows), ("by class", rows[np.argsort(population.labels[rows], kind="stable")])):
            for row in one_draw(population, picked, seed=0):
                yield {"case": f"{samples}, {order}", **row}


def each_goal(population, trace, case, class_drop=None):
    everyone, labels = population.cached("everyone", population.readings), population.labels
    full = everyone.prediction[-1]
    accuracy = (full == labels).mean()
    for kind, value, truth, floor in (
        ("accuracy", accuracy - GAP, labels, accuracy - GAP),
        ("max_drop", DROP, labels, accuracy - DROP),
        ("agreement", AGREEMENT, full, AGREEMENT),
    ):
        try:
            policy = ll.plan(trace, **{kind: value}, class_drop=class_drop)
        except ll.NotCertified:
            yield {"goal": kind, "case": case, "missed": False, "refused": True}
            continue
        exits = policy.exits(population)
        right = everyone.prediction[exits, np.arange(len(exits))] == truth
        drops = np.bincount(truth, (full == truth).astype(int) - right) / np.maximum(np.bincount(truth), 1)
        missed = right.mean() < floor or drops.max() > (class_drop or 1)
        cost = population.relative_costs(policy.layers)[exits].mean()
        yield {"goal": kind, "case": case, "missed": missed, "refused": False, "cost": cost}


def groups(population, draw):
    rows = np.random.default_rng(draw).integers(len(population), size=400).repeat(10)
    yield from each_goal(population, calibration_set(population, rows), "not told")
    yield from each_goal(population, calibration_set(population, rows, groups=np.arange(4000) // 10), "groups")


def classes(population, draw):
    trace = calibration_set(population, np.random.default_rng(draw).integers(len(population), size=5000))
    for case, class_drop in (("no guard", 1), ("guard", None), ("class drop", CLASS_DROP)):
        yield from each_goal(population, trace, case, class_drop)


def main(run, draws="500", only=None):
    population = ll.load(run)
    for study in (promises, groups, classes):
        if only in (None, study.__name__):
            results = pd.DataFrame([row for draw in range(int(draws)) for row in study(population, draw)])
            print(results.groupby(["goal", "case"]).mean().round(4).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
