"""Each calibration measure and calibrator beside its peers, from the same logits, with the answers compared.

    python benchmarks/calibration_study.py [classes] [small] [large]

It needs torchmetrics, netcal, probmetrics, relplot, uncertainty-calibration and MAPIE.
"""

import signal
import sys
from functools import partial

import inputs
import numpy as np
import peers
from measure import best_of, report
from scipy.special import log_softmax

from layerlens import analysis

# A peer is stopped once it has taken this many times as long as layerlens, and at least this many seconds.
PATIENCE, LEAST_SECONDS = 10, 8


class Stopped(BaseException):
    """Not an Exception, which a peer might catch."""


def _stop(*_):
    raise Stopped


def compare(what, ours, others, tolerance, *arguments, read=lambda answer: answer, rounds=1):
    """`read` turns an answer into the numbers to compare, off the clock. Both sides take turns for some `rounds`."""
    signal.signal(signal.SIGALRM, _stop)
    seconds, times, gaps = np.inf, {}, {}
    for _ in range(rounds):
        answer, taken = best_of(lambda: ours(*arguments), 0.2, 200)
        seconds = min(seconds, taken)
        for name, function in others.items():
            signal.setitimer(signal.ITIMER_REAL, limit := max(PATIENCE * seconds, LEAST_SECONDS))
            try:
                theirs, taken = best_of(partial(function, *arguments), 0.2, 200)
            except Stopped:
                times[f"{name}, stopped at"] = limit
                continue
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            times[name], gaps[name] = min(taken, times.get(name, np.inf)), np.abs(read(theirs) - read(answer)).max()
            assert gaps[name] <= tolerance, f"{what}: {name} differs from layerlens by {gaps[name]}"
    report(what + (f" (agrees to {max(gaps.values()):.0e})" if gaps else ""), seconds, times)


def from_logits(measure):
    def measured(logits, labels):
        prediction, confidence = analysis.top_label(logits)
        return measure(confidence, prediction == labels)

    return measured


def temperature(logits, labels):
    return analysis.fit_temperature(logits, labels).temperature


def isotonic(logits, labels):
    return analysis.fit_isotonic(logits, labels).of_confidence


def study(samples, classes, seed):
    (logits,), labels = inputs.in_memory(1, samples, classes, seed)
    (new_logits,), new_labels = inputs.in_memory(1, 5000, classes, seed + 2)

    def check(what, ours, tolerance, others, **options):
        compare(f"{what}, {samples:,} x {classes:,}", ours, others, tolerance, logits, labels, **options)

    def nll(fitted):
        return -log_softmax(fitted(new_logits), axis=1)[np.arange(len(new_labels)), new_labels].mean()

    check("ECE", from_logits(analysis.ece), 1e-4, {"torchmetrics": peers.torchmetrics_ece, "netcal": peers.netcal_ece})
    check("Smooth ECE", from_logits(analysis.smooth_ece), 1e-3, {"relplot": peers.relplot_smooth})
    check("Debiased ECE", from_logits(analysis.debiased_ece), 1e-4, {"uncertainty-calibration": peers.kumar_debiased})
    others = {"torchmetrics": peers.torchmetrics_classwise, "uncertainty-calibration": peers.kumar_classwise}
    check("Class-wise ECE", analysis.classwise_ece, 1e-5, others)
    others = {"scikit-learn": peers.sklearn_auroc, "torchmetrics": peers.torchmetrics_auroc}
    check("AUROC", from_logits(lambda *both: analysis.Ranking(*both).auroc), 1e-5, others)
    others = {"scikit-learn": peers.sklearn_temperature, "probmetrics": peers.probmetrics_temperature}
    check("Temperature", temperature, 1e-2, others)
    grid = np.linspace(0.01, 0.99, 50, dtype=np.float32)
    check("Isotonic", isotonic, 1e-3, {"scikit-learn": peers.sklearn_isotonic}, read=lambda fitted: fitted(grid))
    # Fits are compared by their NLL on new samples. netcal scales log-probabilities, and probmetrics has another prior.
    others = {"probmetrics": peers.probmetrics_vector, "netcal": peers.netcal_vector}
    check("Vector scaling, not shrunk", partial(analysis.fit_vector_scaling, shrink=False), 1e-2, others, read=nll)
    check(
        "Vector scaling", analysis.fit_vector_scaling, 1e-2, {"probmetrics": peers.probmetrics_shrunk_vector}, read=nll
    )


def ece_by_classes(seed):
    for samples in (10_000, 50_000):
        for classes in (2, 10, 16, 20, 25, 29, 30, 32, 37, 48, 63, 64, 80, 100):
            (logits,), labels = inputs.in_memory(1, samples, classes, seed)
            what, others = f"ECE, {samples:,} x {classes}", {"torchmetrics": peers.torchmetrics_ece}
            compare(what, from_logits(analysis.ece), others, 1e-4, logits, labels, rounds=2)


def main(random, parts=()):
    seed = int(random.integers(1 << 30))
    known = {"classes": ece_by_classes, "small": partial(study, 10_000, 10), "large": partial(study, 50_000, 1000)}
    for part in parts or known:
        known[part](seed)


if __name__ == "__main__":
    main(np.random.default_rng(), sys.argv[1:])
