"""Generates tokens greedily: feeds each step's token and cache to the next, and stamps each token.

A request is one iteration of the ordinary timing loop. All requests do the same work, so the cache's growth within
one shows in its tokens' stamps, and not as noise in the iterations.
"""

from __future__ import annotations

import time
from array import array
from typing import TYPE_CHECKING, Any, Callable, Mapping

import numpy as np

from .. import inputs, records, timing
from ..recorder import Recorder, Tensor
from ..session import Graph, Session

if TYPE_CHECKING:
    from ..request import Generate, Stage

PROMPT = "prompt"  # the input that has the prompt's token ids
UNCACHED_STEPS = 32
# The value of each kind of input, from a step's token ids and the number of tokens before them.
_INPUTS: dict[str, Callable[[Any, int, str], Any]] = {
    "tokens": lambda ids, past, dtype: ids.astype(dtype, copy=False),
    "mask": lambda ids, past, dtype: np.ones((len(ids), past + ids.shape[1]), dtype),
    "positions": lambda ids, past, dtype: np.arange(past, past + ids.shape[1], dtype=dtype)[None].repeat(len(ids), 0),
    "cache_position": lambda ids, past, dtype: np.arange(past, past + ids.shape[1], dtype=dtype),
    "use_cache": lambda ids, past, dtype: np.array([past > 0], dtype),
    "one": lambda ids, past, dtype: np.array(1, dtype),
}


class _Stage:
    """One graph, with what fills its inputs and where its outputs go. `state` has tensors by input name."""

    def __init__(self, stage: Stage, graph: Graph) -> None:
        self._graph = graph
        self._computed = [(name, _INPUTS[kind], dtype) for name, (kind, dtype) in stage["computed"].items()]
        self._carried, self._feeds, self._kept = stage["carried"], list(stage["feeds"].values()), stage["kept"]
        self._run = graph.runner(list(stage["feeds"]), stage["logits"])

    def __call__(self, state: dict[str, Any], ids: Any, past: int) -> Any:
        """Runs one step, updates the state, and returns the logits by sequence and position."""
        feed = {name: state[name] for name in self._carried}
        for name, make, dtype in self._computed:
            feed[name] = make(ids, past, dtype)
        outputs, logits = self._run(feed)
        state.update(zip(self._feeds, outputs))
        for name in self._kept:
            state[name] = self._graph.keep(state[name])
        return logits if logits is None or logits.ndim > 2 else logits[:, None]


class Generator:
    """Runs requests. `stamps` gets each one's start, and the time of each of its tokens."""

    def __init__(self, settings: Generate, graphs: Mapping[str, Graph], given: Mapping[str, Tensor]) -> None:
        self._stages = {name: _Stage(stage, graphs[stage["file"]]) for name, stage in settings["stages"].items()}
        self._empty = {name: np.zeros(shape, dtype) for name, (dtype, shape) in settings["empty"].items()}
        self._empty.update((name, tensor.numpy()) for name, tensor in given.items())
        self._new_tokens = settings["new_tokens"]
        self.stamps = array("q")
        self.tokens: list[Any] = []  # of the last request, a column for each step
        self.logits: Any = None  # of its last step

    def request(self, steps: int = 0, choose: Callable[[int, Any], Any] | None = None) -> None:
        """Generates from an empty cache. `choose` picks a step's tokens from its logits, in place of the likeliest."""
        clock, stamp = time.perf_counter_ns, self.stamps.append
        state, stage, decode = dict(self._empty), self._stages["prefill"], self._stages["decode"]
        ids, past, self.tokens, self.logits = state[PROMPT], 0, [], None
        stamp(clock())
        if "encoder" in self._stages:
            self._stages["encoder"](state, ids, 0)
        for step in range(steps or self._new_tokens):
            logits = stage(state, ids, past)[:, -1]
            past += ids.shape[1]
            ids = (choose(step, logits) if choose else logits.argmax(-1))[:, None]
            stamp(clock())
            self.tokens.append(ids)
            stage = decode
        self.logits = logits.copy()

    def uncached_logits(self, steps: int) -> Any:
        """Returns the logits of the last request's first steps, from one pass over its prompt and its tokens.

        A graph may give only those of the last of them.
        """
        state = dict(self._empty)
        ids = np.concatenate([state[PROMPT], *self.tokens[: steps - 1]], 1)
        if "encoder" in self._stages:
            self._stages["encoder"](state, ids, 0)
        return self._stages["prefill"](state, ids, 0)[:, -steps:]

    def write_stamps(self, recorder: Recorder) -> None:
        """Records the stamps so far and forgets them, so that memory does not grow with the requests."""
        columns = self._new_tokens + 1
        rows = np.array(self.stamps, "<i8").reshape(-1, columns)
        del self.stamps[:]
        most = records.MAX_BODY // (8 * columns)
        for first in range(0, len(rows), most):
            recorder.write("tokens", rows[first : first + most].tobytes(), columns=columns)


def load(session: Session) -> Generator:
    """Loads the graphs, and records the inputs."""
    settings: Generate = session.settings["generate"]
    given = session.inputs()

    def trial(graphs: Mapping[str, Graph]) -> None:
        Generator(settings, graphs, given).request(steps=min(2, settings["new_tokens"]))

    files = list(dict.fromkeys(stage["file"] for stage in settings["stages"].values()))
    return Generator(settings, session.load_graphs(files, trial), given)


def measure(generator: Generator, session: Session) -> None:
    """Times requests, and records the last one's tokens. If asked, it then records the logits of one more."""
    settings, recorder = session.settings, session.recorder
    with recorder.quiet("timing"):
        timing.measure(generator.request, settings["timing"], recorder, in_gap=lambda: generator.write_stamps(recorder))
    recorder.peak_memory()
    recorder.tensor("output", "tokens", Tensor.from_numpy(np.concatenate(generator.tokens, 1).astype(np.int64)))
    recorder.tensor("output", "last_logits", Tensor.from_numpy(generator.logits))
    if settings["generate"]["logits"]:
        _dump_logits(generator, settings["generate"].get("forced"), recorder)


def _dump_logits(generator: Generator, forced_file: dict[str, Any] | None, recorder: Recorder) -> None:
    """Records each step's logits. With forced tokens, those are fed back, through the same cached steps.

    The first steps are then computed without the cache too, which shows a fault that coarse weights would hide.
    """
    forced = inputs.make("forced", forced_file, 0).numpy() if forced_file else None

    def choose(step: int, logits: Any) -> Any:
        recorder.tensor("layer", f"logits.{step}", Tensor.from_numpy(logits))
        return logits.argmax(-1) if forced is None else forced[:, step].copy()  # an engine may need it contiguous

    recorder.begin("dump")
    generator.request(choose=choose)
    steps = min(len(generator.tokens), UNCACHED_STEPS)
    uncached = generator.uncached_logits(steps)
    for back in range(uncached.shape[1], 0, -1):
        recorder.tensor("layer", f"uncached_logits.{steps - back}", Tensor.from_numpy(uncached[:, -back]))
