"""Published models that generate tokens, as their usual exporters write them, with transformers' own tokens.

The two exporters need different releases of transformers, so each gets a virtual environment in the corpus.
"""

import json
import subprocess
import sys
from pathlib import Path

from . import CACHE, _cached

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper-tiny": "openai/whisper-tiny",
}
TOOLS = {
    "optimum": ["optimum-onnx[onnxruntime]==0.1.0", "scipy", "gguf"],
    "genai": ["onnxruntime-genai==0.18.0", "transformers>=5", "onnx-ir", "onnx", "tqdm"],
}
PROMPT = "The capital of France is"
NEW_TOKENS = 32


def python(tool):
    def install(folder):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "torch==2.13.0", *TOOLS[tool]], check=True)

    return _cached(CACHE / "tools" / tool, install) / "bin/python"


def _run(tool, *arguments):
    subprocess.run([python(tool), *map(str, arguments)], check=True, stdout=sys.stderr)


def _step(tool, function, *arguments):
    _run(tool, Path(__file__).with_name("decoder_steps.py"), function, *arguments)


def optimum(name):
    """Returns the folder that Optimum exports."""
    task = "automatic-speech-recognition" if "whisper" in name else "text-generation"
    command = "-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", REPOSITORIES[name]
    return _cached(CACHE / name / "optimum", lambda out: _run("optimum", *command, "--task", f"{task}-with-past", out))


def genai(name="smollm2", precision="int4"):
    """Returns the folder that onnxruntime-genai's builder writes."""

    def build(out):
        flags = "-p", precision, "-e", "cpu", "-c", CACHE / "tools/genai-cache", "--extra_options", "hf_token=false"
        _run("genai", "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORIES[name], "-o", out, *flags)

    return _cached(CACHE / name / f"genai-{precision}", build)


def gguf(name="smollm2"):
    return _cached(CACHE / name / "f16.gguf", lambda out: _step("optimum", "gguf", REPOSITORIES[name], out))


def expected(name):
    """Returns a folder with the `prompt` and greedy `tokens` of transformers, and Whisper's features of speech."""
    folder = _cached(
        CACHE / name / "expected", lambda out: _step("optimum", "greedy", REPOSITORIES[name], PROMPT, NEW_TOKENS, out)
    )
    return folder, json.loads((folder / "tokens.json").read_text())
