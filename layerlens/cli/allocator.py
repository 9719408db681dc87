"""The memory allocator's settings, which only a process of our own may change."""

import ctypes
import platform

TRIM_THRESHOLD, TOP_PAD, MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc hands each freed activation back to the kernel, and faulting it in again slows every pass."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in ((TRIM_THRESHOLD, 384), (TOP_PAD, 64), (MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
