"""llama.cpp, for GGUF models, through the `llama-bench` that an agent lists among its programs."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob, DeviceId

from ...analysis.metrics import GENERATION_METRICS
from ...formats import gguf
from ...results import Metric, RunError, RunResult
from ..base import PROCESS_KEYS, Engine
from ..prepared import Prepared
from ..setup import ANY_CASE, Generate, Setup, SpecModel, Threads
from ..sources import FileResolver, identity

PROGRAM = "llama-bench"
REPETITIONS = 5
PRIMARY_METRIC = "decode_tokens_per_s"


class Options(SpecModel):
    threads: Threads | None = None
    gpu_layers: Annotated[int, Field(ge=1)] | None = None  # by default all
    flash_attention: bool | None = None
    cache_type: Annotated[Literal["f16", "bf16", "q8_0", "q4_0"], ANY_CASE] | None = None


class LlamaCpp(Engine):
    options_type = Options
    models = "a GGUF model"
    suffixes = (".gguf",)
    kinds = "cpu", "cuda"
    spec_keys = PROCESS_KEYS | {"generate", "timing.iterations", "timing.warmup"}
    hints: ClassVar = {
        "timing": "llama-bench repeats each test for timing.iterations",
        **dict.fromkeys(("collect", "inputs", "tolerance", "data"), "llama-bench gives only times"),
    }

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        from ..generation import check_context
        from ..prompts import DEFAULT_TOKENS

        generate = setup.generate or Generate()
        if generate.prompt or (generate.batch or 1) > 1:
            message = "llama-bench feeds random tokens to one sequence, so give only prompt_tokens and new_tokens"
            raise BadInput(f"generate: {message}", "unsupported")
        if "warmup" in setup.timing.model_fields_set and setup.timing.warmup:
            raise BadInput("timing.warmup: llama-bench warms up once, and can only be told 0", "unsupported")
        if options.cache_type in ("q8_0", "q4_0") and options.flash_attention is False:
            raise BadInput("options.cache_type: llama.cpp quantises its cache only with flash_attention", "conflict")
        sizes = {"prompt_tokens": generate.prompt_tokens or DEFAULT_TOKENS, "new_tokens": generate.new_tokens}
        check_context(sizes["prompt_tokens"], generate.new_tokens, gguf.context_length(sources.locate(setup.model)))
        files = _files(setup.model, sources)
        test = {**sizes, "repetitions": setup.timing.iterations or REPETITIONS, "warmup": bool(setup.timing.warmup)}
        return Prepared(
            files,
            settings={"model": min(files), "test": test, "options": options.model_dump()},
            conditions={"model_sha256": identity(files), "generate": {**sizes, "batch": 1}, "lead": PRIMARY_METRIC},
            kinds=["cuda"] if options.gpu_layers else list(self.kinds),
            metrics=[
                *(name for name in GENERATION_METRICS if not name.startswith(("ttft_ms", "itl_ms"))),
                *("peak_memory_mib", "peak_gpu_memory_mib", "power_w", "wall_s"),
            ],
            primary_metric=PRIMARY_METRIC,
            has_timing_loop=False,
            programs=[PROGRAM],
        )

    def interpret(self, journal: Journal) -> RunResult:
        from ...analysis import telemetry
        from ...formats import llama_bench
        from ...journal import passes
        from ...journal.readers import read_sensor_readings

        asked, (ended,) = journal.attempt.settings["test"], journal.headers("program")
        try:
            tests = [test for name in ("prefill", "decode") for test in llama_bench.parse(_text(journal, name))]
        except (ValueError, RecursionError) as error:
            return RunResult(error=RunError("job", f"{PROGRAM}'s output cannot be read: {error}"))
        conditions: dict[str, Any] = tests[-1][1]
        if DeviceId("", journal.attempt.device).kind != "cpu" and not conditions["llama_bench"].get("gpu_info"):
            message = f"{PROGRAM} found no GPU, so the figures would be the CPU's; list a build that has CUDA"
            return RunResult(error=RunError("job", message))
        sensed = telemetry.assess(read_sensor_readings(journal), (0, ended["duration_ns"]))
        wall = Metric(ended["duration_ns"] / 1e9, "s", "lower")
        return replace(
            sensed,
            generation=llama_bench.generation([test for test, _ in tests], asked["prompt_tokens"], asked["new_tokens"]),
            metrics={**passes.metrics(journal), "wall_s": wall, **sensed.metrics},
            conditions=conditions | sensed.conditions,
            warnings=[*passes.warnings(journal), *sensed.warnings],
        )


ENGINE = LlamaCpp()


def _text(journal: Journal, name: str) -> str:
    return (journal.file(name) or b"").decode(errors="replace")


def _files(reference: str, sources: FileResolver) -> dict[str, Blob]:
    """Returns the model's file, or all its parts if it is split, which llama.cpp finds by their names."""
    if not (split := re.fullmatch(r"(?s)(.*)-\d{5}-of-(\d{5})\.gguf", reference.rpartition("/")[2])):
        return {"model/model.gguf": sources.blob(sources.locate(reference))}
    endings = [f"-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]
    return {f"model/model{ending}": sources.blob(sources.sibling(reference, split[1] + ending)) for ending in endings}
