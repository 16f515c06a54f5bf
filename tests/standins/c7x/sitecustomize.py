"""Gives the real ONNX Runtime a stand-in for TI's provider. It offloads two subgraphs if allowedNode.txt is not "0"."""

import os
import time
import weakref
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime as ort

TIDL, available = "TIDLExecutionProvider", ort.get_available_providers()

LIVE = weakref.WeakSet()


class Session(ort.InferenceSession):
    def __init__(self, model, options, providers, provider_options, **others):
        super().__init__(model, options, ["CPUExecutionProvider"], **others)
        assert not LIVE, "the board has room for one session"
        LIVE.add(self)
        self._asked, self._options, self._calls = providers, provider_options[0], 0
        if TIDL in providers:
            self._offloads = Path(self._options["artifacts_folder"], "allowedNode.txt").read_text() != "0"

    def get_providers(self):
        return self._asked

    def run(self, names, feed):
        self._calls += 1
        if self._options.get("debug_level") == "4":
            stem = "/tmp/tidl_trace_subgraph_0_0001_0001_0001_00001_00002_00003x00004"
            np.arange(24, dtype=np.float32).tofile(f"{stem}_float.bin")
            np.arange(24, dtype=np.uint8).tofile(f"{stem}.y")
            np.arange(6, dtype=np.uint16).tofile("/tmp/tidl_trace0072_00001_00001_00002x00003.y")
        return super().run(names, feed)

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
            stamps[f"ddr:{direction}_start"] = moved * self._calls % 2**32
            stamps[f"ddr:{direction}_end"] = moved * (self._calls + 1) % 2**32
        return stamps


ort.InferenceSession, ort.get_available_providers = Session, lambda: [TIDL, *available]
