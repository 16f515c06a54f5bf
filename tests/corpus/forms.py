"""A float model in fp16 and int8, as ONNX Runtime's own tools make them.

A convolutional network is quantised whole. Of a transformer people quantise the products alone, since its masks and
normalisations do not survive eight bits.
"""

from types import SimpleNamespace

import onnx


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


def static(source, path, form, feeds, whole):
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
        activation_type=QuantType.QUInt8,
        extra_options={} if whole else {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )
