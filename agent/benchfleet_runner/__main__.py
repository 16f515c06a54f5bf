"""The runner's entry point. Runs on Python 3.5 with the standard library alone.

    python __main__.py probe FD    writes what this interpreter can run to the descriptor FD
    python __main__.py run FD      reads a request, one JSON line, from stdin and writes records to FD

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
    from benchfleet_runner.request import Request  # noqa: F401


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


def main(action: str, descriptor: int) -> int:
    """Carries out `probe` or `run`, and returns the exit status."""
    from benchfleet_runner import engines
    from benchfleet_runner.recorder import Recorder

    os.set_inheritable(descriptor, False)
    recorder = Recorder(os.fdopen(descriptor, "wb"), sys.stdin.buffer)
    if action == "probe":
        recorder.write("probe", python=platform.python_version(), path=sys.path, **engines.probe())
        return 0
    error = serve_request(recorder)
    if recorder.releases:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gc.collect()  # only now: an exception holds all that its frames do
    if error:
        recorder.write("error", **error)
        return 1
    recorder.write("done")
    return 0


def serve_request(recorder: "Recorder") -> Optional[Dict[str, Any]]:
    """Serves the request on stdin. Returns the fields of the `error` record, or None if it succeeded."""
    from benchfleet_runner import engines
    from benchfleet_runner.recorder import BadData, Fault, NoRoom

    try:
        request = json.loads(sys.stdin.buffer.readline().decode("utf-8"))  # type: Request
        if request.get("recover"):
            engines.load(request["engine"]).recover()
            return None
        recorder.conditions(python=platform.python_version())
        engine = engines.load(request["engine"])
        freeze_gc()
        if "data" in request["settings"]:
            importlib.import_module("benchfleet_runner.data").locate(request)
        engine.run(request, recorder)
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


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    faulthandler.enable()
    gc.disable()
    load_package()
    status = main(sys.argv[1], int(sys.argv[2]))
    freeze_gc()
    sys.exit(status)
