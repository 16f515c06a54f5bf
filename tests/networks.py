"""A small residual network with random weights, its samples, and its fp16 and int8 forms by ONNX Runtime's tools."""

from pathlib import Path

import numpy as np

import models
from corpus import forms
from models import graph, node, port

SAMPLE, DATA = {"inputs.x.file": "samples/s0.npy"}, {"data.files": "samples"}


def feeds():
    """Blotches rather than noise, so that the classes differ from one to the next."""
    blotches = np.random.RandomState(1).randn(8, 1, 3, 2, 2).astype(np.float32)
    return [{"x": each.repeat(4, 2).repeat(4, 3)} for each in blotches]


def residual(path="float.onnx", **options):
    """Writes its samples too."""
    chance, weights = np.random.RandomState(0), {}

    def convolution(number, source, channels):
        weights[f"w{number}"] = (chance.randn(16, channels, 3, 3) / np.sqrt(4.5 * channels)).astype(np.float32)
        return node("Conv", [source, f"w{number}"], [f"conv{number}_out"], f"conv{number}", pads=[1] * 4)

    def step(op, name, *sources):
        return node(op, [f"{each}_out" for each in sources], [f"{name}_out"], name)

    nodes = [convolution(0, "x", 3), step("Relu", "relu0", "conv0")]
    nodes += [convolution(1, "relu0_out", 16), step("Relu", "relu1", "conv1")]
    nodes += [convolution(2, "relu1_out", 16), step("Add", "sum", "conv2", "relu0"), step("Relu", "relu2", "sum")]
    nodes += [step("GlobalAveragePool", "pool", "relu2"), step("Flatten", "flatten", "pool")]
    nodes += [node("Gemm", ["flatten_out", "w", "bias"], ["logits"], "fc", transB=1)]
    weights |= {"w": chance.randn(10, 16).astype(np.float32), "bias": np.full(10, -10, np.float32)}
    Path("samples").mkdir(exist_ok=True)
    for number, feed in enumerate(feeds()):
        np.save(f"samples/s{number}.npy", feed["x"])
    ports = [port("x", shape=["batch", 3, 8, 8])], [port("logits", shape=["batch", 10])]
    return models.save(graph(nodes, *ports, **weights), path, **options)


def quantised(form, weights="uint8"):
    """Static forms may have `weights` of int7, or of int8, which alone give other results on x86 without VNNI."""
    source, path = residual(), f"{form}.onnx"
    if form == "fp16":
        forms.fp16(source, path)
    elif form == "dynamic":
        forms.dynamic(source, path, whole=True)
    else:
        forms.static(source, path, form, feeds(), whole=True, reduce_range=weights == "int7")
        if weights == "uint8":
            forms.unsigned(path)
    return path
