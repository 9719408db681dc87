"""Migrates a version 1 run, which stores no description. Its reference features show what the description was."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations
from pathlib import Path

import torch
from torch import Tensor, nn

from layerlens.data.images import Preprocessing
from layerlens.errors import LayerlensError
from layerlens.heads.files import heads_file, load_heads
from layerlens.models.adapters.base import Adapter, Origin
from layerlens.models.description import Description
from layerlens.models.entry import copied
from layerlens.models.exits import Site
from layerlens.models.layouts import Layout
from layerlens.models.reference import Reference, is_close
from layerlens.models.signature import Inputs, Padding, Signature, TokenMask, looks_like_mask
from layerlens.models.tapped import TappedModel
from layerlens.runtime.parts import Parts, changed_code, code_of, recorded_model, require_same
from layerlens.trace import Trace, load

# The features were computed on the run's device, in its precision.
TOLERANCES = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 5e-2}
MOST_ORDERS = 200


def migrated(
    run: Path, model: str | Path | nn.Module | None, weights: str | Path | None, token_mask: TokenMask | None
) -> Parts:
    trace = load(run)
    assert isinstance(trace, Trace)
    recorded, references = trace.provenance, list(run.glob("heads/check-*.safetensors"))
    if not references:
        raise LayerlensError(f"{run / 'heads'} lacks its check-*.safetensors. Restore it, or extract again.")
    origin = recorded["source"] and Origin(**recorded["source"])
    adapter, reference = recorded_model(run, origin, model, weights), Reference.read(references[0])
    heads, _ = load_heads(heads_file(run, recorded["probe"]))
    require_same(run, "heads", nn.ModuleList(heads), recorded["heads"])
    widths = [shape[0] for shape in recorded["shapes"]]
    features = reference.answers["features"][:, : sum(widths)].split(widths, dim=1)

    for signature in _signatures(adapter.module, reference.inputs, token_mask):
        try:
            tapped = TappedModel(adapter, reference.inputs, recorded["taps"], signature)
        except LayerlensError:
            continue
        require_same(run, "weights", tapped.entry.model, recorded["weights"])
        by_name = {site.name: site for site in tapped.sites[: tapped.probed]}
        sites = _reproducing(
            [by_name[name] for name in trace.layers],
            tapped,
            adapter,
            reference.inputs,
            features,
            TOLERANCES[recorded["precision"]],
        )
        if sites:
            break
    else:
        raise changed_code(run)
    if trace.baseline:
        sites.append(tapped.classifier)
        heads.append(tapped.own_head(len(tapped.sites) - 1))
    description = Description(
        origin=origin,
        weights=recorded["weights"],
        signature=signature,
        preprocessing=recorded["preprocessing"] and Preprocessing.from_config(recorded["preprocessing"]),
        tokenizing=None,
        columns=recorded["columns"],
        precision=recorded["precision"],
        activation_bytes=tapped.activation_bytes,
        sites=sites,
        layers=len(trace.layers),
        classes=trace.classes,
        probe=recorded["probe"],
        heads=recorded["heads"],
        reference=references[0].name,
        why_whole=None,
        trace=trace.id or "",
    )
    return Parts(run, description, tapped.entry, reference.inputs, heads, adapter.namings, code_of(adapter))


def _signatures(module: nn.Module, inputs: Inputs, token_mask: TokenMask | None) -> Iterator[Signature]:
    """The inputs went by position or under some of `forward`'s names, and any later one may have been the mask."""
    names = list(inspect.signature(module.forward).parameters)
    for keywords in (None, *islice(permutations(names, len(inputs)), MOST_ORDERS)):
        plain = Signature.of(module, inputs, keywords, token_mask=torch.ones_like)
        places = [at for at in range(1, len(inputs)) if looks_like_mask(plain.names[at], inputs[at])]
        masks = [Padding(at, marks_real) for at in places[:1] for marks_real in (True, False)]
        for mask in [token_mask] if token_mask else [*masks, None]:
            yield replace(plain, token_mask=mask)


def _reproducing(
    sites: list[Site],
    tapped: TappedModel,
    adapter: Adapter,
    inputs: Inputs,
    features: tuple[Tensor, ...],
    tolerance: float,
) -> list[Site]:
    """The sites with the layouts that give `features`, or none if one has no such layout."""
    keep, found = tapped.entry.signature.real_tokens(inputs), []
    tensors = tapped.entry.tapped([site.tap for site in sites], copied(inputs))
    for site, tensor, stored in zip(sites, tensors, features, strict=True):
        layouts = (
            layout
            for layout in _layouts(site.layout, tensor, adapter)
            if is_close(layout.pool(tensor, keep), stored, tolerance)
        )
        if (layout := next(layouts, None)) is None:
            return []
        found.append(replace(site, layout=layout))
    return found


def _layouts(layout: Layout, tensor: Tensor, adapter: Adapter) -> Iterator[Layout]:
    """Today's, and then version 1's mistakes, which its heads were fitted to."""
    yield layout
    prefix = getattr(adapter.module, "num_prefix_tokens", 0)
    yield replace(layout, prefix=prefix, class_token=prefix > 0 and adapter.reads_class_token, patches=None)
    for axis in set(range(tensor.ndim)) - {layout.batch_axis}:
        yield replace(layout, channel_axis=axis)
