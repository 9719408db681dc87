"""Running a model with an exit policy, so that samples that leave skip the remaining layers."""

from layerlens.runtime.benchmark import bench
from layerlens.runtime.cascade import Finished
from layerlens.runtime.loading import load
from layerlens.runtime.model import EarlyExitModel
from layerlens.runtime.onnx_model import OnnxModel, load_onnx
from layerlens.runtime.prediction import predict
from layerlens.runtime.serving import Prediction

__all__ = ["EarlyExitModel", "Finished", "OnnxModel", "Prediction", "bench", "load", "load_onnx", "predict"]
