"""Keeps a worker process to interpret journals, so that a slow or broken one costs only itself."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


class Interpreter:
    """For one thread."""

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

    def interpret(self, journals: Sequence[tuple[Path | bytes, str]], timeout_s: float) -> list[dict[str, Any]]:
        """The results of several, each given with its attempt. Each has the time limit to itself."""
        results: list[dict[str, Any]] = []
        while len(results) < len(journals):
            try:
                for result in self._ask(journals[len(results) :], timeout_s):
                    results.append(result)
            except (OSError, ValueError, EOFError) as error:
                self._end()
                if self._closed:  # no verdict: the agent keeps the journal, and brings it again
                    raise OSError("the coordinator is shutting down") from None
                late = "job", f"interpreting the journal met its time limit of {timeout_s:g} s"
                dead = "lab", "the coordinator's worker died while it interpreted the journal"
                fault, message = late if isinstance(error, TimeoutError) else dead
                results.append({"error": {"fault": fault, "message": message}})
        return results

    def _ask(self, journals: Sequence[tuple[Path | bytes, str]], timeout_s: float) -> Iterator[dict[str, Any]]:
        process, answers, unread = self.start(), select.poll(), b""
        assert process.stdin and process.stdout
        listed = [[len(each) if isinstance(each, bytes) else str(each), attempt] for each, attempt in journals]
        process.stdin.write(
            b"".join([json.dumps(listed).encode(), b"\n", *(each for each, _ in journals if isinstance(each, bytes))])
        )
        process.stdin.flush()
        answers.register(process.stdout, select.POLLIN)
        for _journal in journals:
            while b"\n" not in unread:
                if not answers.poll(min(1000 * timeout_s, 2**31 - 1)):
                    raise TimeoutError
                if not (more := os.read(process.stdout.fileno(), 1 << 20)):
                    raise EOFError
                unread += more
            line, _, unread = unread.partition(b"\n")
            yield json.loads(line)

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
