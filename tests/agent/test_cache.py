"""The agent's cache of blobs, with a download that it controls."""

import contextlib
import hashlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchfleet_agent import cache as cache_module
from benchfleet_agent.cache import Cache
from benchfleet_protocol.errors import Unreachable
from benchfleet_protocol.messages import Blob
from benchfleet_runner.faults import Fault, NoRoom
from helpers import until

CONTENTS = {name: name.encode() * 100 for name in "abc"}
BLOBS = {name: Blob(hashlib.sha256(data).hexdigest(), len(data)) for name, data in CONTENTS.items()}
NAMES = {blob.sha256: name for name, blob in BLOBS.items()}


class Coordinator:
    """Serves the blobs and notes each request. The first `damaged` downloads have wrong bytes."""

    def __init__(self, damaged=0):
        self.requests = []
        self._damaged = damaged

    def download(self, blob, offset):
        self.requests.append((NAMES[blob.sha256], offset))
        data = CONTENTS[NAMES[blob.sha256]][offset:]
        yield data.upper() if len(self.requests) <= self._damaged else data


@contextlib.contextmanager
def staged(cache, names, download, work="work", pause=time.sleep, **options):
    with cache.using({BLOBS[name] for name in names}, pause):
        cache.stage({f"model/{name}": BLOBS[name] for name in names}, Path(work), download, pause, **options)
        yield


def stage(*arguments, **options):
    with staged(*arguments, **options):
        pass


def cached(cache):
    return sorted(NAMES[path.name] for path in cache.folder.iterdir())


def test_a_blob_is_fetched_once_and_linked_into_each_work_folder():
    cache, coordinator = Cache(Path("cache"), None), Coordinator()
    for work in "first", "second":
        stage(cache, "a", coordinator.download, work)
    assert coordinator.requests == [("a", 0)]
    assert Path("second/model/a").read_bytes() == CONTENTS["a"]
    assert Path("second/model/a").samefile("first/model/a")


def test_a_blob_that_changed_on_the_disk_is_fetched_again():
    cache, coordinator = Cache(Path("cache"), None), Coordinator()
    stage(cache, "a", coordinator.download, "first")
    Path("first/model/a").write_bytes(b"x" * 100)
    stage(cache, "a", coordinator.download, "second")
    assert Path("second/model/a").read_bytes() == CONTENTS["a"]


def test_a_broken_download_resumes_where_it_stopped():
    def breaking(blob, offset):
        yield CONTENTS["a"][:30]
        raise Unreachable("gone")

    cache, coordinator = Cache(Path("cache"), None), Coordinator()
    with pytest.raises(Unreachable):
        stage(cache, "a", breaking)
    stage(cache, "a", coordinator.download)
    assert coordinator.requests == [("a", 30)]
    assert Path("work/model/a").read_bytes() == CONTENTS["a"]


def test_a_damaged_download_is_tried_once_more():
    stage(Cache(Path("cache"), None), "a", Coordinator(damaged=1).download)
    assert Path("work/model/a").read_bytes() == CONTENTS["a"]


def test_two_damaged_downloads_are_the_labs_fault():
    cache = Cache(Path("cache"), None)
    with pytest.raises(Fault, match=BLOBS["a"].sha256[:12]) as caught:
        stage(cache, "a", Coordinator(damaged=2).download)
    assert caught.value.fault == "lab"
    assert cached(cache) == []


def test_the_least_recently_used_blob_is_evicted():
    cache, coordinator = Cache(Path("cache"), 200), Coordinator()
    stage(cache, "ab", coordinator.download, "first")
    for seconds, name in enumerate("ab", 1):
        os.utime(cache.folder / BLOBS[name].sha256, (seconds, seconds))
    stage(cache, "a", coordinator.download, "second")
    stage(cache, "c", coordinator.download, "third")
    assert cached(cache) == ["a", "c"]


def test_a_blob_that_the_run_needs_is_kept_however_old():
    cache, coordinator = Cache(Path("cache"), 200), Coordinator()
    stage(cache, "ab", coordinator.download, "first")
    os.utime(cache.folder / BLOBS["a"].sha256, (1, 1))
    stage(cache, "ca", coordinator.download, "second")
    assert cached(cache) == ["a", "c"]
    assert [name for name, _ in coordinator.requests] == ["a", "b", "c"]


def test_files_past_the_cap_are_the_jobs_fault():
    with pytest.raises(Fault, match="cache_size") as caught:
        stage(Cache(Path("cache"), 199), "ab", Coordinator().download)
    assert caught.value.fault == "job"


def test_files_past_the_disks_room_do_not_count_against_the_device(monkeypatch):
    monkeypatch.setattr(cache_module.shutil, "disk_usage", lambda _: SimpleNamespace(free=105))
    with pytest.raises(NoRoom) as caught:
        stage(Cache(Path("cache"), None), "a", Coordinator().download)
    assert (caught.value.fault, caught.value.device_at_fault) == ("lab", False)


def test_a_file_that_was_cut_short_after_staging_is_noticed():
    cache = Cache(Path("cache"), None)
    stage(cache, "a", Coordinator().download)
    assert not cache.is_truncated({"model/a": BLOBS["a"]})
    os.truncate("work/model/a", 10)
    assert cache.is_truncated({"model/a": BLOBS["a"]})


def test_four_attempts_that_need_one_blob_fetch_it_once():
    cache, coordinator, waiting = Cache(Path("cache"), None), Coordinator(), set()

    def download(blob, offset):
        until(lambda: len(waiting) == 3)
        return coordinator.download(blob, offset)

    def attempt(work):
        stage(cache, "a", download, work, lambda _: waiting.add(work))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(attempt, "wxyz"))
    assert coordinator.requests == [("a", 0)]
    assert {Path(work, "model/a").read_bytes() for work in "wxyz"} == {CONTENTS["a"]}


def test_a_fetch_that_is_cancelled_is_taken_over_by_the_next_attempt():
    cache, coordinator = Cache(Path("cache"), None), Coordinator()
    fetching, waits = threading.Event(), threading.Event()

    def cancelled(blob, offset):
        yield CONTENTS["a"][:30]
        fetching.set()
        waits.wait(60)
        raise Fault("stopped")

    with ThreadPoolExecutor() as threads:
        first = threads.submit(stage, cache, "a", cancelled, "first")
        assert fetching.wait(60)
        stage(cache, "a", coordinator.download, pause=lambda _: waits.set())
    assert (str(first.exception()), coordinator.requests) == ("stopped", [("a", 30)])


def test_what_is_in_use_is_never_evicted_and_a_run_waits_for_its_room():
    cache, coordinator = Cache(Path("cache"), 200), Coordinator()
    with contextlib.ExitStack() as first:
        first.enter_context(staged(cache, "a", coordinator.download, "first"))
        os.utime(cache.folder / BLOBS["a"].sha256, (1, 1))
        stage(cache, "b", coordinator.download, "second")
        stage(cache, "c", coordinator.download, "third")
        assert cached(cache) == ["a", "c"]
        cache.evict(keep=0)
        assert cached(cache) == ["a"]
        seen = []
        stage(cache, "bc", coordinator.download, "fourth", lambda _: (seen.append(cached(cache)), first.close()))
    assert (seen, cached(cache)) == ([["a"]], ["b", "c"])


def test_a_program_that_changes_its_copy_does_not_change_a_neighbours():
    cache, download = Cache(Path("cache"), None), Coordinator().download
    stage(cache, "a", download, "neighbour")
    stage(cache, "a", download, "program", copy=True)
    Path("program/model/a").write_bytes(b"changed")
    assert Path("neighbour/model/a").read_bytes() == CONTENTS["a"]
