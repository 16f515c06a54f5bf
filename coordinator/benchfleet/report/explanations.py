"""An explanation in plain words, for the terminal and the report."""

from collections.abc import Iterator

from ..analysis.diff_values import INFINITE
from ..results.explanation import Explanation, LayerError, Repair
from . import text as t
from .comparisons import percent
from .text import Lines

ROWS_SHOWN = 5
STANDS_OUT = 2  # times the next layer's impact
HEADINGS = ["layer", "type", ">impact", ">own error"]


def error(value: float) -> str:
    return "NaN or inf" if value == INFINITE else f"{100 * value:.3g}%" if value < 10 else f"{value:.3g}x"


def headline(found: Explanation) -> str:
    verdict = {True: "the outputs agree", False: "the outputs differ", None: "inconclusive: nothing to compare"}[
        found.ok
    ]
    if found.ok is None:
        return verdict
    return (
        f"{verdict}: B gives NaN or infinite values"
        if found.output_error == INFINITE
        else f"{verdict}: B's error is {error(found.output_error)}"
    )


def sentences(found: Explanation) -> Iterator[str]:
    """What differs, and then what is to blame."""
    if found.reason:
        yield f"The output {found.reason}."
    if found.fusion:
        yield (
            f"The fault is in a fusion: B is wrong when timed, and right when its layers are dumped "
            f"({error(found.dumped_error or 0)}), which undoes fusions. Lower the engine's optimisation, or dump "
            "fewer layers with collect.layers to see which of them makes the fault go away."
        )
    elif not found.layers:
        yield "No layer adds an error of its own."
    elif found.ok is False:
        yield _blame(found.layers)


def _blame(layers: list[LayerError]) -> str:
    first = layers[0]
    if first.impact == INFINITE:
        return f"{first.name} ({first.type}) is to blame: the NaN or infinite values start there."
    for count in range(1, min(len(layers), 3) + 1):
        if layers[count - 1].impact >= STANDS_OUT * (layers[count].impact if layers[count:] else 0):
            named = " and ".join(f"{each.name} ({each.type})" for each in layers[:count])
            alone = " and ".join(error(each.impact) for each in layers[:count])
            verb, who = ("is", "it") if count == 1 else ("are", "they")
            return f"{named} {verb} to blame: alone, {who} would cause an error of {alone}."
    return f"No one layer is to blame: many add to the error, {first.name} ({first.type}) the most."


def legend(found: Explanation) -> str:
    over = f" Over the samples that differ most: {', '.join(found.samples)}." if found.samples else ""
    return f"Impact: the outputs' error from that layer alone. Own error: that of its output. Both relative L2.{over}"


def rows(layers: list[LayerError]) -> list[tuple[str, str, str, str]]:
    def more(layer: LayerError) -> str:
        return f" + {t.count(len(layer.nodes) - 1, 'node')}" * (len(layer.nodes) > 1)

    return [(each.name, each.type + more(each), error(each.impact), error(each.own_error)) for each in layers]


def repaired(repair: Repair) -> Iterator[str]:
    some = ", ".join(repair.layers[:ROWS_SHOWN]) + ", ..." * (len(repair.layers) > ROWS_SHOWN)
    count = t.count(len(repair.layers), "layer")
    yield f"Wrote {repair.file} ({t.size(repair.size_bytes)}), with {count} back in float: {some}"
    time = "Its latency could not be measured."
    if repair.latency_ratio:
        interval = f" ({percent(repair.low)} to {percent(repair.high)})" if repair.low and repair.high else ""
        time = f"It takes {t.number(repair.latency_ms)} ms, {percent(repair.latency_ratio)}{interval} against B."
    yield f"On B's device its outputs agree, with an error of {error(repair.output_error)}. {time}"


def explanation_view(found: Explanation, everything: bool = False) -> Lines:
    yield t.text(headline(found), {True: "bold green", False: "bold red", None: "bold yellow"}[found.ok])
    yield from map(t.text, sentences(found))
    if found.layers and (everything or not found.fusion):
        yield from (
            "",
            t.table(HEADINGS, rows(found.layers[: None if everything else ROWS_SHOWN])),
            t.text(legend(found)),
        )
    if found.repair:
        yield ""
        yield from map(t.text, repaired(found.repair))
    yield ""
    yield from (t.text(note, "yellow") for note in found.notes)
    yield t.text(f"explanation {found.id[:8]}, of runs {found.a[:8]} and {found.b[:8]} on {found.device}")
