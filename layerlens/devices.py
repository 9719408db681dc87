"""Choosing a device, a precision and a batch size that suit each other."""

import ctypes
import os
import platform
from functools import cache

import torch

from layerlens.errors import LayerlensError, require_choice

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_BATCH = 256
# Past this, a batch's largest activation falls out of a CPU's cache.
CPU_ACTIVATION_BYTES_PER_THREAD = 8 << 20
ACCELERATOR_ACTIVATION_BYTES = 512 << 20


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else CUDA, MPS or the CPU, whichever comes first."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    numbered = [f"cuda:{index}" for index in range(counts["cuda"])]
    require_choice("or absent device", name or present[0], present + numbered)
    device = torch.device(name or present[0])
    if device.type == "cuda":
        # Under torchrun, each process takes its own GPU.
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", 0)) % counts["cuda"] if device.index is None else device.index
        )
        torch.cuda.set_device(device)
    if device.type == "cpu":
        _keep_freed_memory()
    return device


def choose_dtype(precision: str) -> torch.dtype:
    require_choice("precision", precision, PRECISIONS)
    return PRECISIONS[precision]


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_batch_size(wanted: int | None, device: torch.device, activation_bytes: int) -> int:
    """`wanted`, or a power of two, given the size of one sample's largest activation."""
    if wanted is not None:
        if wanted < 1:
            raise LayerlensError(f"The batch size must be at least 1, but it is {wanted}.")
        return wanted
    on_cpu = CPU_ACTIVATION_BYTES_PER_THREAD * torch.get_num_threads()
    fitting = (on_cpu if device.type == "cpu" else ACCELERATOR_ACTIVATION_BYTES) // activation_bytes
    return min(MAX_BATCH, 1 << max(0, fitting.bit_length() - 1))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def matmul(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right` for large float32 matrices, without gradients. On AMD's CPUs, oneDNN is twice as fast as MKL."""
    if left.is_cpu and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


@cache
def _keep_freed_memory() -> None:
    """glibc hands each freed activation back to the kernel, and faulting it in again can take 40% of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 384), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
