"""Keeps what engines build on a target, so that it is built once. It lives in the agent's cache, which evicts it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any


class BuildCache:
    """Bytes by key, where a key is anything that JSON can hold.

    A file starts with the hash of the rest, so a damaged one is a miss.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _path(self, key: Any) -> str:
        return os.path.join(
            self._folder, hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest() + ".built"
        )

    def get(self, key: Any) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                digest, data = file.read(32), file.read()
            os.utime(self._path(key))
        except OSError:
            return None
        return data if hashlib.sha256(data).digest() == digest else None

    def put(self, key: Any, data: bytes) -> None:
        try:
            with open(self._path(key), "wb") as file:
                file.write(hashlib.sha256(data).digest())
                file.write(data)
        except OSError:  # a full disk costs the next run a build, and this one nothing
            with contextlib.suppress(OSError):
                os.remove(self._path(key))
