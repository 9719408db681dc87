"""ONNX Runtime, which is optional. Only this module loads it, and only after switching its telemetry off."""

import os
from importlib import import_module
from typing import Any

import numpy as np

from layerlens.analysis.parallel import thread_count
from layerlens.errors import LayerlensError

ERRORS_ONLY = 3

# A batch, by the names of its inputs.
Feed = dict[str, np.ndarray]


def count_of(feed: Feed) -> int:
    return len(next(iter(feed.values())))


def require_onnx() -> Any:
    """The `onnxruntime` module."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import_module("onnx")
        return import_module("onnxruntime")
    except ImportError as error:
        raise LayerlensError("ONNX needs more libraries. In layerlens's folder, run: pip install '.[onnx]'") from error


def open_session(model: bytes | str) -> Any:
    """A session on the CPU, of a serialised model or of a file."""
    runtime = require_onnx()
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count(), ERRORS_ONLY
    # Its threads wait for the next call by spinning. Much longer, and they would take the cores from other work.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def describe_engine() -> str:
    return f"ONNX Runtime {require_onnx().__version__}, {thread_count()} threads"
