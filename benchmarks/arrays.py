"""Calibration, sets and probes through the Python API, beside their peers, with the answers compared."""

import calibration_study
import inputs
import numpy as np
import peers
import torch
from calibration_study import compare
from measure import best_of, report
from sklearn.linear_model import LogisticRegression

import layerlens as ll
from layerlens.data.locate import open_data
from layerlens.data.splits import fit_and_select
from layerlens.devices import choose_device
from layerlens.heads.features import examples_of
from layerlens.heads.linear_probe import fit_linear
from layerlens.heads.targets import Targets


def shapes(random):
    return [(10_000, 100), (50_000, 1000), (int(random.integers(3000, 40_000)), int(np.exp(random.uniform(1.5, 6.5))))]


def calibration(random):
    calibration_study.main(random)


def sets(random):
    def ours(cal_logits, cal_labels, logits, labels):
        split = np.repeat(["cal", "test"], [len(cal_labels), len(labels)])
        trace = ll.Trace.from_logits(np.concatenate([cal_logits, logits]), np.concatenate([cal_labels, labels]), split)
        return ll.tables.sets(trace, method="raps")["coverage"].item()

    for samples, classes in ((10_000, 100), (20_000, 1000), shapes(random)[-1]):
        (logits,), labels = inputs.in_memory(1, samples, classes, int(random.integers(1 << 30)))
        halves = (logits[::2], labels[::2], logits[1::2], labels[1::2])
        compare(f"Conformal sets, {samples:,} x {classes:,}", ours, {"MAPIE": peers.mapie_coverage}, 0.03, *halves)


def probes(run):
    """On the cached features of a run from `extract`. The peer solves one penalty, while ours also searches for it."""
    trace, (train, held_out) = ll.load(run[0]), open_data(run[1])
    cached = np.concatenate([np.load(shard) for shard in trace.path.glob("features/*/shard-*.npy")])
    cached = cached[np.argsort(cached["fingerprint"])]
    rows = [np.searchsorted(cached["fingerprint"], source.fingerprints) for source in (train, held_out)]
    assert np.isin(train.fingerprints, cached["fingerprint"]).all(), "DATA is not the data of this run"
    totals, parts, device = np.zeros((2, 2)), fit_and_select(train, 0), choose_device()
    targets = Targets(train.labels, len(trace.classes))
    for layer in range(len(trace.layers)):
        x, tested = (cached[f"column{layer}"][index] for index in rows)
        mean, sd = x.mean(axis=0), x.std(axis=0) + 1e-12
        x, tested = (x - mean) / sd, (tested - mean) / sd

        def ours(x=x):
            examples = examples_of(lambda picked: torch.from_numpy(x[picked]), targets, parts, device)
            return fit_linear(*examples, len(trace.classes), 0)

        head, seconds = best_of(ours, 0)
        peer, peer_seconds = best_of(lambda x=x: LogisticRegression(max_iter=1000).fit(x, train.labels), 0)
        right = head(torch.from_numpy(tested).to(device)).argmax(dim=1).cpu().numpy() == held_out.labels
        totals += [[seconds, peer_seconds], [right.mean(), peer.score(tested, held_out.labels)]]
    report(f"{len(trace.layers)} linear probes", totals[0, 0], {"scikit-learn": totals[0, 1]})
    print("Mean accuracy: layerlens {:.4f}, scikit-learn {:.4f}".format(*totals[1] / len(trace.layers)))
