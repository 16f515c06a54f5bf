"""The agent's cache of blobs, with a download that it controls."""

import hashlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchfleet_agent import cache as cache_module
from benchfleet_agent.cache import Cache
from benchfleet_protocol.errors import Unreachable
from benchfleet_protocol.messages import Blob
from benchfleet_runner.faults import Fault, NoRoom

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


def stage(cache, names, download, work="work"):
    cache.stage({f"model/{name}": BLOBS[name] for name in names}, Path(work), download)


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
