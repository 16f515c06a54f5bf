"""The ONNX Runtime engine."""

from __future__ import annotations

import glob
import os
from typing import Any

# numpy's BLAS threads would spin for a while after they start, and nothing here uses them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TIDL_RT_PERFSTATS"] = "1"  # without which TI's provider keeps no time stamps

import numpy as np
import onnxruntime as ort

from ...cuda import devices
from . import tidl_provider
from .profiler import CUDA
from .session import OrtSession

create_session = OrtSession


def probe() -> dict[str, Any]:
    # A release that was built for NumPy 1 may import beside NumPy 2, and crash only when it gives its first array.
    ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32)).numpy()
    providers = ort.get_available_providers()
    report = tidl_provider.probe(ort.__version__, providers)
    gpus = devices.usable() if CUDA in providers else {}
    site = os.path.dirname(os.path.dirname(ort.__file__))
    if CUDA not in providers and glob.glob(os.path.join(glob.escape(site), "onnxruntime_gpu-*.dist-info")):
        report["note"] = (
            "has no CUDA provider, since the package onnxruntime has overwritten onnxruntime-gpu: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    offered = {"cpu": {}, **gpus, **report["devices"]}
    return {**report, "version": ort.__version__, "devices": offered, "features": ["ort_format", "generate"]}
