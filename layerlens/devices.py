"""Choosing a device, a precision and a batch size that suit each other."""

import os

import torch

from layerlens import onednn
from layerlens.errors import LayerlensError, require_choice
from layerlens.progress import note

CPU = torch.device("cpu")
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MAX_BATCH = 256
# Past this, a batch's largest activation falls out of a CPU's cache.
CPU_ACTIVATION_BYTES_PER_THREAD = 8 << 20
ACCELERATOR_ACTIVATION_BYTES = 512 << 20
CPU_RESIDENT_BYTES = 5 << 28


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else the first of CUDA, MPS and the CPU that works."""
    gpus = torch.cuda.device_count()
    present = ["cuda"] * bool(gpus) + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    require_choice("or absent device", name or present[0], present + [f"cuda:{index}" for index in range(gpus)])
    device = torch.device(name or present[0])
    if device.type == "cuda" and device.index is None:
        # Under torchrun, each process takes its own GPU.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    try:
        probe = torch.ones(1, device=device).add(1)
        probe.cpu()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        if name:
            raise LayerlensError(f"torch cannot use {name}: {cause}") from error
        note(f"Running on the CPU, because torch cannot use {device}: {cause}")
        return CPU
    return probe.device


def choose_dtype(precision: str) -> torch.dtype:
    require_choice("precision", precision, PRECISIONS)
    return PRECISIONS[precision]


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return onednn.supports(device, torch.bfloat16) and torch.cpu._is_avx512_bf16_supported()


def choose_batch_size(wanted: int | None, device: torch.device, activation_bytes: int) -> int:
    """`wanted`, or a power of two, given the size of one sample's largest activation."""
    if wanted is not None:
        if wanted < 1:
            raise LayerlensError(f"The batch size must be at least 1, but it is {wanted}.")
        return wanted
    on_cpu = CPU_ACTIVATION_BYTES_PER_THREAD * torch.get_num_threads()
    fitting = (on_cpu if device.type == "cpu" else ACCELERATOR_ACTIVATION_BYTES) // activation_bytes
    return min(MAX_BATCH, 1 << max(0, fitting.bit_length() - 1))


def resident_bytes(device: torch.device) -> int:
    """How much of its features a fit may keep on the device: half of what is free there."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 2
    return CPU_RESIDENT_BYTES


def halved(batch_size: int, error: RuntimeError) -> int:
    """The batch size to try after `error`, if that says the device ran out of memory. Any other is raised again."""
    # MPS raises a plain RuntimeError.
    if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
        raise error
    if batch_size == 1:
        raise LayerlensError("One sample does not fit the device's memory. Try --device cpu.") from error
    note(f"Out of memory. Going on in batches of {batch_size // 2}.")
    return batch_size // 2


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy, which the owner of `tensor` cannot change and the model may."""
    if device.type == "cuda" and tensor.is_cpu:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, copy=True)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"cpu, {threads} thread{'s' * (threads != 1)}" if device.type == "cpu" else device.type
