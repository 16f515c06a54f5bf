"""The built-in engines pass the suite that plug-ins do. TensorRT and TIDL run on their stand-ins."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import boards
import gpus
import tflite_models
from benchfleet.testing import EngineConformance, Example
from helpers import needed_package

pytestmark = pytest.mark.extended

EXPORT = """
import sys, numpy as np, torch
torch.manual_seed(0)
net, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)), torch.randn(1, 64)
torch.export.save(torch.export.export(net, (x,)), sys.argv[1] + "/example.pt2")
with torch.no_grad():
    np.savez(sys.argv[1] + "/values.npz", input=x, linear=net[:1](x), relu=net[:2](x), linear_1=net(x))
"""


class TestOnnxRuntime(EngineConformance):
    engine = "onnxruntime"


class TestOpenVino(EngineConformance):
    engine = "openvino"

    def example(self, folder):
        needed_package("openvino")
        return super().example(folder)


class TestOpenVinoIr(TestOpenVino):
    def example(self, folder):
        example = super().example(folder)
        import openvino

        openvino.save_model(openvino.Core().read_model(example.spec["model"]), folder / "ir/model.xml", False)
        return replace(example, spec={"model": str(folder / "ir")}, nodes=["first", "y"])  # it renames the last


class TestLiteRt(EngineConformance):
    engine = "litert"

    def example(self, folder):
        needed_package("ai_edge_litert")
        x, w1, w2 = (
            np.random.default_rng(0).uniform(-0.1, 0.1, shape).astype("f")
            for shape in ((1, 1024), (512, 1024), (8, 512))
        )
        graph = tflite_models.Graph()
        hidden = graph.add("FULLY_CONNECTED", [graph.input("x", [1, 1024]), graph.constant(w1), -1], "hidden", [1, 512])
        y = graph.add("FULLY_CONNECTED", [graph.add("RELU", [hidden], "relu"), graph.constant(w2), -1], "y", [1, 8])
        layers = {"hidden": x @ w1.T, "relu": (x @ w1.T).clip(0)}
        spec = {"model": str(graph.save(folder / "dense.tflite", y))}
        return Example(spec, {"x": x}, {"y": layers["relu"] @ w2.T}, layers, ["hidden", "y"])


class TestTensorRt(EngineConformance):
    engine = "tensorrt"

    def agent_config(self):
        return gpus.simulated()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    needed_package("torch")
    subprocess.run([sys.executable, "-c", EXPORT, folder := tmp_path_factory.mktemp("torch")], check=True)
    return folder


class TestTorch(EngineConformance):
    engine = "torch"

    @pytest.fixture(autouse=True)
    def _archive(self, exported):
        self.exported = exported

    def example(self, folder):
        (folder / "example.pt2").write_bytes((self.exported / "example.pt2").read_bytes())
        values = np.load(self.exported / "values.npz")
        inputs, outputs, layers = (
            {name: values[name] for name in names} for names in (["input"], ["linear_1"], ["linear", "relu"])
        )
        return Example({"model": str(folder / "example.pt2")}, inputs, outputs, layers, ["linear", "linear_1"])


class TestTidl(EngineConformance):
    engine = "tidl"

    def agent_config(self):
        return boards.am57x()

    def example(self, folder):
        frame = boards.frames()[0]
        output = 255 * (np.arange(10) == sum(frame) % 10).reshape(1, 1, 1, 10)  # as the stand-in's softmax gives
        spec = {"model": boards.model(), "options": {"quant_history_1": 0, "quant_history_2": 0}}
        return Example(spec, {"input": np.frombuffer(frame, np.uint8).reshape(1, 3, 4, 6)}, {"output": output})


class TestCommand(EngineConformance):
    engine = "command"

    def agent_config(self):
        return 'programs.sh = "sh"'

    def example(self, folder):
        return Example({"options": {"program": "sh", "args": ["-c", "true"]}})
