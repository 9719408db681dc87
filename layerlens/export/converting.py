"""From a run's torch model and heads to one ONNX network, which gives the logits of every exit."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from onnx import AttributeProto, ModelProto, helper, numpy_helper
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from layerlens.errors import LayerlensError, first_line
from layerlens.export.graphs import BATCH, OPSET, Network, Shape
from layerlens.heads.modules import ConvHead, Head, TokenHead
from layerlens.models.entry import copied
from layerlens.models.layouts import Layout
from layerlens.models.staged import EXAMPLE_SAMPLES
from layerlens.models.tracing import EXPORTING
from layerlens.runtime.parts import Parts

# Protocol buffers, which ONNX files are, end at 2 GiB.
MOST_BYTES = 2_000_000_000
# An attention score that is finite, so that a padding token which sees nothing gives no NaN.
UNSEEN = -1e30


class _AllExits(nn.Module):
    def __init__(self, parts: Parts, layers: Sequence[int]) -> None:
        super().__init__()
        self.entry, self.sites = parts.entry, [parts.description.sites[layer] for layer in layers]
        self.heads: Any = nn.ModuleList(copy.deepcopy(parts.heads[layer]) for layer in layers)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        keep = self.entry.signature.real_tokens(inputs)
        with _PlainAttention():
            tapped = self.entry.tapped([site.tap for site in self.sites], inputs)
        exits = zip(self.heads, self.sites, tapped, strict=True)
        return [_logits(head, site.layout, tensor, keep) for head, site, tensor in exits]


class _PlainAttention(TorchFunctionMode):
    """torch converts its fused attention to some twenty operators. These five are enough for the usual cases."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_usual = len(args) == 3 and not options.get("is_causal") and not options.get("enable_gqa")
        if function is not nn.functional.scaled_dot_product_attention or not is_usual:
            return function(*args, **options)
        query, key, value = args
        scores = query @ key.transpose(-2, -1) * (options.get("scale") or query.shape[-1] ** -0.5)
        if (mask := options.get("attn_mask")) is not None:
            scores = scores + (torch.where(mask, 0.0, UNSEEN) if mask.dtype == torch.bool else mask.clamp(min=UNSEEN))
        return scores.softmax(dim=-1) @ value


def _logits(head: Head, layout: Layout, tapped: Tensor, keep: Tensor | None) -> Tensor:
    """As `Exit` gives them, without the rounding to float16 that only served the feature cache."""
    if isinstance(head, TokenHead):
        # Narrowing is linear, so it can come before the averaging into slots, which then has far less to do.
        narrow = head.narrow(layout.channels_second(tapped).transpose(1, 2))
        shares = layout.slot_shares(narrow.transpose(1, 2), keep, head.grid.size).transpose(1, 2)
        features = head.pooled_narrow(shares @ narrow, shares.sum(dim=2) > 0)
    elif isinstance(head, ConvHead):
        features = head.pooled(layout.coarse_map(tapped, head.grid, keep))
    else:
        return head(layout.pool(tapped, keep))
    return nn.functional.linear(features, head.weight, head.bias)


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def convert(parts: Parts, layers: Sequence[int]) -> Network:
    """The exits at `layers`. The batch size is free, and so are the sizes of inputs other than images."""
    module, example = _AllExits(parts, layers).eval(), copied(parts.example, EXAMPLE_SAMPLES)
    if (size := sum(tensor.nbytes for tensor in module.state_dict().values())) > MOST_BYTES:
        raise LayerlensError(f"The model and its heads have {size / 1e9:.1f} GB, and one ONNX file holds under 2 GB.")
    free = tuple(dict.fromkeys(range(1 if x.ndim >= 4 else x.ndim), Dim.AUTO) for x in example)
    try:
        with EXPORTING, _quiet(), torch.no_grad():
            program: Any = torch.onnx.export(
                module,
                example,
                dynamic_shapes=(free,),
                input_names=parts.description.signature.names,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # Converting runs the user's code on stand-ins, which can raise anything.
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise LayerlensError(f"torch cannot convert the model to ONNX. It gave: {first_line(error)}") from error
    return _network(program.model_proto, layers)


def _network(model: ModelProto, layers: Sequence[int]) -> Network:
    graph = model.graph
    for node in graph.node:
        if node.domain or any(each.type == AttributeProto.GRAPH for each in node.attribute):
            raise LayerlensError(f"The model's ONNX form has a {node.op_type} operator, which cannot be cut at exits.")
    described = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    batches = {described[each.name].shape.dim[0].dim_param for each in graph.input}
    if "" in batches:
        raise LayerlensError("The model's code fixes the batch size in its ONNX form, so samples cannot leave early.")

    def shape_of(tensor: Any) -> Shape:
        sizes = (each.dim_value if each.HasField("dim_value") else each.dim_param for each in tensor.shape.dim)
        return tuple(BATCH if size in batches else size for size in sizes)

    types = {name: tensor.elem_type for name, tensor in described.items()}
    shapes = {name: shape_of(tensor) for name, tensor in described.items() if tensor.HasField("shape")}
    return Network(
        inputs=[helper.make_tensor_value_info(each.name, types[each.name], shapes[each.name]) for each in graph.input],
        nodes=list(graph.node),
        constants={each.name: numpy_helper.to_array(each) for each in graph.initializer},
        logits={layer: output.name for layer, output in zip(layers, graph.output, strict=True)},
        types=types,
        shapes=shapes,
    )
