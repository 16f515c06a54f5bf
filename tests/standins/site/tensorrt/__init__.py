"""A stand-in for TensorRT on the simulated GPU. An engine is its ONNX model, which ONNX's reference code computes.

STANDIN_TENSORRT is the version that it plays, and STANDIN_TENSORRT_CUDA the CUDA that it needs. Every layer takes a
millisecond. Calls fail as those of NVIDIA's bindings do (python/src/infer): some by raising, some by their result.
"""

from .building import Builder, OnnxParser  # noqa: F401
from .names import *  # noqa: F403
from .names import __version__  # noqa: F401
from .running import Runtime  # noqa: F401

ILogger = IProfiler = IOutputAllocator = IInt8EntropyCalibrator2 = IInt8MinMaxCalibrator = object


def init_libnvinfer_plugins(logger, namespace):
    return True
