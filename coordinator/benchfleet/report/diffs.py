"""The difference between two runs, on the terminal."""

from ..analysis.agreement import UNMATCHED
from ..analysis.diff_values import UNKNOWN_SCALE
from ..results.diff import Diff
from . import text as t
from .comparisons import changes_table
from .text import Lines

ROWS_SHOWN = 10


def diff_view(diff: Diff, everything: bool) -> Lines:
    if diff.outputs:
        yield from _verdict(diff)
    if diff.samples:
        yield from _samples(diff, everything)
    if diff.values:
        yield from _values(diff, everything)
    if diff.times:
        rows = [
            (
                t.tail(each.name, 44),
                t.number(each.a_ms),
                t.number(each.b_ms),
                f"{each.delta_ms:+.4f}",
                "inserted" if each.conversion else "unmatched" * (not each.matched),
            )
            for each in diff.times[: None if everything else ROWS_SHOWN]
        ]
        yield t.table([f"largest changes of {len(diff.times)}", ">A ms", ">B ms", ">change", ""], rows)
        lone = [each.delta_ms for each in diff.times if not (each.matched or each.conversion)]
        unmatched = f"; {sum(lone):+.4f} ms of that is in {t.count(len(lone), 'unmatched layer')}" if lone else ""
        yield from (f"All layers together: {sum(each.delta_ms for each in diff.times):+.4f} ms{unmatched}.", "")
    else:
        yield from ("For times per layer, make both runs with --profile.", "")
    yield changes_table(diff.conditions) if diff.conditions else "No recorded condition differs."


def _verdict(diff: Diff) -> Lines:
    over = f" over {t.count(diff.samples[0].count, 'sample')}" if diff.samples else ""
    verdicts = {each.ok for each in diff.outputs}
    if False in verdicts:
        yield t.text(f"the outputs differ{over}", "bold red")
    elif None in verdicts:
        yield t.text(f"inconclusive: the output {diff.outputs_left[0]} was not compared", "bold yellow")
    elif diff.first_diverging:
        yield t.text(f"the outputs agree{over}, but a layer diverges", "bold red")
    else:
        is_same = diff.values and not (diff.first_changed or diff.samples)
        yield t.text("values are identical" if is_same else f"the outputs agree{over}", "bold green")
    for each in [each for each in diff.outputs if each.reason][:ROWS_SHOWN]:
        yield t.text(f"  {each.name}: {each.reason}{'; see --map' * (each.reason in (UNMATCHED, UNKNOWN_SCALE))}")
    if diff.first_jump and diff.values[1:]:
        yield t.text(f"the error jumps at: {diff.first_jump}", "" if diff.first_diverging else "yellow")
    elif diff.first_diverging and diff.values[1:]:
        caveat = "" if diff.by_value else "; errors add up, so the cause may lie elsewhere"
        yield t.text(f"first {'diverging' if diff.by_value else 'out of tolerance'}: {diff.first_diverging}{caveat}")
    if diff.first_diverging or diff.first_jump:
        yield f"To find the layer to blame: benchfleet explain {diff.a[:8]} {diff.b[:8]}"


def _samples(diff: Diff, everything: bool) -> Lines:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [
        (
            t.tail(each.name, 30),
            *(shown(value, "{:.4g}%") for value in (each.within_percent, each.top1_percent)),
            *(shown(value, "{:.6f}") for value in (each.mean_cosine, each.min_cosine)),
            t.text({False: "DIFFERS", None: "not judged", True: ""}[each.ok], "red"),
        )
        for each in diff.samples
    ]
    yield from ("", t.table(["output", ">within", ">same top-1", ">mean cosine", ">least", ""], rows), "")
    for output in diff.samples if everything else sorted(diff.samples, key=lambda each: each.ok is not False)[:1]:
        worst = [
            (
                t.tail(each.name, 36),
                shown(each.cosine, "{:.6f}"),
                shown(each.max_abs, "{:.3g}"),
                " ".join(
                    filter(None, ["outside" * (not each.ok), "other top-1" * (each.top1_agrees is False), each.note])
                ),
            )
            for each in output.worst[: None if everything else 5]
            if each.max_abs != 0 or not each.ok
        ]
        if worst:
            yield from (
                t.table([f"worst samples of {t.tail(output.name, 20)}", ">cosine", ">max error", ""], worst),
                "",
            )


def _values(diff: Diff, everything: bool) -> Lines:
    assert diff.tolerance
    compared, wrong = sum(each.ok is not None for each in diff.values), sum(each.ok is False for each in diff.values)
    limits = f"atol {diff.tolerance.atol:g}, rtol {diff.tolerance.rtol:g}, cosine {diff.tolerance.cosine:g}"
    limits = limits if diff.by_value else limits.rpartition(", ")[2]
    yield f"{wrong} of {t.count(compared, 'tensor')} out of tolerance ({diff.precision}: {limits})"
    if wrong and not (diff.first_diverging or diff.first_jump):
        yield "Errors add up in so few bits, and the outputs are within their limits all the same."
    if diff.first_changed not in (None, diff.first_diverging):
        yield t.text(f"first to differ at all: {diff.first_changed}")
    if diff.only_a or diff.only_b or compared < len(diff.values):
        lone = f"{len(diff.only_a)} only in A, {len(diff.only_b)} only in B"
        yield f"not compared: {lone}, {len(diff.values) - compared} of unknown scale or all NaN"
    named = diff.first_diverging or diff.first_jump
    at = next((index for index, each in enumerate(diff.values) if each.name == named), len(diff.values))
    around = [*diff.values[max(at - (2 if named else 5), 0) : at + ROWS_SHOWN - 3], diff.values[-1]]
    rows = [
        (
            t.tail(each.name, 44),
            "" if each.max_abs is None else f"{each.max_abs:.3g}",
            "" if each.cosine is None else f"{each.cosine:.6f}",
            t.text(
                " ".join(
                    filter(
                        None,
                        [
                            ("DIFFERS" if diff.first_diverging else "outside") * (each.ok is False),
                            f"{each.nan} NaN or inf" * bool(each.nan),
                            each.note,
                        ],
                    )
                ),
                "red" if each.ok is False and diff.first_diverging else "",
            ),
        )
        for each in (diff.values if everything else dict.fromkeys(around))
    ]
    yield from ("", t.table(["tensor, in graph order", ">max error", ">cosine", ""], rows), "")
