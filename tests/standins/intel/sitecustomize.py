"""Has the real OpenVINO list GPUs and an NPU that are not there. With STANDIN_FALLBACK, the CPU takes their place."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino

_PROPERTIES = {
    "GPU.0": {"FULL_DEVICE_NAME": "Intel(R) Arc(TM) Graphics (iGPU)", "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16"]},
    "GPU.1": {"FULL_DEVICE_NAME": "Intel(R) Arc(TM) A770 (dGPU)", "OPTIMIZATION_CAPABILITIES": ["FP32", "FP16"]},
    "NPU": {"FULL_DEVICE_NAME": "Intel(R) AI Boost", "OPTIMIZATION_CAPABILITIES": ["FP16", "INT8"]},
}


class Core(openvino.Core):
    @property
    def available_devices(self):
        return ["CPU", *_PROPERTIES]

    def get_property(self, device, name):
        return _PROPERTIES[device].get(name, {}) if device in _PROPERTIES else super().get_property(device, name)

    def compile_model(self, model, device, config):
        return super().compile_model(model, "CPU" if os.environ.get("STANDIN_FALLBACK") else device, config)


openvino.Core = Core
