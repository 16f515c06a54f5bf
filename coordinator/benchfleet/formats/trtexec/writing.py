"""Writes a run of any engine in trtexec's five formats."""

import re
from collections.abc import Iterable, Iterator

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ...journal.readers import Tensors, read_trace
from ...results import Run
from . import layers, log_writer, outputs, profile, times


def described_layers(run: Run, journal: Journal) -> layers.Layers | None:
    """Returns TensorRT's own layer information, or else what another engine's profile or dumps tell."""
    if layer_json := journal.file("layers"):
        return layers.parse(layer_json.decode(errors="replace"))
    profiled = [layers.from_layer_time(layer) for layer in run.profile or []]
    bindings = [*run.conditions.get("shapes", {}), *Tensors(journal, ("output",))]
    layer_list = profiled or list(Tensors(journal, ("layer",)))
    return {"Layers": layer_list, "Bindings": bindings} if layer_list else None


def raw_files(journal: Journal) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Yields each input and output in C order, under trtexec's name for it, such as `x.input.1.3.fp32.raw`."""
    for role in "input", "output":
        tensors = Tensors(journal, (role,))
        for name in tensors:
            description = tensors.describe(name)
            dtype = description["dtype"].replace("bfloat", "bf").replace("float", "fp").partition("_")[0]
            parts = [re.sub(r"[^\w.-]", "_", name).lstrip("."), role, *description["shape"], dtype, "raw"]
            yield ".".join(map(str, parts)), tensors.pieces(name)


def export(what: str, run: Run, journal: Journal, created_at: str) -> Iterable[str]:
    """Returns one of trtexec's files for a run, in pieces.

    `what` is log, times, profile, output or layers. For a run that failed, only a log can be written.
    """
    if what == "log":
        if run.error:
            return log_writer.write(run, log_writer.Report(created_at))
        if (logged_layers := described_layers(run, journal)) or run.summary or journal.find("tensor"):
            return log_writer.write(run, log_writer.Report(created_at, trace=read_trace(journal), layers=logged_layers))
    if what == "times" and (trace := read_trace(journal)):
        return times.write(trace, run.conditions["timing"]["warmup_s"])
    if what == "profile" and run.profile:
        return [profile.write(run.profile, run.conditions["profile_iterations"])]
    if what == "output" and (tensors := Tensors(journal, ("output",))):
        return outputs.write(tensors)
    if what == "layers" and (layer_info := described_layers(run, journal)):
        return [layers.write(layer_info)]
    if journal.find("program") or (run.metrics and not run.summary and not run.profile):
        raise BadInput(f'run {run.id[:8]} has nothing for trtexec\'s {what}; try `format="csv"`', "no_result")
    remedy = (
        "import trtexec's file of them with the rest"
        if journal.attempt.imported
        else "run it with `collect.profile`, where the engine has that"
    )
    raise BadInput(f"run {run.id[:8]} has no {what} to export; {remedy}", "no_result")
