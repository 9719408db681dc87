"""From a run folder to its early-exit model, with every part checked against what the trace was made from."""

import copy
from pathlib import Path

from torch import nn

from layerlens.data.loaders import TokenMask
from layerlens.devices import choose_device
from layerlens.errors import LayerlensError
from layerlens.files.weights import weights_hash
from layerlens.heads.files import heads_file, load_heads, load_whiteners
from layerlens.models.loading import load_model
from layerlens.planning.policy import Policy
from layerlens.runtime.deciders import decider_for
from layerlens.runtime.model import EarlyExitModel, refuse_uncut
from layerlens.trace import Trace
from layerlens.trace import load as load_trace


def load(
    run: str | Path,
    policy: Policy | str | Path | None = None,
    *,
    threshold: float | None = None,
    setting: float | None = None,
    model: str | Path | nn.Module | None = None,
    weights: str | Path | None = None,
    token_mask: TokenMask | None = None,
    device: str | None = None,
    batch_size: int | None = None,
) -> EarlyExitModel:
    """The run's model with its certified policy, or with a named one such as `pcee` at `threshold`.

    `model` and `weights` stand in for those that the run records: pass your own module, or a file that has moved.
    """
    trace = load_trace(run)
    recorded = trace.provenance
    if not isinstance(trace, Trace) or trace.path is None or "heads" not in recorded or "transforms" in recorded:
        raise LayerlensError(f"{run} holds no classifier's heads to run. Only a run from `layerlens extract` does.")
    refuse_uncut(recorded["why_uncut"])
    decider, chosen_device = decider_for(trace, policy, threshold, setting), choose_device(device)
    source = recorded["source"] or {}
    if (model := source.get("model") if model is None else model) is None:
        raise LayerlensError(
            f"{run} was made from a module in Python. Give it as model=, or as --model file.py:function."
        )
    weights = weights or (None if isinstance(model, nn.Module) else source.get("weights"))
    network = copy.deepcopy(load_model(model, weights).module).float().eval()
    heads, _ = load_heads(heads_file(trace.path, recorded["probe"]))
    for part, module in (("weights", network), ("heads", nn.ModuleList(heads))):
        if weights_hash(module) != recorded[part]:
            raise LayerlensError(f"These are not the {part} that {run} was made with. Restore them, or extract again.")
    whiteners = load_whiteners(trace.path, recorded["probe"]) if decider.name == "laplace" else None
    return EarlyExitModel(network, heads, trace, decider, whiteners, token_mask, batch_size).to(chosen_device)
