"""Reads the JSON of llama.cpp's llama-bench, which times a prompt and generated tokens in separate tests."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchfleet_protocol import serde

from ..analysis.summary import stats
from ..results import Generation, Metric, RunResult
from .imported import Imported

ENGINE = "llamacpp"
MARK = r'"n_gen"\s*:'
TABLE = r"(?m)^\| *model +\|.*\| *t/s *\|$|^build_commit,build_number,"  # its other forms, which lack the samples
_NO_SETTING = r"n_prompt|n_gen|n_depth|test_time|(avg|stddev|samples)_(ns|ts)"
# llama-bench's names for the conditions that all engines have.
_SHARED = {"build_number": "engine_version", "n_threads": "threads", "model_filename": "model_file"}


@dataclass(frozen=True)
class Test:
    """A test's sizes, and the time of each repetition. `n_depth` tokens were in the cache before it."""

    n_prompt: int
    n_gen: int
    samples_ns: list[float]
    n_depth: int = 0

    @property
    def name(self) -> str:
        """Its name in llama-bench's own table, such as `tg128 @ d512`."""
        parts = [f"{kind}{count}" for kind, count in (("pp", self.n_prompt), ("tg", self.n_gen)) if count]
        return "+".join(parts) + (f" @ d{self.n_depth}" if self.n_depth else "")

    @property
    def tokens_per_s(self) -> float:
        """All tokens over all time. llama-bench's own figure is a mean of rates, which is higher."""
        return 1e9 * (self.n_prompt + self.n_gen) * len(self.samples_ns) / sum(self.samples_ns)


def parse(text: str) -> list[tuple[Test, dict[str, Any]]]:
    """Returns each test with its conditions, from JSON or JSON lines. Log lines between them are passed over."""
    decoder, tests, end = json.JSONDecoder(), [], 0
    for start in re.finditer(r'\{\s*"', text):
        if start.start() >= end:
            row, end = decoder.raw_decode(text, start.start())
            test = serde.load(Test, row)
            sizes = test.n_prompt, test.n_gen, test.n_depth
            if min(sizes) < 0 or not any(sizes[:2]) or min(test.samples_ns, default=0) < 1:
                raise ValueError("a test has no tokens or no times")
            tests.append((test, _conditions(row)))
    if not tests:
        raise ValueError("it has no test")
    if re.search(r"(?m)^\s*\[\s*(\{|$)", text) and not re.match(r"(?s).*?^\s*\]|\s*\]", text[end:], re.MULTILINE):
        raise ValueError("its list of tests is cut short; llama-bench may have failed")
    return tests


def _conditions(row: dict[str, Any]) -> dict[str, Any]:
    settings = serde.load(
        dict[str, Any], {key: item for key, item in row.items() if not re.fullmatch(_NO_SETTING, key)}
    )
    shared = {name: settings.pop(key) for key, name in _SHARED.items() if key in settings}
    if "engine_version" in shared:  # a build from an archive has the number 0 or 1, so the commit is needed too
        shared["engine_version"] = f"b{shared['engine_version']}-{settings.pop('build_commit', 'unknown')}"
    return {**shared, "llama_bench": settings}


def generation(tests: list[Test], prompt_tokens: int, new_tokens: int) -> Generation:
    """Returns the figures of a test of the prompt, of generating, or of one of each.

    llama-bench has no time to first token and no time for single tokens. A test of both at once gives neither rate.
    """
    figures = Generation(prompt_tokens, new_tokens, batch=1)
    for test in tests:
        if not test.n_gen:
            figures = replace(figures, prefill_tokens_per_s=test.tokens_per_s)
        elif not test.n_prompt:
            per_token_ms = np.array(test.samples_ns, float) / test.n_gen / 1e6
            figures = replace(figures, tpot_ms=stats(per_token_ms), decode_tokens_per_s=test.tokens_per_s)
    return figures


def imported_runs(text: str) -> list[Imported]:
    """Returns a run for each test. Each has the metric `tokens_per_s`, so that all can be compared by one name."""
    runs = []
    for test, conditions in parse(text):
        figures = generation([test], test.n_prompt or test.n_depth, test.n_gen)
        sizes = {"prompt_tokens": figures.prompt_tokens, "new_tokens": figures.new_tokens, "batch": 1}
        result = RunResult(
            generation=figures,
            metrics={"tokens_per_s": Metric(test.tokens_per_s, "tokens/s", "higher")},
            conditions={**conditions, "generate": sizes},
        )
        settings = {**conditions["llama_bench"], **{key: conditions.get(key) for key in ("threads", "model_file")}}
        words = [f"{key}={value}" for key, value in settings.items() if key not in ("model_size", "model_n_params")]
        runs.append(Imported(ENGINE, result, settings=words, case=test.name))
    return runs
