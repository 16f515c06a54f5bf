"""Shows the differences between two runs on the terminal."""

from ..analysis.agreement import UNMATCHED
from ..analysis.diff_values import UNKNOWN_SCALE
from ..results.diff import Agreement, Diff, TokenAgreement, ValueDiff
from . import text as t
from .conditions import changes_table
from .text import Lines
from .tokens import agreement_lines

ROWS_SHOWN = 10
SAMPLES_SHOWN = 5
COSINE = "{:.6f}"
MAX_ERROR = "{:.3g}"


def diff_view(diff: Diff, everything: bool) -> Lines:
    """Shows the verdict, then how the samples, tensors, layer times and conditions differ."""
    if diff.generation:
        yield from _tokens_view(diff.generation)
    if diff.outputs:
        yield from _verdict_view(diff)
    if diff.samples:
        yield from _samples_view(diff, everything)
    if diff.values:
        yield from _tensor_counts_view(diff)
        yield from _tensors_view(diff, everything)
    if diff.times:
        yield from _times_view(diff, everything)
    elif not diff.generation:
        yield "For times per layer, make both runs with --profile."
    yield ""
    yield changes_table(diff.conditions) if diff.conditions else "No recorded condition differs."


def _tokens_view(found: TokenAgreement) -> Lines:
    verdicts = {
        True: ("the tokens agree", "green"),
        False: ("the tokens differ", "red"),
        None: ("inconclusive", "yellow"),
    }
    verdict, colour = verdicts[found.ok]
    yield t.text(t.join(": ", verdict, found.reason), f"bold {colour}")
    yield from agreement_lines(found)


def _verdict_view(diff: Diff) -> Lines:
    over = f" over {t.count(diff.samples[0].count, 'sample')}" if diff.samples else ""
    verdicts = {output.ok for output in diff.outputs}
    if False in verdicts:
        yield t.text(f"the outputs differ{over}", "bold red")
    elif None in verdicts:
        yield t.text(f"inconclusive: the output {diff.outputs_left[0]} was not compared", "bold yellow")
    elif diff.first_diverging:
        yield t.text(f"the outputs agree{over}, but a layer diverges", "bold red")
    else:
        is_same = diff.values and not (diff.first_changed or diff.samples)
        yield t.text("values are identical" if is_same else f"the outputs agree{over}", "bold green")
    for output in [output for output in diff.outputs if output.reason][:ROWS_SHOWN]:
        hint = "; see --map" if output.reason in (UNMATCHED, UNKNOWN_SCALE) else ""
        yield t.text(f"  {output.name}: {output.reason}{hint}")
    if diff.first_jump and len(diff.values) > 1:
        yield t.text(f"the error jumps at: {diff.first_jump}", "" if diff.first_diverging else "yellow")
    elif diff.first_diverging and len(diff.values) > 1:
        caveat = "" if diff.by_value else "; errors add up, so the cause may lie elsewhere"
        yield t.text(f"first {'diverging' if diff.by_value else 'out of tolerance'}: {diff.first_diverging}{caveat}")
    if diff.first_diverging or diff.first_jump:
        yield f"To find the layer to blame: benchfleet explain {diff.a[:8]} {diff.b[:8]}"


def _samples_view(diff: Diff, everything: bool) -> Lines:
    """Shows how each output agrees over a dataset, and the worst samples of the first output that differs."""
    rows = [
        (
            t.tail(output.name, 30),
            t.optional(output.within_percent, "{:.4g}%"),
            t.optional(output.top1_percent, "{:.4g}%"),
            t.optional(output.mean_cosine, COSINE),
            t.optional(output.min_cosine, COSINE),
            t.text({False: "DIFFERS", None: "not judged", True: ""}[output.ok], "red"),
        )
        for output in diff.samples
    ]
    yield from ("", t.table(["output", ">within", ">same top-1", ">mean cosine", ">least", ""], rows), "")
    first_differing = next((output for output in diff.samples if output.ok is False), diff.samples[0])
    for output in diff.samples if everything else [first_differing]:
        yield from _worst_samples_view(output, everything)


def _worst_samples_view(output: Agreement, everything: bool) -> Lines:
    rows = [
        (
            t.tail(sample.name, 36),
            t.optional(sample.cosine, COSINE),
            t.optional(sample.max_abs, MAX_ERROR),
            t.join(
                " ", "" if sample.ok else "outside", "other top-1" if sample.top1_agrees is False else "", sample.note
            ),
        )
        for sample in output.worst[: None if everything else SAMPLES_SHOWN]
        if sample.max_abs != 0 or not sample.ok
    ]
    if rows:
        yield t.table([f"worst samples of {t.tail(output.name, 20)}", ">cosine", ">max error", ""], rows)
        yield ""


def _tensor_counts_view(diff: Diff) -> Lines:
    """Says how many tensors are out of tolerance, and how many were not compared."""
    assert diff.tolerance
    compared = sum(tensor.ok is not None for tensor in diff.values)
    wrong = sum(tensor.ok is False for tensor in diff.values)
    limits = f"cosine {diff.tolerance.cosine:g}"
    if diff.by_value:
        limits = f"atol {diff.tolerance.atol:g}, rtol {diff.tolerance.rtol:g}, {limits}"
    yield f"{wrong} of {t.count(compared, 'tensor')} out of tolerance ({diff.precision}: {limits})"
    if wrong and not (diff.first_diverging or diff.first_jump):
        yield "Errors add up in so few bits, and the outputs are within their limits all the same."
    if diff.first_changed not in (None, diff.first_diverging):
        yield t.text(f"first to differ at all: {diff.first_changed}")
    if diff.only_a or diff.only_b or compared < len(diff.values):
        unmatched = f"{len(diff.only_a)} only in A, {len(diff.only_b)} only in B"
        yield f"not compared: {unmatched}, {len(diff.values) - compared} of unknown scale or all NaN"


def _tensors_view(diff: Diff, everything: bool) -> Lines:
    rows = []
    for tensor in diff.values if everything else _tensors_near_divergence(diff):
        verdict = "" if tensor.ok is not False else "DIFFERS" if diff.first_diverging else "outside"
        remark = t.join(" ", verdict, f"{tensor.nan} NaN or inf" if tensor.nan else "", tensor.note)
        errors = t.optional(tensor.max_abs, MAX_ERROR), t.optional(tensor.cosine, COSINE)
        rows.append((t.tail(tensor.name, 44), *errors, t.text(remark, "red" if verdict == "DIFFERS" else "")))
    yield from ("", t.table(["tensor, in graph order", ">max error", ">cosine", ""], rows), "")


def _tensors_near_divergence(diff: Diff) -> list[ValueDiff]:
    """Returns the tensors around the first that diverges, and the last one. If none diverges, returns the last five."""
    name = diff.first_diverging or diff.first_jump
    position = next((index for index, tensor in enumerate(diff.values) if tensor.name == name), len(diff.values))
    start = max(position - (2 if name else 5), 0)
    return list(dict.fromkeys([*diff.values[start : position + ROWS_SHOWN - 3], diff.values[-1]]))


def _times_view(diff: Diff, everything: bool) -> Lines:
    rows = [
        (
            t.tail(layer.name, 44),
            t.number(layer.a_ms),
            t.number(layer.b_ms),
            f"{layer.delta_ms:+.4f}",
            "inserted" if layer.conversion else "" if layer.matched else "unmatched",
        )
        for layer in diff.times[: None if everything else ROWS_SHOWN]
    ]
    yield t.table([f"largest changes of {len(diff.times)}", ">A ms", ">B ms", ">change", ""], rows)
    total = f"All layers together: {sum(layer.delta_ms for layer in diff.times):+.4f} ms"
    if unmatched_ms := [layer.delta_ms for layer in diff.times if not (layer.matched or layer.conversion)]:
        total += f"; {sum(unmatched_ms):+.4f} ms of that is in {t.count(len(unmatched_ms), 'unmatched layer')}"
    yield f"{total}."
