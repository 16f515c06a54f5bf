"""Puts an explanation into plain words, for the terminal and the HTML report."""

from collections.abc import Iterator

from ..analysis.diff_values import INFINITE
from ..results.explanation import Explanation, LayerError, Repair
from . import text as t
from .text import Lines
from .tones import TERMINAL_COLOURS, status_tone

ROWS_SHOWN = 5
MOST_BLAMED = 3
STANDS_OUT = 2  # a layer is blamed if it has this many times the next layer's impact
HEADINGS = ["layer", "type", ">impact", ">own error"]


def error_text(error: float) -> str:
    """Formats a relative error as a percentage, or from 10 upwards as a multiple."""
    if error == INFINITE:
        return "NaN or inf"
    return f"{100 * error:.3g}%" if error < 10 else f"{error:.3g}x"


def headline(explanation: Explanation) -> str:
    if explanation.ok is None:
        return "inconclusive: nothing to compare"
    verdict = "the outputs agree" if explanation.ok else "the outputs differ"
    if explanation.output_error == INFINITE:
        return f"{verdict}: B gives NaN or infinite values"
    return f"{verdict}: B's error is {error_text(explanation.output_error)}"


def cause_sentences(explanation: Explanation) -> Iterator[str]:
    """Says what differs, and then what is to blame."""
    if explanation.reason:
        yield f"The output {explanation.reason}."
    if explanation.fusion:
        yield (
            f"The fault is in a fusion: B is wrong when timed, and right when its layers are dumped "
            f"({error_text(explanation.dumped_error or 0)}), which undoes fusions. Lower the engine's optimisation, "
            "or dump fewer layers with collect.layers to see which of them makes the fault go away."
        )
    elif not explanation.layers:
        yield "No layer adds an error of its own."
    elif explanation.ok is False:
        yield _blame(explanation.layers)


def _blame(layers: list[LayerError]) -> str:
    """Names the fewest layers whose impact stands out from the rest, or says that none does."""
    first = layers[0]
    if first.impact == INFINITE:
        return f"{first.name} ({first.type}) is to blame: the NaN or infinite values start there."
    for count in range(1, min(len(layers), MOST_BLAMED) + 1):
        blamed, others = layers[:count], layers[count:]
        if blamed[-1].impact >= STANDS_OUT * (others[0].impact if others else 0):
            names = " and ".join(f"{layer.name} ({layer.type})" for layer in blamed)
            impacts = " and ".join(error_text(layer.impact) for layer in blamed)
            verb, pronoun = ("is", "it") if count == 1 else ("are", "they")
            return f"{names} {verb} to blame: alone, {pronoun} would cause an error of {impacts}."
    return f"No one layer is to blame: many add to the error, {first.name} ({first.type}) the most."


def legend(explanation: Explanation) -> str:
    """Says what the columns of the table of layers mean."""
    over = f" Over the samples that differ most: {', '.join(explanation.samples)}." if explanation.samples else ""
    return f"Impact: the outputs' error from that layer alone. Own error: that of its output. Both relative L2.{over}"


def layer_row(layer: LayerError) -> tuple[str, str, str, str]:
    """Returns a layer's columns of `HEADINGS`."""
    fused = f" + {t.count(len(layer.nodes) - 1, 'node')}" if len(layer.nodes) > 1 else ""
    return layer.name, layer.type + fused, error_text(layer.impact), error_text(layer.own_error)


def repair_sentences(repair: Repair) -> Iterator[str]:
    """Says which layers the repaired model has in float, and what its error and latency are."""
    names = ", ".join(repair.layers[:ROWS_SHOWN]) + (", ..." if len(repair.layers) > ROWS_SHOWN else "")
    count = t.count(len(repair.layers), "layer")
    yield f"Wrote {repair.file} ({t.size(repair.size_bytes)}), with {count} back in float: {names}"
    latency = "Its latency could not be measured."
    if repair.latency_ratio:
        interval = f" ({t.change(repair.low)} to {t.change(repair.high)})" if repair.low and repair.high else ""
        latency = f"It takes {t.number(repair.latency_ms)} ms, {t.change(repair.latency_ratio)}{interval} against B."
    yield f"On B's device its outputs agree, with an error of {error_text(repair.output_error)}. {latency}"


def explanation_view(explanation: Explanation, everything: bool = False) -> Lines:
    """Shows the verdict, its cause, the layers of the greatest impact, and the repair if there is one."""
    yield t.text(headline(explanation), f"bold {TERMINAL_COLOURS[status_tone(explanation.exit_status)]}")
    yield from map(t.text, cause_sentences(explanation))
    if explanation.layers and (everything or not explanation.fusion):
        yield ""
        yield t.table(HEADINGS, map(layer_row, explanation.layers[: None if everything else ROWS_SHOWN]))
        yield t.text(legend(explanation))
    if explanation.repair:
        yield ""
        yield from map(t.text, repair_sentences(explanation.repair))
    yield ""
    yield from (t.text(note, "yellow") for note in explanation.notes)
    runs = f"{explanation.a[:8]} and {explanation.b[:8]}"
    yield t.text(f"explanation {explanation.id[:8]}, of runs {runs} on {explanation.device}")
