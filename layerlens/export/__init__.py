"""One standard ONNX file that exits early, in float or in int8, with a certificate of its own."""

from layerlens.engine import require_onnx

# Before anything imports `onnx`, so that a missing library gets its install command.
require_onnx()

from layerlens.export.benchmark import bench  # noqa: E402
from layerlens.export.steps import Exported, export  # noqa: E402

__all__ = ["Exported", "bench", "export"]
