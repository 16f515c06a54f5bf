"""Published models in the forms that people deploy, with real inputs.

Each file is made when it is first asked for, and kept in BENCHFLEET_CORPUS, by default ~/.cache/benchfleet-corpus.
"""

import fcntl
import os
import shutil
from pathlib import Path

import numpy as np

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

from . import exports, forms, inputs

CACHE = Path(os.environ.get("BENCHFLEET_CORPUS") or Path.home() / ".cache/benchfleet-corpus").absolute()
FORMS = "fp16", "qdq", "operator", "dynamic"
MODELS = {
    "resnet18": (exports.resnet18, inputs.imagenet),
    "resnet50": (exports.resnet50, inputs.imagenet),
    "minilm": (exports.minilm, inputs.sentences),
    "vit": (exports.vit, inputs.vit),
    "detr": (exports.detr, inputs.detr),
    "whisper": (exports.whisper, inputs.speech),
}


def _cached(path, make):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run side by side
        if not path.exists():
            make(draft := path.with_name(f"draft-{path.name}"))
            draft.rename(path)
    return path


def samples(name, calibration=False):
    """A folder with an .npz file for each sample. No sample is used both to calibrate and to check."""

    def write(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for sample, arrays in MODELS[name][1](calibration):
            np.savez(folder / f"{sample}.npz", **arrays)

    return _cached(CACHE / name / ("calibration" if calibration else "samples"), write)


def feeds(name, calibration=False):
    return {path.stem: dict(np.load(path)) for path in sorted(samples(name, calibration).iterdir())}


def model(name, form="fp32"):
    is_int8 = form not in ("fp32", "fp16")

    def write(path):
        if form == "fp32":
            MODELS[name][0](path)
        elif (name, form) == ("minilm", "dynamic"):
            exports.minilm(path, "model_quantized.onnx")
        elif form == "fp16":
            forms.fp16(model(name), path)
        elif form == "dynamic":
            forms.dynamic(model(name), path, name.startswith("resnet"))
        else:
            forms.static(model(name), path, form, feeds(name, calibration=True).values(), name.startswith("resnet"))
        if is_int8:
            forms.unsigned(path)

    return _cached(CACHE / name / (f"{form}-uint8.onnx" if is_int8 else f"{form}.onnx"), write)
