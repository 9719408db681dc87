"""From a run folder to its early-exit model."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from layerlens.devices import choose_device
from layerlens.errors import LayerlensError
from layerlens.files.access import digest
from layerlens.heads.files import heads_file, load_heads
from layerlens.models.description import Description, description_file
from layerlens.models.entry import Entry
from layerlens.models.reference import Reference
from layerlens.models.signature import TokenMask
from layerlens.models.staged import CannotCut
from layerlens.planning.audit import SHARE, Audit
from layerlens.planning.policy import Policy
from layerlens.progress import note
from layerlens.runtime.deciders import Certified, Decider, Published
from layerlens.runtime.model import EarlyExitModel
from layerlens.runtime.parts import Parts, changed_code, code_of, recorded_model, require_same
from layerlens.runtime.version1 import migrated
from layerlens.trace import Trace
from layerlens.trace import load as load_trace
from layerlens.trace.folder.manifest import MANIFEST, UNFINISHED, read_manifest


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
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
    audit: float = SHARE,
) -> EarlyExitModel:
    """A run's model with an exit policy, checked against what was certified, and ready to be called from any thread.

    Parameters
    ----------
    run : a run folder. For its certified policy, `policy.json` and `heads/` are all that it must hold.
    policy : by default the run's own. Or a Policy, its file, or a name such as "pcee", which needs the whole run.
    threshold : for a named policy.
    setting : the layer of "static", or the q of "budgeted".
    model : the model, in any form that `extract` takes. It is needed if that was Python code, or a file that has moved.
    weights : the file of weights, if it has moved.
    token_mask : the function that `extract` was given, if any.
    device : "cuda", "cuda:N", "mps" or "cpu". By default the first that works.
    batch_size : how many samples a stage runs at once. By default the policy's, or one that suits model and device.
    audit : the share of samples that also run to the end, to check the policy against the full model. If they
        disagree too often there is a warning, and the full model answers until they agree again. 0 turns it off.
    """
    run = Path(run).expanduser()
    decider, parts = load_parts(run, policy, threshold, setting, model, weights, token_mask)
    if batch_size is None and isinstance(decider, Certified):
        batch_size = decider.policy.batch_size
    build = partial(EarlyExitModel, parts, decider, choose_device(device), batch_size)
    try:
        return build(_audit(run, decider, audit) if audit else None)
    except CannotCut as reason:
        # A plain cut may run where a batch cannot be divided, as the audit needs.
        unaudited = build()
        note(f"There is no audit. {reason}")
        return unaudited


def load_parts(
    run: Path,
    policy: Policy | str | Path | None = None,
    threshold: float | None = None,
    setting: float | None = None,
    model: str | Path | nn.Module | None = None,
    weights: str | Path | None = None,
    token_mask: TokenMask | None = None,
) -> tuple[Decider, Parts]:
    """The policy, and the model and heads that it is for, not yet cut. The arguments are those of `load`."""
    if run.suffix.lower() == ".onnx" and run.is_file():
        raise LayerlensError(f"{run} is an ONNX file, not a run. In Python, open it with layerlens.runtime.load_onnx.")
    description = _description(run, token_mask)
    decider = _decider(run, policy, threshold, setting)
    parts = _checked(run, description, model, weights) if description else migrated(run, model, weights, token_mask)
    if isinstance(decider, Certified):
        _require_fits(decider.policy, parts, is_the_runs=policy is None)
    return decider, parts


def _audit(run: Path, decider: Decider, share: float) -> Audit | None:
    if isinstance(decider, Certified) and decider.policy.disagreement_bound is not None:
        return Audit(decider.policy.disagreement_bound, share, decider.policy.seed)
    if (run / MANIFEST).exists():
        trace = load_trace(run)
        if isinstance(trace, Trace) and len(trace.rows("cal")):
            return Audit(decider.disagreement_bound(trace), share)
    note("There is no audit: this policy does not record its usual disagreement, and the run has no `cal` samples.")
    return None


def _description(run: Path, token_mask: TokenMask | None) -> Description | None:
    """None if the run has none, or only that of a trace which has been replaced."""
    description = Description.read(run, token_mask) if description_file(run).exists() else None
    if description is None or (run / MANIFEST).exists() or (run / UNFINISHED).exists():
        manifest = read_manifest(run)
        if description is None or description.trace != manifest["id"]:
            recorded = manifest["provenance"]
            has_heads = manifest["task"] == Trace.TASK and "heads" in recorded and "transforms" not in recorded
            if manifest["version"] > 1 or not has_heads:
                raise LayerlensError(
                    f"{run} holds no classifier's heads to run. Only a run from `layerlens extract` does."
                )
            return None
    if description.why_whole:
        raise CannotCut(description.why_whole)
    return description


def _decider(run: Path, policy: Policy | str | Path | None, threshold: float | None, setting: float | None) -> Decider:
    if isinstance(policy, str) and not Path(policy).is_file():
        return Published(run, policy, threshold, setting)
    if (threshold, setting) != (None, None):
        raise LayerlensError("A certified policy has its own thresholds. Name a policy with --policy to set one.")
    return Certified(policy if isinstance(policy, Policy) else Policy.load(policy or run))


def _checked(
    run: Path, description: Description, model: str | Path | nn.Module | None, weights: str | Path | None
) -> Parts:
    heads, _ = load_heads(heads_file(run, description.probe))
    require_same(run, "heads", nn.ModuleList(heads), description.heads)
    adapter = recorded_model(run, description.origin, model, weights)
    reference = Reference.read(run / "heads" / description.reference)
    entry = Entry(adapter.module, description.signature, reference.inputs)
    require_same(run, "weights", entry.model, description.weights)
    if not reference.is_reproduced_by(entry, description.sites):
        raise changed_code(run)
    return Parts(run, description, entry, reference.inputs, heads, adapter.namings, code_of(adapter))


def _require_fits(policy: Policy, parts: Parts, is_the_runs: bool) -> None:
    description = parts.description
    layers = [site.name for site in description.sites[: description.layers]]
    policy.require_bound_to(
        {
            "layers": layers,
            "classes": digest(description.classes),
            "transforms": [],
            "weights": description.weights,
            "heads": description.heads,
        }
    )
    if is_the_runs and policy.bound_to["trace"] != description.trace:
        raise LayerlensError(f"{parts.run} has changed since its policy was planned. Run `layerlens plan` again.")
