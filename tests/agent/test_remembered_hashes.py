"""Large files are hashed once, on the client and on the agent, and again whenever they may have changed."""

import hashlib
import os
import time
from pathlib import Path

import pytest

from benchfleet.engines import sources
from benchfleet_agent import cache
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import hash_file
from helpers import until

DATA = b"model" * 100


def blob_of(data):
    return Blob(hashlib.sha256(data).hexdigest(), len(data))


@pytest.fixture
def reads(monkeypatch):
    paths = []
    for module in sources, cache:
        monkeypatch.setattr(module, "LARGE", 100)
        monkeypatch.setattr(module, "hash_file", lambda path: paths.append(path) or hash_file(path))
    return paths


def test_the_client_hashes_again_after_any_write(reads):
    def hashed():
        return sources.FileResolver(Path(), Path("cache"), Path()).blob(path)

    (path := Path("model")).write_bytes(DATA)
    until(lambda: hashed() and any(Path("cache").glob("hashes/*")))  # once the write is a clock's tick old
    reads.clear()
    assert (hashed(), reads) == (blob_of(DATA), [])

    before = path.stat()
    path.write_bytes(DATA.upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as cp -p and rsync do
    assert hashed() == blob_of(DATA.upper())
    next(Path("cache").glob("hashes/*")).write_text("[1")
    assert hashed() == blob_of(DATA.upper())


def test_the_agent_hashes_again_after_a_write_a_reboot_or_a_failure(reads, monkeypatch):
    store, files, downloads = cache.Cache(Path("cache"), 10**6), {"model": blob_of(DATA)}, []

    def staged():
        with store.using(set(files.values()), time.sleep):
            store.stage(files, Path("work"), lambda *_: downloads.append(1) or iter([DATA]), time.sleep)
        return Path("work/model").read_bytes()

    assert (staged(), staged(), reads, len(downloads)) == (DATA, DATA, [], 1)
    monkeypatch.setattr(cache, "boot_id", lambda: "another")
    assert (staged(), staged(), len(reads), len(downloads)) == (DATA, DATA, 1, 1)
    (cached := Path("cache", blob_of(DATA).sha256)).chmod(0o600)
    cached.write_bytes(DATA.upper())
    assert (staged(), len(downloads)) == (DATA, 2)

    before = cached.stat()
    cached.chmod(0o600)
    cached.write_bytes(DATA.upper())
    os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))  # as if the disk had done it
    assert store.has_rotted(files)
    assert (staged(), store.has_rotted(files)) == (DATA, False)
