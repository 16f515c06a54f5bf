"""Runs the passes of every engine, in order: load, timing, data, profile and dump. Runs on Python 3.5."""

import contextlib
import functools
import time
import traceback
from typing import Callable, Dict, Iterator, Set, TypeVar

from .faults import Fault, Unchecked
from .recorder import Tensor
from .session import Session

T = TypeVar("T")
LOADING, INFERENCE = "the model cannot be loaded", "inference failed"


def run(session: Session) -> None:
    """Runs the passes that the session's settings ask for, and releases its resources."""
    try:
        with session.resources:
            if "generate" in session.settings:
                from .workloads import generate

                generator = _load(session, functools.partial(generate.load, session))
                with translate_errors(INFERENCE, session.fault):
                    generate.measure(generator, session)
            else:
                _load(session, session.load)
                with translate_errors(INFERENCE, session.fault):
                    _measure(session, session.inputs())
    except Unchecked as reason:
        session.recorder.warning("unchecked", str(reason))


def _load(session: Session, load: Callable[[], T]) -> T:
    with translate_errors(LOADING, session.fault):
        session.start()
        started = time.perf_counter()
        loaded = load()
        if session.in_process:
            session.recorder.metric("load_s", time.perf_counter() - started, "s")
    return loaded


def _measure(session: Session, inputs: Dict[str, Tensor]) -> None:
    settings, recorder = session.settings, session.recorder
    iterations = session.measure(inputs)
    if session.in_process:
        recorder.peak_memory()
    outputs = _record_outputs(session)
    if "data" in settings:
        from . import data

        data.run(settings, inputs, functools.partial(_infer, session), recorder)
    if settings["profile"]:
        session.measure_layers(inputs, iterations)
    if "dump" in settings:
        recorder.begin("dump")
        for name, tensor in session.dump(inputs):
            recorder.tensor("dump_output" if name in outputs else "layer", name, tensor)
        missing = [name for name in session.layers() if name not in recorder.dumped]
        recorder.missing_layers(missing, session.why_not_dumped)


def _record_outputs(session: Session) -> Set[str]:
    """Records the outputs of the timing pass, and returns their names."""
    outputs = session.outputs()
    for name in session.settings.get("output_names", []):
        if not isinstance(outputs.get(name), Tensor):
            raise Fault("the engine gave no Tensor for the output {}".format(name))
    for name, tensor in outputs.items():
        session.recorder.tensor("output", name, tensor)
    return set(outputs)


def _infer(session: Session, sample: Dict[str, Tensor]) -> Dict[str, Tensor]:
    with translate_errors(INFERENCE, session.fault):  # here, so that the data pass can name the sample
        return session.infer(sample)


@contextlib.contextmanager
def translate_errors(what: str, explain: Callable[[str, Exception], Fault]) -> Iterator[None]:
    """Turns a library's exceptions into the Fault that `explain` makes of `what` and the exception."""
    try:
        yield
    except (Fault, Unchecked, MemoryError, OSError):
        raise
    except Exception as error:
        traceback.print_exc()
        raise explain(what, error) from error
