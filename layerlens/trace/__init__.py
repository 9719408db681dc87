"""Traces: what a model said at each layer about each held-out sample."""

from pathlib import Path

from layerlens.trace.base import BaseTrace
from layerlens.trace.classification import Trace
from layerlens.trace.folder.manifest import read_manifest
from layerlens.trace.regression import RegressionTrace

__all__ = ["BaseTrace", "RegressionTrace", "Trace", "load"]


def load(run: str | Path) -> Trace | RegressionTrace:
    """Open a run folder. Logits stay on disk until an analysis needs them.

    Parameters
    ----------
    run : str or Path
        A folder that `extract`, `import` or `Trace.save` wrote.
    """
    run = Path(run).expanduser()
    manifest = read_manifest(run)
    return (RegressionTrace if manifest["task"] == RegressionTrace.TASK else Trace).open(run, manifest)
