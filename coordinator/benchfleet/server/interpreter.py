"""Keeps a worker process to interpret journals, so that a slow or broken one costs only itself."""

import contextlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any


class Interpreter:
    """One journal at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False

    def start(self) -> "subprocess.Popen[bytes]":
        if self._closed:
            raise OSError("the coordinator is shutting down")
        if self._process is None or self._process.poll() is not None:
            self._end()
            # Its own session keeps Ctrl-C away. It ends when its stdin closes, however we do.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchfleet.server.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={
                    **os.environ,
                    "OPENBLAS_NUM_THREADS": "1",
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path[1:])),
                },
                start_new_session=True,
            )
        return self._process

    def interpret(self, journal: Path | bytes, attempt: str, timeout_s: float) -> dict[str, Any]:
        process, late = self.start(), False
        assert process.stdin and process.stdout
        path, data = (None, journal) if isinstance(journal, bytes) else (str(journal), b"")
        try:
            process.stdin.write(json.dumps([path, len(data), attempt]).encode() + b"\n" + data)
            process.stdin.flush()
            answers = select.poll()
            answers.register(process.stdout, select.POLLIN)
            if not (late := not answers.poll(min(1000 * timeout_s, 2**31 - 1))):
                return dict(json.loads(process.stdout.readline()))
        except (OSError, ValueError):
            pass
        self._end()
        if self._closed:  # no verdict: the agent keeps the journal, and brings it again
            raise OSError("the coordinator is shutting down")
        if late:
            return {
                "error": {"fault": "job", "message": f"interpreting the journal met its time limit of {timeout_s:g} s"}
            }
        return {"error": {"fault": "lab", "message": "the coordinator's worker died while it interpreted the journal"}}

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        self._end()
