"""Shows on the terminal which devices are slower than others of their kind."""

from rich.text import Text

from ..analysis.outliers import ADVISED_RUNS, MIN_DEVICES
from ..results.outliers import Outlier, Outliers
from . import text as t
from .conditions import difference_row
from .text import Lines


def outliers_view(result: Outliers) -> Lines:
    """Shows each outlier, then the suspects that were cleared, then what could not be judged."""
    for outlier in result.outliers:
        yield from _outlier_view(outlier)
    for suspect in result.cleared:
        ratios = f"{t.change(suspect.ratio)} at first, then {t.change(suspect.ratio_again or 1)}"
        yield t.text(f"cleared  {suspect.device}: {ratios}")
    judged = [group for group in result.groups if group.judged]
    if judged and not result.outliers:
        devices = {device for group in judged for device in group.devices}
        yield t.text(f"No outlier among {t.count(len(devices), 'device')}.", "green")
    for name, size in dict.fromkeys((group.name, len(group.devices)) for group in result.groups if not group.judged):
        yield t.text(f"too small to judge: {name} has {t.count(size, 'device')}, and needs {MIN_DEVICES}", "yellow")
    if result.unmeasured:
        yield t.text(f"no result from: {', '.join(result.unmeasured)}", "yellow")
    if any(group.launches < ADVISED_RUNS for group in judged):
        yield f"Some devices have fewer than {ADVISED_RUNS} runs, so noise can hide an outlier or make a suspect."
    if result.outliers and not result.confirmation:
        yield "Pass --confirm to measure their groups again."
    if result.id:
        yield f"To see this again: benchfleet show {result.id[:8]}"


def _outlier_view(outlier: Outlier) -> Lines:
    status = t.text("confirmed", "bold red") if outlier.confirmed else t.text("suspect", "bold yellow")
    yield Text.assemble(status, t.text(f"  {outlier.device} {t.point(outlier.case, outlier.params)}".rstrip()))
    again = f", and {t.change(outlier.ratio_again)} when measured again" if outlier.ratio_again else ""
    yield t.text(f"  {t.change(outlier.ratio)} against {outlier.group}{again}")
    rows = [(f"  {key}", value, peers) for key, peers, value in map(difference_row, outlier.differences)]
    yield t.table(["", "it", "its peers"], rows) if rows else "  No recorded condition sets it apart."
    yield ""
