"""Interprets the journal of an imported run, as an engine interprets that of its own run."""

import json
from collections.abc import Sequence
from dataclasses import replace

from benchfleet_protocol import serde
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.util.units import shared_batch

from ..analysis.summary import histogram, summarise
from ..analysis.warnings import UNSTABLE_ON_ACCELERATOR, timing_warnings
from ..journal.passes import check_outputs
from ..journal.readers import Tensors, read_trace
from ..results import RunResult, RunWarning, Summary, Trace


def interpret(journal: Journal) -> RunResult:
    """Returns what the other tool reported. Where it left a trace, the summary is computed from that."""
    result = serde.load(RunResult, json.loads(journal.file("reported") or b""))
    trace = read_trace(journal)
    if result.error:
        return RunResult(error=result.error, conditions=result.conditions, metrics=result.metrics)
    if trace:
        # From 8.5, trtexec leaves the warm-up's rows out of the trace.
        reported_warmup = result.summary and result.summary.warmup_iterations
        summary = replace(summarise(trace), warmup_iterations=trace.warmup or reported_warmup or 0)
        bins = histogram(trace, summary.latency_ms)
        if exact := journal.file("summary"):
            summary = replace(serde.load(Summary, json.loads(exact)), warmup_iterations=summary.warmup_iterations)
        result = replace(result, summary=summary, histogram=bins)
    return complete(result, trace, check_outputs(Tensors(journal, ("output",))))


def complete(result: RunResult, trace: Trace | None = None, more_warnings: Sequence[RunWarning] = ()) -> RunResult:
    """Adds what follows from another tool's summary: samples a second, and warnings."""
    summary, conditions = result.summary, result.conditions
    warnings = list(more_warnings)
    if summary:
        batch = conditions.get("implicit_batch") or shared_batch(conditions.get("shapes", {}))
        summary = replace(
            summary, samples_per_s=batch * summary.throughput_qps if batch and summary.throughput_qps else None
        )
        streams = conditions.get("timing", {}).get("streams", 1)
        warnings += timing_warnings(summary, trace, UNSTABLE_ON_ACCELERATOR, streams)
    codes = {warning.code for warning in warnings}
    return replace(
        result,
        summary=summary,
        warnings=[warning for warning in result.warnings if warning.code not in codes] + warnings,
    )
