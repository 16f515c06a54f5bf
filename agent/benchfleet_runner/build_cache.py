"""Keeps what engines build on a target, so that it is built once. It lives in the agent's cache, which evicts it."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from typing import Any, Iterator

from .recorder import Recorder


class BuildCache:
    """Bytes by key, where a key is anything that JSON can hold.

    A file starts with the hash of the rest, so a damaged one is a miss.
    """

    def __init__(self, folder: str, recorder: Recorder) -> None:
        self._folder = folder
        self._recorder = recorder

    def _path(self, key: Any) -> str:
        return os.path.join(self._folder, _digest(key) + ".built")

    @contextlib.contextmanager
    def locked(self, key: Any) -> Iterator[None]:
        """Keeps other runners from this key, so that one builds and the rest find its result.

        Each key has a byte of one file, in a folder that eviction leaves alone.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # a disk that takes no lock file takes no build either
                os.makedirs(os.path.join(self._folder, "locks"), exist_ok=True)
                file = stack.enter_context(open(os.path.join(self._folder, "locks", "builds"), "ab"))
                offset = int(_digest(key)[:7], 16)
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                except (BlockingIOError, PermissionError):
                    self._recorder.write("build_wait", waiting=True)
                    try:
                        fcntl.lockf(file, fcntl.LOCK_EX, 1, offset)
                    finally:
                        self._recorder.write("build_wait", waiting=False)
            yield

    def get(self, key: Any) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                digest, data = file.read(32), file.read()
            os.utime(self._path(key))
        except OSError:
            return None
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, key: Any, data: bytes) -> None:
        draft = f"{self._path(key)}.{os.getpid()}"
        try:
            with open(draft, "wb") as file:
                file.write(hashlib.sha256(data).digest())
                file.write(data)
            os.replace(draft, self._path(key))
        except OSError:  # a full disk costs the next run a build, and this one nothing
            with contextlib.suppress(OSError):
                os.remove(draft)


def _digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
