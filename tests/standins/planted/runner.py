import os
import signal
from pathlib import Path

import numpy as np
import onnxruntime

from benchfleet_runner.session import Session, Tensor

SPEC_KEYS = [f"options.{key}" for key in ("wrong", "inexact", "nan", "crash", "refuse")]


def probe():
    return {"version": "1.0", "devices": {"cpu": {}}}


def planted(path, options):
    """Returns the model's bytes with the faults. onnx is slow to import, so that waits until it is needed."""
    data = Path(path).read_bytes()
    names = [*options["wrong"], *options["refuse"], options["crash"], options["inexact"], options["nan"]]
    if not any(name and name.encode() in data for name in names):
        return data
    import onnx

    def scale(node, factor):
        graph = model.graph
        name, place = node.output[0], list(graph.node).index(node)
        node.output[0] = f"{name} as it should be"
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(factor, np.float32), f"{name} factor"))
        graph.node.insert(place + 1, onnx.helper.make_node("Mul", [node.output[0], f"{name} factor"], [name]))

    model = onnx.load_from_string(data)
    nodes, outputs = {node.name: node for node in model.graph.node}, {port.name for port in model.graph.output}
    for name, complaint in zip(options["refuse"], ["has an unsupported attribute", "is too wide"], strict=False):
        if name in nodes:
            raise ValueError(f"node {list(nodes).index(name)}, {name}, {complaint}")
    if options["crash"] and options["crash"] in nodes:
        os.kill(os.getpid(), signal.SIGSEGV)
    if options["wrong"] and all(name in nodes for name in options["wrong"]):
        *fused, last = (nodes[name] for name in options["wrong"])
        if not any(node.output[0] in outputs for node in fused):
            scale(last, 1.1)
    for key, factor in ("inexact", 1.0005), ("nan", np.nan):
        if options[key] and options[key] in nodes:
            scale(nodes[options[key]], factor)
    return model.SerializeToString()


class PlantedSession(Session):
    def load(self):
        self.recorder.conditions(engine_version="1.0")
        model = planted(self.settings["model"], self.settings["options"])
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.intra_op_num_threads = 1
        folder = os.path.dirname(self.settings["model"])
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        self._session = onnxruntime.InferenceSession(model, settings)

    def bind(self, inputs):
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}

        def step():
            self._results = self._session.run(self.settings["output_names"], feed)

        return step

    def outputs(self):
        return dict(zip(self.settings["output_names"], map(Tensor.from_numpy, self._results), strict=True))


create_session = PlantedSession
