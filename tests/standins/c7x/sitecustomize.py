"""Gives the real ONNX Runtime a stand-in for TI's provider. It offloads two subgraphs if allowedNode.txt is not "0".

The network file is JSON: the `layers` to trace, and whether the graph `verifies`. STANDIN_MACHINE is the processor,
STANDIN_VERSION the runtime's, STANDIN_LOG_READER whether TI's log reader is installed, and the file STANDIN_FIRMWARE
has a line for each network that the C7x was told to create or to release.
"""

import json
import os
import platform
import time
import weakref
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime as ort

TIDL, available = "TIDLExecutionProvider", ort.get_available_providers()
LOG_READER = "/opt/vision_apps/vx_app_arm_remote_log.out"
FIRMWARE = os.environ.get("STANDIN_FIRMWARE", os.devnull)
LIVE = weakref.WeakSet()


def tell_firmware(what, path=FIRMWARE, open=open):  # which are there even while Python exits
    with open(path, "a") as file:
        print(what, file=file)


def trace(id, dtype, shape, core="C7x_1_", subgraph="_subgraph_0_", padding=None, floats=True):
    """With `padding`, the batch lies side by side in the device. The name tells of that, but the file has it undone."""
    values = np.arange(np.prod(shape)).astype(dtype)
    *outer, height, width = shape
    if padding is not None:
        outer[0], width = 1, outer[0] * width + (outer[0] - 1) * padding
    stem = f"/tmp/{core}tidl_trace{subgraph}{id:04}_{'_'.join(f'{size:05}' for size in outer)}_{width:05}x{height:05}"
    if values.itemsize == 4:  # whatever its type
        values.tofile(f"{stem}_float.bin")
        return
    values.tofile(f"{stem}.y")
    if floats:
        (values.astype(np.float32) / 2).tofile(f"{stem}_float.bin")


class Session(ort.InferenceSession):
    def __init__(self, model, options, providers, provider_options, **others):
        if others and ort.__version__ == "1.7.0":
            raise TypeError(f"__init__() got an unexpected keyword argument {next(iter(others))!r}")
        super().__init__(model, options, ["CPUExecutionProvider"], **others)
        assert not LIVE, "the board has room for one session"
        LIVE.add(self)
        self._asked, self._options, self._calls, self._network = providers, provider_options[0], 0, {}
        if TIDL in providers:
            folder = Path(self._options["artifacts_folder"])
            self._offloads = (folder / "allowedNode.txt").read_text() != "0"
            self._network = json.loads((folder / "subgraph_0_tidl_net.bin").read_text())
            print("  0.001 s:  VX_ZONE_ERROR:Enabled")
            tell_firmware("created")
            if not self._network.get("verifies", True):
                print("TIDL_RT_OVX: ERROR: Verify OpenVX graph failed")

    def __del__(self, tell=tell_firmware):
        if TIDL in getattr(self, "_asked", ()):
            tell("released")

    def get_providers(self):
        return self._asked

    def run(self, names, feed):
        self._calls += 1
        if self._options.get("debug_level") == "4":
            if os.environ.get("STANDIN_LOG_READER") and not log_reader_runs():
                os._exit(70)  # a board would wait for ever
            for layer in self._network["layers"]:
                trace(**layer)
        outputs = super().run(names, feed)
        return outputs if self._network.get("verifies", True) else [np.zeros_like(output) for output in outputs]

    def get_TI_benchmark_data(self):
        time.sleep(0.01)
        stamps = {"ts:run_start": (now := 10**15 + 10**6 * self._calls), "ts:run_end": now + 5000}
        for number, subgraph in enumerate(
            ["0", "logits_out"] if self._offloads and os.environ.get("TIDL_RT_PERFSTATS") else []
        ):
            for step, start, end in ("copy_in", 10, 30), ("proc", 30, 530), ("copy_out", 530, 540):
                stamps[f"ts:subgraph_{subgraph}_{step}_start"] = now + 1000 * number + start
                stamps[f"ts:subgraph_{subgraph}_{step}_end"] = now + 1000 * number + end
        for direction, moved in ("read", 1_500_000_000), ("write", 2_000_000):
            moved *= os.environ.get("TIDL_RT_DDR_STATS") != "0"
            stamps[f"ddr:{direction}_start"] = moved * self._calls % 2**32
            stamps[f"ddr:{direction}_end"] = moved * (self._calls + 1) % 2**32
        return stamps


def log_reader_runs():
    return Path(os.environ["STANDIN_LOG_READER"]).exists()


if os.environ.get("STANDIN_LOG_READER"):
    os.path.exists = lambda path, exists=os.path.exists: path == LOG_READER or exists(path)
platform.machine = lambda: os.environ.get("STANDIN_MACHINE", "aarch64")
ort.__version__ = os.environ.get("STANDIN_VERSION", "1.15.0")
ort.InferenceSession = Session
compiler = [] if os.environ.get("STANDIN_COMPILER") == "absent" else ["TIDLCompilationProvider"]
ort.get_available_providers = lambda: [TIDL, *compiler, *available]
