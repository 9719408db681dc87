"""ECE, temperatures, sets and probes through the Python API, beside their peers, with the answers compared."""

import tempfile
from pathlib import Path

import inputs
import numpy as np
import peers
import torch
from layerlens.training.resuming import Snapshot
from measure import best_of, report
from sklearn.linear_model import LogisticRegression

import layerlens as ll
from layerlens.analysis.parallel import map_tiles
from layerlens.data.locate import open_data
from layerlens.devices import choose_device
from layerlens.heads.features import fit_and_select
from layerlens.heads.linear_probe import fit_linear


def one_exp(logits):
    return best_of(lambda: map_tiles(lambda rows: np.exp(logits[rows]).size, *logits.shape))[1]


def shapes(random):
    return [(10_000, 100), (50_000, 1000), (int(random.integers(3000, 40_000)), int(np.exp(random.uniform(1.5, 6.5))))]


def compare(what, ours, others, tolerance, *arguments, limit=None):
    answer, seconds = best_of(lambda: ours(*arguments))
    times = {}
    for name, function in others.items():
        theirs, times[name] = best_of(lambda function=function: function(*arguments))
        assert abs(theirs - answer) <= tolerance, f"{what}: {name} gives {theirs}, and layerlens {answer}"
    report(what, seconds, times, limit)


def our_ece(logits, labels):
    prediction, confidence = ll.analysis.top_label(logits)
    return ll.analysis.ece(confidence, prediction == labels)


def calibration(random):
    for samples, classes in shapes(random):
        (logits,), labels = inputs.in_memory(1, samples, classes, int(random.integers(1 << 30)))
        size, limit = f"{samples:,} x {classes:,}", ("one exp", one_exp(logits))
        others = {"torchmetrics": peers.torchmetrics_ece, "netcal": peers.netcal_ece}
        compare(f"ECE, {size}", our_ece, others, 1e-3, logits, labels, limit=limit)
        others = {"scikit-learn": peers.sklearn_temperature, "probmetrics": peers.probmetrics_temperature}
        ours = lambda *both: ll.analysis.fit_temperature(*both).temperature  # noqa: E731
        compare(f"Temperature, {size}", ours, others, 1e-2, logits, labels, limit=limit)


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
    totals, order, device = np.zeros((2, 2)), np.random.default_rng(0).permutation(len(train)), choose_device()
    for layer in range(len(trace.layers)):
        x, tested = (cached[f"column{layer}"][index] for index in rows)
        mean, sd = x.mean(axis=0), x.std(axis=0) + 1e-12
        x, tested = (x - mean) / sd, (tested - mean) / sd

        def ours(x=x):
            examples = fit_and_select(lambda picked: torch.from_numpy(x[picked]), train.labels, order, device)
            with tempfile.TemporaryDirectory() as folder:
                return fit_linear(*examples, len(trace.classes), 0, Snapshot(Path(folder)))

        head, seconds = best_of(ours, 0)
        peer, peer_seconds = best_of(lambda x=x: LogisticRegression(max_iter=1000).fit(x, train.labels), 0)
        right = head(torch.from_numpy(tested).to(device)).argmax(dim=1).cpu().numpy() == held_out.labels
        totals += [[seconds, peer_seconds], [right.mean(), peer.score(tested, held_out.labels)]]
    report(f"{len(trace.layers)} linear probes", totals[0, 0], {"scikit-learn": totals[0, 1]})
    print("Mean accuracy: layerlens {:.4f}, scikit-learn {:.4f}".format(*totals[1] / len(trace.layers)))
