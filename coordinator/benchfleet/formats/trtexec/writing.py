"""A run of any engine in trtexec's five formats."""

import re
from collections.abc import Iterable, Iterator

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal

from ...journal.readers import Tensors, read_trace
from ...results import Run
from . import layers, log_writer, outputs, profile, times


def described_layers(run: Run, journal: Journal) -> layers.Layers | None:
    """TensorRT's own, or what another engine's profile or dumps tell."""
    if own := journal.file("layers"):
        return layers.parse(own.decode(errors="replace"))
    listed = [layers.of_time(each) for each in run.profile or []]
    bindings = [*run.conditions.get("shapes", {}), *Tensors(journal, ("output",))]
    found = listed or list(Tensors(journal, ("layer",)))
    return {"Layers": found, "Bindings": bindings} if found else None


def raw_files(journal: Journal) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Each input and output in C order, under trtexec's name for it, such as `x.input.1.3.fp32.raw`."""
    for role in "input", "output":
        tensors = Tensors(journal, (role,))
        for name in tensors:
            described = tensors.describe(name)
            dtype = described["dtype"].replace("bfloat", "bf").replace("float", "fp").partition("_")[0]
            parts = [re.sub(r"[^\w.-]", "_", name).lstrip("."), role, *described["shape"], dtype, "raw"]
            yield ".".join(map(str, parts)), tensors.pieces(name)


def export(what: str, run: Run, journal: Journal, created_at: str) -> Iterable[str]:
    """`what` is log, times, profile, output or layers. Only a log can be written of a run that failed."""
    if what == "log":
        if run.error:
            return log_writer.write(run, log_writer.Report(created_at))
        if (own := described_layers(run, journal)) or run.summary or journal.find("tensor"):
            return log_writer.write(run, log_writer.Report(created_at, trace=read_trace(journal), layers=own))
    if what == "times" and (trace := read_trace(journal)):
        return times.write(trace, run.conditions["timing"]["warmup_s"])
    if what == "profile" and run.profile:
        return [profile.write(run.profile, run.conditions["profile_iterations"])]
    if what == "output" and (tensors := Tensors(journal, ("output",))):
        return outputs.write(tensors)
    if what == "layers" and (described := described_layers(run, journal)):
        return [layers.write(described)]
    if run.engine == "command":
        raise BadInput(f"run {run.id[:8]} has nothing for trtexec's {what}; try --format csv")
    remedy = (
        "import trtexec's file of them with the rest"
        if journal.attempt.imported
        else "run it with --profile, where the engine has that"
    )
    raise BadInput(f"run {run.id[:8]} has no {what} to export; {remedy}")
