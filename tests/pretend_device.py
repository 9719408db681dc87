"""A pretend CUDA or MPS device. Values are computed on the CPU, under the rules of the real device.

It notices tensors on two devices, .numpy() on the device, oneDNN's operators, and what MPS lacks.
It cannot show races, TF32's rounding or NCCL, and it sees only the calling thread.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from layerlens.models.tracing import Graph

aten = torch.ops.aten
FREE_BYTES = 8 << 30


def is_there(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_on_device", False)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Pretend:
    """`most_samples` is the largest batch whose convolutions fit its memory."""

    def __init__(self, kind):
        self.device, self.most_samples, self.operators = torch.device(kind, 0), None, set()

    def place(self, tensor, there=True):
        if there and self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        tensor.untyped_storage().is_on_device = there
        return tensor

    def moved(self, tensor, arguments, options):
        """Tensor.to"""
        if arguments and isinstance(arguments[0], Tensor):
            there, dtype, layout = is_there(arguments[0]), arguments[0].dtype, None
        else:
            known = {name: value for name, value in options.items() if name != "copy"}
            device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **known)
            there = is_there(tensor) if device is None else device.type != "cpu"
        if there and options.get("non_blocking") and self.device.type == "mps":
            raise RuntimeError("on MPS, the source of a non-blocking copy can be freed before it is read")
        copy = options.get("copy", False) or there != is_there(tensor)
        return self.place(
            tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format), there
        )

    def check(self, operator, arguments, options):
        packet, tensors = operator.overloadpacket, tensors_in((arguments, options))
        self.operators.add(packet)
        # Indices may stay on the CPU.
        is_indexing = packet in (aten.index, aten.index_put_, aten._index_put_impl_)
        checked = tensors_in([arguments[0], *arguments[2:3]]) if is_indexing else tensors
        if any(tensor.ndim and tensor.numel() and not is_there(tensor) for tensor in checked):
            raise RuntimeError(f"{operator} got tensors on two devices")
        if operator.namespace == "mkldnn":
            raise RuntimeError(f"{operator} runs on the CPU only")
        is_mps = self.device.type == "mps"
        if (
            is_mps
            and packet is aten._adaptive_avg_pool2d
            and any(side % size for side, size in zip(arguments[0].shape[-2:], arguments[1], strict=True))
        ):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        if packet is aten.convolution and len(arguments[0]) > (self.most_samples or len(arguments[0])):
            raise RuntimeError("MPS backend out of memory") if is_mps else torch.OutOfMemoryError("CUDA out of memory")


class Functions(TorchFunctionMode):
    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_function__(self, function, types, arguments=(), options=None):
        pretend, options = self.pretend, dict(options or {})
        if function is torch._C._nn._parse_to:
            return function(*arguments, **options)
        if function == Tensor.device.__get__ and is_there(arguments[0]):
            return pretend.device
        if function == Tensor.is_cpu.__get__:
            return not is_there(arguments[0])
        if function == Tensor.is_cuda.__get__:
            return is_there(arguments[0]) and pretend.device.type == "cuda"
        if function in (Tensor.numpy, Tensor.__array__) and is_there(arguments[0]):
            raise TypeError("a tensor on the device cannot be converted to NumPy")
        if function is Tensor.pin_memory:
            return torch.empty_strided(arguments[0].shape, arguments[0].stride()).copy_(arguments[0])
        if function is Tensor.cpu:
            return pretend.moved(arguments[0], ["cpu"], {})
        if function is Tensor.to:
            return pretend.moved(arguments[0], arguments[1:], options)
        if function is Tensor.__deepcopy__:
            return pretend.place(arguments[0].detach().clone(), is_there(arguments[0]))
        options.pop("pin_memory", None)
        if any(isinstance(leaf, torch.device) and leaf.type != "cpu" for leaf in tree_leaves((arguments, options))):
            arguments, options = tree_map_only(torch.device, lambda _: torch.device("cpu"), (arguments, options))
            return pretend.place(function(*arguments, **options))
        return function(*arguments, **options)


class Kernels(TorchDispatchMode):
    def __init__(self, pretend):
        super().__init__()
        self.pretend = pretend

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.overloadpacket is aten.copy_ or not any(map(is_there, tensors_in((arguments, options)))):
            return operator(*arguments, **options)
        self.pretend.check(operator, arguments, options)
        result = operator(*arguments, **options)
        for tensor in tensors_in(result):
            self.pretend.place(tensor)
        return result


@contextmanager
def pretending(kind):
    pretend = Pretend(kind)
    autocast, trace = torch.autocast.__init__, Graph.__init__

    def trace_outside(self, entry, *arguments):
        """torch.export has modes of its own, and must be given nothing that is on the device."""
        assert not any(map(is_there, entry.parameters()))
        with (
            _disable_current_modes(),
            mock.patch.object(Functions, "__torch_function__", lambda _, f, __, a=(), k=None: f(*a, **k or {})),
        ):
            trace(self, entry, *arguments)

    replaced = {
        "torch.cuda.device_count": lambda: int(kind == "cuda"),
        "torch.cuda.get_device_name": lambda _: "pretend",
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.mem_get_info": lambda _: (FREE_BYTES, FREE_BYTES),
        "torch.cuda.memory_reserved": lambda _: 0,
        "torch.cuda.memory_allocated": lambda _: 0,
        "torch.backends.mps.is_available": lambda: kind == "mps",
        "torch.mps.recommended_max_memory": lambda: FREE_BYTES,
        "torch.mps.current_allocated_memory": lambda: 0,
        "torch.accelerator.synchronize": lambda _: None,
        "torch.autocast.__init__": lambda self, _, *arguments, **options: autocast(self, "cpu", *arguments, **options),
        "torch._cudnn_rnn_flatten_weight": lambda *_: None,
        "timm.optim._helpers._foreach_chunk_elements": lambda *_: None,
        "layerlens.models.tracing.Graph.__init__": trace_outside,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", LAYERLENS_THREADS="1"))
        for name, replacement in replaced.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(Functions(pretend))
        stack.enter_context(Kernels(pretend))
        yield pretend
