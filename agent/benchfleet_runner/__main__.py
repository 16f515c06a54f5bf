"""The runner's entry point. Runs on Python 3.5 with the standard library alone.

    python __main__.py probe FD [OPTIONS]    writes what this interpreter can run to the descriptor FD
    python __main__.py run FD [OPTIONS]      reads a request, one JSON line, from stdin and writes records to FD

With the option `standby`, `run` first imports that engine and reads a line that names its folder.
Records have a descriptor of their own because vendor libraries print to stdout.
"""

import errno
import faulthandler
import gc
import importlib.util
import json
import os
import platform
import signal
import sys
import traceback
from typing import TYPE_CHECKING, Any, Dict, Optional

if TYPE_CHECKING:
    from benchfleet_runner.recorder import Recorder
    from benchfleet_runner.request import Request


def load_package() -> None:
    """Imports this package by path. Its parent stays off sys.path: it may hold another Python's packages."""
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    spec = importlib.util.spec_from_file_location("benchfleet_runner", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def freeze_gc() -> None:
    """Freezes the objects that imports created, so that garbage collection does not scan them.

    A scan, during the run or at the exit, would find nothing and keep the device occupied.
    """
    if sys.version_info >= (3, 7):
        gc.freeze()
    gc.enable()


def main(action: str, descriptor: int, options: str = "{}") -> int:
    """Carries out `probe` or `run`, and returns the exit status. `options` is JSON."""
    from benchfleet_runner.recorder import Recorder

    os.set_inheritable(descriptor, False)
    recorder = Recorder(os.fdopen(descriptor, "wb"), sys.stdin.buffer)
    if action == "probe":
        from benchfleet_runner.probing import probe

        reports = probe(**json.loads(options))
        recorder.write("probe", python=platform.python_version(), path=sys.path, **reports)
        return 0
    error = serve_request(recorder, json.loads(options).get("standby"))
    if recorder.releases:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gc.collect()  # only now: an exception holds all that its frames do
    if error:
        recorder.write("error", **error)
        return 1
    recorder.write("done")
    return 0


def stand_by(engine: str) -> None:
    """Imports a built-in engine, waits for the attempt, and moves to its folder.

    A plug-in is not imported early, since it may open its device as it loads, and the host is not yet locked.
    """
    from benchfleet_runner import engines

    if engine in engines.OLDEST_PYTHON:
        engines.load(engine)
    attempt = json.loads(sys.stdin.buffer.readline().decode("utf-8"))
    os.chdir(attempt["folder"])
    os.environ["TMPDIR"] = attempt["temporary_folder"]
    if "tempfile" in sys.modules:  # which remembers the first folder that it used
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def serve_request(recorder: "Recorder", standby_engine: Optional[str]) -> Optional[Dict[str, Any]]:
    """Serves the request on stdin. Returns the fields of the `error` record, or None if it succeeded."""
    from benchfleet_runner.faults import BadData, Fault, NoRoom

    try:
        if standby_engine:
            stand_by(standby_engine)
        request = json.loads(sys.stdin.buffer.readline().decode("utf-8"))  # type: Request
        carry_out(request, recorder)
    except Fault as error:
        flags = {"bad_input": isinstance(error, BadData), "no_room": isinstance(error, NoRoom)}
        return dict(flags, fault=error.fault, message=str(error)[:4000])
    except MemoryError as error:
        return {"fault": "job", "message": "the runner ran out of memory: {}".format(error)}
    except KeyboardInterrupt:
        return {"fault": "lab", "message": "the runner was told to end", "stopped": True}
    except Exception as error:
        traceback.print_exc()
        number = getattr(error, "errno", None)
        no_room = number in (errno.ENOSPC, errno.EDQUOT)
        fault = "lab" if no_room or number in (errno.EIO, errno.EROFS) else "job"
        return {"fault": fault, "message": "{}: {}".format(type(error).__name__, error)[:4000], "no_room": no_room}
    return None


def carry_out(request: "Request", recorder: "Recorder") -> None:
    from benchfleet_runner import engines, passes
    from benchfleet_runner.faults import Fault

    conditions = {"python": platform.python_version()}
    engine = engines.load(request["engine"], conditions)
    if "action" in request:
        getattr(engine, request["action"])(request)
        return
    recorder.conditions(**conditions)
    for key in request.get("spec_keys", []):  # its package may have changed since it was probed
        if key not in getattr(engine, "SPEC_KEYS", ()):
            raise Fault("this agent's {} engine does not know {}; upgrade it".format(request["engine"], key))
    freeze_gc()
    if "data" in request["settings"]:
        importlib.import_module("benchfleet_runner.data").locate(request)
    recorder.begin("load")
    passes.run(engine.create_session(request, recorder))


if __name__ == "__main__":
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    faulthandler.enable()
    gc.disable()
    load_package()
    status = main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
    freeze_gc()
    sys.exit(status)
