"""Reads Collective Knowledge's experiment records: `ckp-ID.0001.json`, and its flat form `ckp-ID.flat.json`."""

import json
import re
from dataclasses import replace
from typing import Any

from ..results import RunError, RunResult
from . import ck
from .imported import Imported

MARK = r'(?s)\A\s*\{.*"(characteristics_list"\s*:|##characteristics#)'
# The other files of an experiment: a point's features, in either form, and the pipeline.
SETTINGS_MARK = r'(?s)\A\s*\{.*"(choices_order"\s*:|##choices#)'
_FLAT = re.compile(r"##(characteristics#run|choices#env)#(?:per_layer_info@(\d{1,6})#)?([^#@]+)#all")


def parse(text: str) -> list[Imported]:
    """Reads a run for each repetition. Raises ValueError."""
    document = json.loads(text)
    if "characteristics_list" not in document:
        document = _unflattened(document)
    repetitions = document["characteristics_list"]
    choices = _table(document, "choices")
    if not isinstance(repetitions, list) or not repetitions:
        raise ValueError("it has no repetitions, so nothing was measured")
    env = {key: value for key, value in _table(choices, "env").items() if isinstance(value, str | int | float)}
    # The model's own file has a temporary name, so its weights stand for it.
    settings = [
        str(value).rpartition("/")[2] if key.endswith("_WEIGHTS") else f"{key}={value}"
        for key, value in sorted(env.items())
        if not key.startswith("CK_CAFFE_MODEL")
    ]
    return [_run(repetition, env, settings) for repetition in repetitions]


def _table(document: Any, key: str) -> dict[str, Any]:
    table = document.get(key) if isinstance(document, dict) else None
    return table if isinstance(table, dict) else {}


def _run(repetition: Any, env: dict[str, Any], settings: list[str]) -> Imported:
    run, compiled = _table(repetition, "run"), _table(repetition, "compile")
    batch = str(env.get("CK_CAFFE_BATCH_SIZE")).removesuffix(".0")
    conditions = {"implicit_batch": int(batch)} if re.fullmatch(r"[1-9][0-9]{0,8}", batch) else {}
    if "no" in (run.get("run_success"), compiled.get("compilation_success")):
        reason = run.get("fail_reason") or compiled.get("fail_reason") or "it gives no reason"
        error = RunError("job", f"CK recorded a failure: {str(reason)[:1500]}")
        return Imported("tensorrt", RunResult(error=error, conditions=conditions), settings=settings)
    if "per_layer_info" not in run:
        raise ValueError("a run in it has no per_layer_info, as tensorrt-time's do; name its figures with `spec`")
    result = ck.read_document(run)
    result = replace(result, conditions=result.conditions | conditions)
    return Imported("tensorrt", result, files={"ck": json.dumps(run).encode()}, settings=settings)


def _unflattened(flat: dict[str, Any]) -> dict[str, Any]:
    """Converts a flat record into a nested one.

    A key that ends in #all lists a value for each repetition that had one.
    """
    listed = [
        (match, value) for key, value in flat.items() if (match := _FLAT.fullmatch(key)) and isinstance(value, list)
    ]
    env = {match[3]: values[0] for match, values in listed if match[1] == "choices#env" and values}
    listed = [(match, values) for match, values in listed if match[1] != "choices#env"]
    if len(counts := {len(values) for _, values in listed}) != 1:
        raise ValueError("it does not list each figure for each repetition; import the point's ckp-ID.0001.json")
    runs: list[dict[str, Any]] = [{} for _ in range(counts.pop())]
    for at, run in enumerate(runs):
        layers: dict[int, dict[str, Any]] = {}
        for match, values in listed:
            (layers.setdefault(int(match[2]), {}) if match[2] else run)[match[3]] = values[at]
        run |= {"per_layer_info": [layers[index] for index in sorted(layers)]} if layers else {}
    return {"characteristics_list": [{"run": run} for run in runs], "choices": {"env": env}}
