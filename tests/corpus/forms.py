"""A float model in fp16 and int8, as ONNX Runtime's own tools make them.

A convolutional network is quantised whole. Of a transformer people quantise the products alone, since its masks and
normalisations do not survive eight bits.
"""

from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper


def fp16(source, path):
    """Its inputs and outputs become float16 too."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(source)))
    converted.topological_sort()
    onnx.save(converted.model, path)


def dynamic(source, path, whole):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    if whole:  # ConvInteger is quick only with unsigned weights
        quantize_dynamic(source, path, weight_type=QuantType.QUInt8)
    else:
        quantize_dynamic(source, path, ["MatMul"], per_channel=True)


def static(source, path, form, feeds, whole, reduce_range=False):
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    model, feeds = onnx.load(source), iter(feeds)
    if model.opset_import[0].version < 13:  # which has the first scales for each channel
        model = onnx.version_converter.convert_version(model, 13)
    weights = {each.name for each in model.graph.initializer}
    products = [each.name for each in model.graph.node if each.op_type == "MatMul" and each.input[1] in weights]
    quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        QuantFormat.QDQ if form == "qdq" else QuantFormat.QOperator,
        op_types_to_quantize=None if whole else ["MatMul"],
        nodes_to_quantize=None if whole else products,
        per_channel=True,
        reduce_range=reduce_range,
        activation_type=QuantType.QUInt8,
        extra_options={} if whole else {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )


def unsigned(path):
    """Adds 128 to the signed weights and to their zero points, so that every CPU computes the same integers.

    Without VNNI, x86 sums pairs of products of uint8 and int8 in 16 bits, where they saturate.
    """
    model = onnx.load(path)
    for each in model.graph.initializer:
        if each.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(each).astype(np.int16) + 128
            each.CopyFrom(numpy_helper.from_array(np.asarray(shifted, np.uint8), each.name))
    for each in model.graph.value_info:
        if each.type.tensor_type.elem_type == onnx.TensorProto.INT8:
            each.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    onnx.save(model, path)
