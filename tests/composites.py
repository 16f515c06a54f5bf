"""Composite kernels and networks of our own, for the tests and benchmarks of graphs."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def kernel(inputs, ops, outputs=None, path="kernel.info"):
    """`inputs` has their shapes. An op is (type, operands, output, its shape, attributes); a number is a literal."""
    shapes = {**inputs, **{op[2]: op[3] for op in ops}}

    def tensor(name):
        if not isinstance(name, str):
            return {"tensor_name": "literal", "data_type": "float32", "shape": [1], "value": name}
        return {"tensor_name": name, "data_type": "float32", "shape": list(shapes.get(name, [1]))}

    entries = [
        {
            "name": type,
            "attr": [{"name": key, "value": value} for each in about for key, value in each.items()] or None,
            "input_desc": [[tensor(each)] for each in operands],
            "output_desc": [tensor(output)],
        }
        for type, operands, output, _, *about in ops
    ]
    document = {
        "composite": True,
        "op": Path(path).stem,
        "input_desc": [[tensor(name)] for name in inputs],
        "op_desc": entries,
        "output_desc": [tensor(name) for name in outputs or [ops[-1][2]]],
    }
    Path(path).write_text(json.dumps(document))
    return Path(path)


def softmax(path="softmax.info", rows=8, width=16):
    full, column, last = [rows, width], [rows, 1], {"axis": [-1], "keep_dims": True}
    ops = [
        ("ReduceMax", ["x"], "top", column, last),
        ("Sub", ["x", "top"], "shifted", full),
        ("Exp", ["shifted"], "raised", full),
        ("ReduceSum", ["raised"], "total", column, last),
        ("RealDiv", ["raised", "total"], "y", full),
    ]
    return kernel({"x": full}, ops, path=path)


def random_kernel(random, count, path="random.info"):
    """Each op reads recent tensors, so there are chains, forks and diamonds. Values stay near 1."""
    shapes, ops = {"a": [6, 6], "b": [6, 6]}, []
    for at in range(count):
        first, second = (list(shapes)[-1 - random.randint(min(len(shapes), 5))] for _ in range(2))
        type = random.choice(["Tanh", "Tanh", "Maximum", "Minimum", "Sub", "ReduceMax", "Transpose", "MatMul"])
        if type == "MatMul":
            op = [first, "a"] if shapes[first][1] == 6 else ["a", "b"]
            op = op, [shapes.get(op[0], [6])[0], 6]
        elif type == "ReduceMax":
            axis = int(random.randint(2))
            op = [first], [1 if each == axis else size for each, size in enumerate(shapes[first])], {"axis": [axis]}
        elif type == "Transpose":
            op = [first], shapes[first][::-1], {"perm": [1, 0]}
        elif type == "Tanh":
            op = [first], shapes[first]
        else:
            op = [first, second], list(np.broadcast_shapes(shapes[first], shapes[second]))
        ops.append((str(type), op[0], f"t{at}", *op[1:]))
        shapes[f"t{at}"] = op[1]
        if len(shapes) > 8:
            del shapes[next(name for name in shapes if name not in "ab")]
    return kernel({"a": [6, 6], "b": [6, 6]}, ops, path=path)


def resnet50(path="resnet50.onnx"):
    """ONNX's light ResNet-50 with random weights, since its constant ones would hide a tensor in the wrong place."""
    model, random = onnx.load(LIGHT / "light_resnet50.onnx"), np.random.RandomState(0)
    graph, shapes = model.graph, {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        values = random.randn(*shape) / np.sqrt(shape[1:].prod()) if shape[1:].size else random.uniform(0.3, 0.6, shape)
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), node.output[0]))
        graph.node.remove(node)
    graph.output[0].name = graph.node.pop().input[0]  # the logits: a softmax would hide all but one
    model.ir_version = 4
    onnx.save(model, path)
    return Path(path)
