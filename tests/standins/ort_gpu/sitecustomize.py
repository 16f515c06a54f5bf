"""Gives the real ONNX Runtime stand-ins for its CUDA and TensorRT providers, on the stand-in for the driver.

The CPU computes. As in the real providers, a node's time in a profile is that of its launch, the GPU's own times are
there only in a build with CUPTI (STANDIN_CUPTI), and the first call does what loading left undone. The file
STANDIN_EVENTS has a line for each engine that is built, and for each output that is bound on the GPU.
"""

import importlib.util
import json
import os
import re
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

spec = importlib.util.spec_from_file_location("driver_standin", Path(__file__).parent.parent / "site/sitecustomize.py")
spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
LACKS = {TENSORRT: {"Tanh", "Det"}, CUDA: {"Det"}, CPU: set()}
LAUNCH_US, GPU_US, FIRST_CALL_S = 7, {"MatMul": [400, 100]}, 0.3
OPTIONS = {
    CUDA: "device_id|gpu_mem_limit|cudnn_conv_algo_search|do_copy_in_default_stream|enable_cuda_graph|use_tf32",
    TENSORRT: "device_id|trt_(fp16_enable|engine_cache_(enable|path)|profile_(min|opt|max)_shapes|auxiliary_streams)",
}


class Session(ort.InferenceSession):
    def __init__(self, model, options, providers, provider_options, **others):
        self._given = dict(zip(providers, provider_options, strict=True))
        for provider, given in self._given.items():
            for key in given:
                if not re.fullmatch(OPTIONS[provider], key):
                    raise RuntimeError(f'Unknown provider option: "{key}".')
        if TENSORRT in providers and "tensorrt_libs" not in sys.modules:
            print("Failed to load library libonnxruntime_providers_tensorrt.so with error: libnvinfer.so.10: not found")
            del self._given[TENSORRT]
        if TENSORRT in self._given and options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes.")
        super().__init__(model, options, [CPU], **others)
        self._cold = set(self._given) != {CPU}

    def get_providers(self):
        return list(dict.fromkeys([*self._given, CPU]))

    def io_binding(self):
        binding = super().io_binding()
        bind = binding.bind_output

        def bind_output(name, device_type="cpu", device_id=0):
            if device_type != "cpu":
                with open(os.environ.get("STANDIN_EVENTS", os.devnull), "a") as file:
                    print(f"{name.partition('.')[0]}:{device_type}:{device_id}", file=file)
            bind(name)

        binding.bind_output = bind_output
        return binding

    def run_with_iobinding(self, binding):
        if self._cold and not self._has_cached_engine():
            time.sleep(FIRST_CALL_S)
        self._cold = False
        super().run_with_iobinding(binding)

    def _has_cached_engine(self):
        if TENSORRT not in self._given:
            return False
        given = self._given[TENSORRT]
        engine = Path(given.get("trt_engine_cache_path", "."), "graph.engine")
        outputs, caching = str([output.name for output in self.get_outputs()]), given.get("trt_engine_cache_enable")
        if caching == "True" and engine.exists():
            assert engine.read_text() == outputs, "this engine is another graph's"
            return True
        with open(os.environ.get("STANDIN_EVENTS", os.devnull), "a") as file:
            print("built", file=file)
        if caching == "True":
            engine.parent.mkdir(exist_ok=True)
            engine.write_text(outputs)
        return False

    def end_profiling(self):
        path = Path(super().end_profiling())
        events = [gpu_event for event in json.loads(path.read_text()) for gpu_event in self._on_gpu(event)]
        path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
        return str(path)

    def _on_gpu(self, event):
        yield event
        if event["cat"] != "Node":
            return
        op = event["args"]["op_name"]
        provider = event["args"]["provider"] = next(name for name in self.get_providers() if op not in LACKS[name])
        if provider != CPU:
            event["dur"] = LAUNCH_US
            for duration in GPU_US.get(op, [20]) if os.environ.get("STANDIN_CUPTI") else []:
                args = {"stream": "14", "op_name": op, "parent_name": event["name"]}
                yield {"cat": "Kernel", "dur": duration, "ts": event["ts"] + 50, "name": "kernel<float>", "args": args}


ort.InferenceSession, ort.get_available_providers = Session, lambda: [TENSORRT, CUDA, CPU]
