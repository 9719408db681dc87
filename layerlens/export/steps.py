"""`export`: convert, choose a precision, certify on ONNX Runtime, check the finished file, and write it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from layerlens.analysis.seeding import seeded_order
from layerlens.devices import CPU, choose_batch_size
from layerlens.engine import Feed, describe_engine
from layerlens.errors import LayerlensError
from layerlens.export.checking import Built, build, require_the_runs_samples, speedup_over_whole
from layerlens.export.choosing import choose_int8
from layerlens.export.converting import convert
from layerlens.export.forms import Form, calibration_trace, with_readings
from layerlens.export.graphs import Network
from layerlens.export.samples import Samples
from layerlens.export.stages import cut
from layerlens.files.access import require_unused_name, write_bytes
from layerlens.models.signature import Padding, TokenMask
from layerlens.planning.audit import disagreement_bound
from layerlens.planning.certify import certify, certify_among
from layerlens.planning.goals import BUDGET
from layerlens.planning.policy import Policy, binding_of
from layerlens.planning.variants import passes_again
from layerlens.progress import note
from layerlens.runtime.loading import load_parts
from layerlens.runtime.onnx_file import Card
from layerlens.runtime.parts import Parts
from layerlens.trace import Trace, load
from layerlens.trace.full_model import full_model_words

# Each exit nests the rest of the model one graph deeper, and protocol buffers can be read to about 30.
MOST_EXITS = 24
MOST_BATCH = 32


@dataclass(frozen=True)
class Exported:
    """`card` is what the file's metadata says. `shares` has the share of `cal` that leaves at each of its exits.

    `int8_share` is that of the layers which could run in int8. `speedup` is over the same form without exits.
    """

    path: Path
    card: Card
    shares: tuple[float, ...]
    asked_for_int8: bool
    int8_share: float
    speedup: float
    engine: str


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def export(
    run: str | Path,
    data: Any,
    output: str | Path,
    *,
    int8: bool = False,
    batch_size: int | None = None,
    test: Any = None,
    label: str | None = None,
    text: str | Sequence[str] = (),
    model: str | Path | nn.Module | None = None,
    weights: str | Path | None = None,
    token_mask: TokenMask | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write one ONNX file that exits early, certified for the goal of the run's policy.

    Parameters
    ----------
    run : a run folder with a policy from `plan`.
    data, test : the data that the run was made from, as `extract` was given it: paths or loaders.
    output : the file to write, ending in .onnx.
    int8 : quantise as much of the model as the goal allows.
    batch_size : the size of the batches that will be served. By default the policy's, or one that suits the model.
    label, text : the columns of a table that hold the classes and the text, if that is not evident.
    model, weights, token_mask : as for `layerlens.runtime.load`.
    overwrite : replace a file that exists.
    """
    run, output = Path(run).expanduser(), Path(output).expanduser()
    _require_free(output, overwrite)
    _, parts = load_parts(run, model=model, weights=weights, token_mask=token_mask)
    policy, trace = Policy.load(run), load(run)
    assert isinstance(trace, Trace)
    samples = Samples.of(parts, trace, data, test, label, text)
    # In float, and for no particular batch size, the run's own policy should carry over.
    carries_over = not int8 and batch_size is None and policy.goal.kind != BUDGET
    usual = min(MOST_BATCH, 4 * choose_batch_size(None, CPU, parts.description.activation_bytes))
    batch_size = choose_batch_size(batch_size if batch_size is not None else policy.batch_size or usual, CPU, 1)

    note("Converting the model to ONNX.")
    network = _divisible(convert(parts, _candidate_exits(parts, policy.layers if carries_over else ())))
    cal = calibration_trace(trace, list(network.logits))
    exact = Form(network, cal, samples, _typical_batch(samples, cal, batch_size))
    require_the_runs_samples(exact)

    built = _carried_over(exact, policy, cal, batch_size) if carries_over else None
    if built is None:
        built = _certified(exact, policy, int8, batch_size)
        built = replace(built, policy=replace(built.policy, full_model=full_model_words(trace)))
    if not built.follows_plan:
        raise LayerlensError(
            f"The finished file departs from its plan on {built.departures:,} of {len(cal):,} samples, so nothing was "
            "written. Check that this is the data that the run was made from, and that it was extracted in float32."
        )

    card = _card(built, parts, batch_size)
    write_bytes(card.attached_to(built.model), output)
    shares = tuple(float((built.gate == layer).mean()) for layer in built.policy.layers)
    speedup = speedup_over_whole(built, cal.ids, batch_size)
    return Exported(output, card, shares, int8, built.form.int8_share, speedup, describe_engine())


def _require_free(output: Path, overwrite: bool) -> None:
    if output.suffix.lower() != ".onnx":
        raise LayerlensError(f"The result is an ONNX file, so name it {output.with_suffix('.onnx')}.")
    require_unused_name(output, overwrite)


def _candidate_exits(parts: Parts, required: Sequence[int]) -> list[int]:
    """A tap on a bare convolution would keep it from merging with its batch norm, so it is left out."""
    sites = parts.description.sites
    last = len(sites) - 1
    free = [layer for layer in range(last) if not parts.entry.is_bare(sites[layer].tap)]
    if len(layers := sorted({*free, *required, last})) <= MOST_EXITS:
        return layers
    return sorted({*np.take(free, np.linspace(0, len(free) - 1, MOST_EXITS - 1).astype(int)).tolist(), last})


def _divisible(network: Network) -> Network:
    """Without the exits at which the batch cannot be divided. Leaving one out can change what another hands on."""
    while len(kept := [stage.layer for stage in cut(network) if stage.is_divisible]) < len(network.logits):
        network = network.with_exits(kept)
    return network


def _typical_batch(samples: Samples, cal: Trace, batch_size: int) -> Feed:
    """Of about the mean length. Samples are repeated if there are too few."""
    order = seeded_order(cal.ids, 0, "typical")
    if cal.lengths is not None:
        order = np.argsort(np.abs(cal.lengths - cal.lengths.mean()), kind="stable")
    _, feed = next(samples.cal(np.sort(order[:batch_size]), batch_size))
    return {name: values[np.arange(batch_size) % len(values)] for name, values in feed.items()}


def _carried_over(exact: Form, policy: Policy, cal: Trace, batch_size: int) -> Built | None:
    """The run's own policy as a file, if that passes the policy's test again."""
    layers = list(exact.network.logits)
    if not set(policy.layers) <= set(layers):
        return None
    gates = tuple(replace(gate, layer=layers.index(gate.layer)) for gate in policy.gates)
    built = build(exact, replace(policy, gates=gates, bound_to=binding_of(cal)), cal, batch_size)
    return built if built.follows_plan and passes_again(built.policy, cal, built.prediction, built.gate) else None


def _certified(exact: Form, policy: Policy, int8: bool, batch_size: int) -> Built:
    """The run's goal, certified on what the exported stages say and on their times."""
    goal, seed = policy.goal, policy.seed
    cost = "macs" if goal.kind == BUDGET and policy.cost_unit != "seconds" else "time"
    if int8 and (quantised := choose_int8(exact, goal, seed)):
        traces = [exact.assumed, quantised.measured()]
        chosen, certified = certify_among(traces, goal, cost, seed, policy.class_drop)
        return build((exact, quantised)[chosen], certified, traces[chosen], batch_size)
    measured = exact.measured()
    # The reference stays the user's own model, from which the last exit here differs by ties at most.
    readings = measured.readings("cal")
    readings.assign(-1, exact.assumed.readings("cal").select(-1))
    trace = with_readings(measured, readings)
    return build(exact, certify(trace, goal, cost, seed, policy.class_drop), trace, batch_size)


def _card(built: Built, parts: Parts, batch_size: int) -> Card:
    description, signature, policy = parts.description, parts.description.signature, built.policy
    bound = policy.disagreement_bound
    if bound is None:
        bound = disagreement_bound(built.prediction != built.form.assumed.readings("cal").prediction[-1])
    return Card(
        promise=policy.promise,
        goal=policy.goal,
        precision="int8" if built.form.int8_share else "float32",
        classes=description.classes,
        layers=tuple(site.name for site in description.sites),
        exits=tuple(built.exits),
        inputs=signature.inputs,
        padding=signature.token_mask if isinstance(signature.token_mask, Padding) else None,
        pads=signature.pads,
        preprocessing=description.preprocessing,
        tokenizing=description.tokenizing,
        columns=description.columns,
        batch_size=batch_size,
        disagreement_bound=bound,
        trace=description.trace,
    )
