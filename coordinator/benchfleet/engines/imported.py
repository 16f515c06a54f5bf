"""Interprets the journal of a run that was imported, as an engine does that of one which it ran."""

import json
from collections.abc import Sequence
from dataclasses import replace

from benchfleet_protocol import typed
from benchfleet_protocol.journal import Journal

from ..analysis.summary import histogram, summarise
from ..analysis.warnings import UNSTABLE_ON_ACCELERATOR, timing_warnings
from ..formats.bodies import Tensors, read_trace
from ..results import Result, RunWarning, Summary, Trace
from ..units import shared_batch
from .passes import check_outputs


def interpret(journal: Journal) -> Result:
    result, trace = typed.load(Result, json.loads(journal.file("reported") or b"")), read_trace(journal)
    if result.error:
        return Result(error=result.error, conditions=result.conditions, metrics=result.metrics)
    if trace:
        told = result.summary and result.summary.warmup_iterations  # from 8.5, trtexec leaves those rows out
        summary = replace(summarise(trace), warmup_iterations=trace.warmup or told or 0)
        bins = histogram(trace, summary.latency_ms)
        if exact := journal.file("summary"):
            summary = replace(typed.load(Summary, json.loads(exact)), warmup_iterations=summary.warmup_iterations)
        result = replace(result, summary=summary, histogram=bins)
    return complete(result, trace, check_outputs(Tensors(journal, ("output",))))


def complete(result: Result, trace: Trace | None = None, doubts: Sequence[RunWarning] = ()) -> Result:
    """Adds what follows from another tool's figures: samples a second, and warnings."""
    summary, conditions, warnings = result.summary, result.conditions, list(doubts)
    if summary:
        batch = conditions.get("implicit_batch") or shared_batch(conditions.get("shapes", {}))
        summary = replace(
            summary, samples_per_s=batch * summary.throughput_qps if batch and summary.throughput_qps else None
        )
        streams = conditions.get("timing", {}).get("streams", 1)
        warnings += timing_warnings(summary, trace, UNSTABLE_ON_ACCELERATOR, streams)
    found = {warning.code for warning in warnings}
    return replace(
        result, summary=summary, warnings=[each for each in result.warnings if each.code not in found] + warnings
    )
