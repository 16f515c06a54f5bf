"""Quantised and faulty forms of the decoders that Optimum exports. Each is written as a new folder."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.helper import make_node as node

QUANTISED = "int8 weights", "int4 weights", "dynamic int8"
FAULTS = "wrong positions", "stale cache", "damaged layer"


def _new_folder(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.onnx"))
    return Path(folder, "model.onnx")


def quantise(source, folder, form):
    """Quantises the products with ONNX Runtime's own tools: in blocks of 32, or with their activations too."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    given, path = Path(source, "model.onnx"), _new_folder(source, folder)
    if form == "dynamic int8":
        quantize_dynamic(given, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    else:
        config = DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=True, bits=int(form[3]))
        quantiser = MatMulNBitsQuantizer(onnx.load(_gemms_as_products(given, path)), algo_config=config)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
    return folder


def _gemms_as_products(given, path):
    """GPT-2's layers are Gemm nodes, which the quantiser of weights passes over."""
    model, nodes = onnx.load(given), []
    for each in model.graph.node:
        if each.op_type == "Gemm":
            nodes.append(node("MatMul", each.input[:2], [product := f"{each.name}/product"], each.name))
            nodes.append(node("Add", [product, each.input[2]], each.output))
        else:
            nodes.append(each)
    _set_nodes(model, nodes)
    onnx.save(model, path)
    return path


def _set_nodes(model, nodes):
    copies = [onnx.NodeProto.FromString(each.SerializeToString()) for each in nodes]
    model.graph.ClearField("node")
    model.graph.node.extend(copies)


def _rename(model, old, new):
    for each in model.graph.node:
        for names in each.input, each.output:
            names[:] = [new if name == old else name for name in names]


def plant(source, folder, fault, layer=2):
    """Writes the model with a fault. The first two leave the pass over the prompt right."""
    model = onnx.load(Path(source, "model.onnx"))
    if fault == "wrong positions":  # each step counts from 0
        _rename(model, "position_ids", "wrong")
        first = [node("ReduceMin", ["position_ids"], ["least"]), node("Sub", ["position_ids", "least"], ["wrong"])]
        _set_nodes(model, [*first, *model.graph.node])
    elif fault == "stale cache":  # one layer's values grow by their first entry again
        present, past = f"present.{layer}.value", f"past_key_values.{layer}.value"
        _rename(model, present, "renewed")
        numbers = {"zero": [0], "two": [2]}
        model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in numbers.items())
        model.graph.node.extend(
            [
                node("Shape", ["input_ids"], ["count"], start=1),
                node("Slice", ["renewed", "zero", "count", "two"], ["old"]),
                node("Concat", [past, "old"], [present], axis=2),
            ]
        )
    else:  # the weights of one layer's last product keep three levels
        weights = {each.name: each for each in model.graph.initializer}
        names = f"layers.{layer}/mlp/down_proj", f"h.{layer}/mlp/c_proj"
        product = next(
            each
            for each in model.graph.node
            if any(name in each.name for name in names) and each.op_type.startswith(("MatMul", "Gemm"))
        )
        values = numpy_helper.to_array(tensor := weights[product.input[1]])
        step = 4 * values.std()
        tensor.raw_data = (np.round(values / step).clip(-1, 1) * step).astype(values.dtype).tobytes()
    onnx.save(model, _new_folder(source, folder))
    return folder
