"""How often a calibrated model is called miscalibrated, and how often the intervals hold the true value.

python benchmarks/noise_floor.py [TRIALS]
"""

import sys

import numpy as np
import pandas as pd

import layerlens as ll

POPULATION = 1_000_000
# The shapes of the beta distribution that the confidences follow.
MODELS = {"unsure": (2, 2), "sure": (5, 0.3)}


def drawn(random, model, units, size=1, copies=1, power=1.0):
    """Confidences, outcomes and groups. A group's samples share their luck, and with `power` 1 are calibrated."""
    confidence = 0.1 + 0.9 * random.beta(*MODELS[model], units * size)
    correct = np.repeat(random.random(units), size) < confidence**power
    return confidence.repeat(copies), correct.repeat(copies), np.arange(units).repeat(size * copies)


def false_findings(random, trials):
    designs = {
        "200 samples": (200,),
        "10,000 samples": (10_000,),
        "400 samples, each 10 times": (400, 1, 10),
        "100 groups of 20": (100, 20),
        "20 groups of 50": (20, 50),
    }
    for name, design in designs.items():
        for model in MODELS:
            found = ignoring = 0
            for _ in range(trials):
                confidence, correct, groups = drawn(random, model, *design)
                estimate = ll.analysis.estimate_ece(confidence, correct, groups=groups)
                found += estimate.ece > estimate.floor
                if len(design) > 1:
                    estimate = ll.analysis.estimate_ece(confidence, correct)
                    ignoring += estimate.ece > estimate.floor
            without = f" ({ignoring / trials:.1%} without the groups)" if len(design) > 1 else ""
            print(f"{name}, {model}: ECE above its floor in {found / trials:.1%}{without}", flush=True)


def coverage(random, trials):
    def measured(confidence, correct, _):
        trace = ll.Trace.from_predictions(1 - correct[None], confidence[None], 0 * correct, "test", classes=range(10))
        return {**ll.tables.layers(trace).iloc[0], **ll.tables.selective(trace).iloc[0]}

    for model in MODELS:
        for power in (1, 1.1, 2):
            confidence, correct, _ = drawn(random, model, POPULATION, power=power)
            ranking = ll.analysis.Ranking(confidence, correct)
            truth = {
                "ece": ll.analysis.ece(confidence, confidence**power),
                "aurc": ranking.aurc,
                "auroc": ranking.auroc,
            }
            for samples in (200, 5000):
                rows = pd.DataFrame([measured(*drawn(random, model, samples, power=power)) for _ in range(trials)])
                held = ", ".join(
                    f"{name} {((rows[f'{name}_low'] <= value) & (value <= rows[f'{name}_high'])).mean():.1%}"
                    for name, value in truth.items()
                )
                print(f"{samples:,} samples, {model}, true ECE {truth['ece']:.3f}: intervals hold {held}", flush=True)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    false_findings(np.random.default_rng(0), count)
    coverage(np.random.default_rng(1), count // 8)
