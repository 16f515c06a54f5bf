"""The loop that generates tokens, beside a bare one and onnxruntime-genai's; its memory; and a large model."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import benchfleet
from benchfleet_runner.engines.onnxruntime.graph import OrtGraph
from benchfleet_runner.recorder import Tensor
from benchfleet_runner.workloads.generate import Generator
from common import Row, in_turns, ratio
from corpus import decoders
from helpers import journal_of

PROMPT, NEW_TOKENS = [504, 3575, 282, 4649, 314], 32
VALUES = {"generate.prompt": PROMPT, "generate.new_tokens": NEW_TOKENS, "options.threads": 1, "timing.iterations": 3}

_GENAI = """
import json, sys, time
import onnxruntime_genai as og
folder, prompt, count = json.loads(sys.argv[1])
config = og.Config(folder)
config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
model, gaps = og.Model(config), []
for request in range(4):
    params = og.GeneratorParams(model)
    params.set_search_options(do_sample=False, min_length=len(prompt) + count, max_length=len(prompt) + count)
    generator, stamps = og.Generator(model, params), []
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        stamps.append(time.perf_counter())
    gaps += [later - earlier for earlier, later in zip(stamps, stamps[1:])] if request else []
print(json.dumps([1000 * sorted(gaps)[len(gaps) // 2], generator.get_sequence(0)[len(prompt) :].tolist()]))
"""


def bare_request(session: Any, empty: dict[str, Any]) -> tuple[float, list[int]]:
    """Generates with bound caches and nothing else. Returns the median time between tokens in ms, and the tokens."""
    names = {port.name for port in session.get_inputs()}
    presents = [name.replace("past_key_values", "present") for name in empty]
    cache = [ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype)) for dtype, shape in empty.values()]
    ids, past, stamps, tokens = np.array([PROMPT]), 0, [], []
    for _ in range(NEW_TOKENS):
        binding, total = session.io_binding(), past + ids.shape[1]
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
        if "position_ids" in names:
            binding.bind_cpu_input("position_ids", np.arange(past, total)[None])
        for name, value in zip(empty, cache, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in *presents, "logits":
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        binding.clear_binding_inputs()
        *cache, logits = binding.get_outputs()
        ids, past = logits.numpy()[:, -1:].argmax(-1), total
        stamps.append(time.perf_counter_ns())
        tokens.append(int(ids[0, 0]))
    return float(np.median(np.diff(stamps))) / 1e6, tokens


def _against_bare(client: benchfleet.Client, name: str, folder: Path) -> Row:
    """Both loops have one session and take turns, since two sessions differ by more than the loops do."""
    (run,) = client.run(folder, VALUES).runs
    settings, options = journal_of(client, run.id).attempt.settings["generate"], ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(folder / "model.onnx", options)
    graphs = {settings["stages"]["decode"]["file"]: OrtGraph(session, ("cpu", 0))}
    generator = Generator(settings, graphs, {"prompt": Tensor.from_numpy(np.array([PROMPT]))})
    assert bare_request(session, settings["empty"])[1] == run.generation.tokens

    def ours_ms() -> float:
        generator.request()
        return float(np.median(np.diff(generator.stamps[-NEW_TOKENS:]))) / 1e6

    pairs = in_turns(ours_ms, lambda: bare_request(session, settings["empty"])[0], 40)
    return ratio(f"time for a token of {name} / a bare bound loop's", pairs, "ms", most=1.02)


def token_loop() -> Iterator[Row]:
    folder = decoders.genai()

    def genai() -> list[Any]:
        command = [decoders.python("genai"), "-c", _GENAI, json.dumps([str(folder), PROMPT, NEW_TOKENS])]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    with benchfleet.connect() as client:
        yield _against_bare(client, "distilgpt2", decoders.optimum("distilgpt2"))
        yield _against_bare(client, "SmolLM2 in int4", folder)
        pairs = in_turns(lambda: client.run(folder, VALUES).runs[0].generation.itl_ms.median, lambda: genai()[0], 10)
        yield ratio("the same / onnxruntime-genai's own loop", pairs, "ms")
        same = np.mean(np.equal(client.run(folder, VALUES).runs[0].generation.tokens, genai()[1]))
        yield Row("the share of its tokens that are ours", same)


def token_memory() -> Iterator[Row]:
    with benchfleet.connect() as client:
        job = client.run(decoders.genai(), VALUES | {"timing.iterations": 200}), client.run(decoders.genai(), VALUES)
    peaks = tuple(each.runs[0].metrics["peak_memory_mib"].value for each in job)
    yield ratio("peak memory of 200 requests / of 3", [peaks], "MiB", most=1.02)


BENCHMARKS = token_loop, token_memory
