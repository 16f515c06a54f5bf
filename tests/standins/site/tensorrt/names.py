"""The version, its enumerations, and what building and running share."""

import enum
import os
from types import SimpleNamespace

__version__ = os.environ.get("STANDIN_TENSORRT", "10.16.1")
API = tuple(map(int, __version__.split(".")[:2]))


def _enum(names):
    return enum.IntEnum("Enum", names, start=0)


BuilderFlag = _enum(
    "TF32 SPARSE_WEIGHTS GPU_FALLBACK REFIT DIRECT_IO DISABLE_TIMING_CACHE"
    + " FP16 INT8 PREFER_PRECISION_CONSTRAINTS OBEY_PRECISION_CONSTRAINTS" * (API < (11,))
    + " BF16 FP8 INT4" * (API[0] == 10)
    + " FP4" * ((10, 8) <= API < (11,))
    + " VERSION_COMPATIBLE" * (API >= (8, 6))
    + " WEIGHT_STREAMING" * (API >= (10,))
)
NetworkDefinitionCreationFlag = _enum("EXPLICIT_BATCH" if API < (10,) else "NONE STRONGLY_TYPED")
TensorIOMode, TensorLocation, TensorFormat = _enum("INPUT OUTPUT"), _enum("DEVICE HOST"), _enum("LINEAR HWC8 CHW4")
ProfilingVerbosity, LayerInformationFormat = _enum("NONE DETAILED"), _enum("JSON")
MemoryPoolType, DeviceType = _enum("WORKSPACE DLA_MANAGED_SRAM DLA_LOCAL_DRAM"), _enum("GPU DLA")
TacticSource = _enum("CUBLAS CUBLAS_LT CUDNN EDGE_MASK_CONVOLUTIONS JIT_CONVOLUTIONS")
ExecutionContextAllocationStrategy = _enum("STATIC USER_MANAGED")
if API >= (8, 6):
    OnnxParserFlag = _enum("NATIVE_INSTANCENORM")
    TempfileControlFlag = _enum("ALLOW_IN_MEMORY_FILES ALLOW_TEMPORARY_FILES")
DataType = _enum("FLOAT HALF INT8 INT32 BOOL INT64")
NUMPY = dict(zip(DataType, ("f4", "f2", "i1", "i4", "?", "i8"), strict=True))
_TYPES = {1: "FLOAT", 3: "INT8", 6: "INT32", 7: "INT64" if API >= (10,) else "INT32", 9: "BOOL", 10: "HALF"}


def fail(logger, message, result=None):
    logger.log(SimpleNamespace(name="ERROR"), message)
    return result


def start(logger):
    """What the builder and the runtime do first."""
    if int(os.environ.get("STANDIN_TENSORRT_CUDA", 0)) > int(os.environ.get("STANDIN_CUDA", 13000)) // 1000:
        fail(logger, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")


class Tensor(SimpleNamespace):
    allowed_formats, dynamic_range = 1, None

    def set_dynamic_range(self, low, high):
        self.dynamic_range = low, high


def tensors_of(model):
    import onnx

    graph = onnx.shape_inference.infer_shapes(model).graph
    shape_inputs = {node.input[1] for node in graph.node if node.op_type in ("Reshape", "Expand")}
    return {
        value.name: Tensor(
            name=value.name,
            dtype=DataType[_TYPES[value.type.tensor_type.elem_type]],
            shape=[dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim],
            is_shape_tensor=value.name in shape_inputs,
            is_network_output=value in graph.output,
            info=value,
        )
        for value in [*graph.input, *graph.value_info, *graph.output]
    }
