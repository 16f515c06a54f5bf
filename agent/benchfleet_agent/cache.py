"""The blobs that this agent has fetched, so that a model crosses the link once. Runners add what they build."""

import contextlib
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchfleet_protocol.messages import Blob
from benchfleet_protocol.transfer import Partial
from benchfleet_protocol.util.files import hash_file
from benchfleet_protocol.util.hashes import LARGE, RememberedHash
from benchfleet_runner.faults import Fault, NoRoom

from .disk import USABLE_SHARE, format_mebibytes
from .sensors.host import boot_id
from .waiting import POLL_S, locked

DEFAULT_CAP = 20 << 30

Download = Callable[[Blob, int], Iterable[bytes]]  # from an offset; it may stop early
Pause = Callable[[float], None]  # waits for so many seconds, and raises if the attempt was stopped


class Cache:
    """A folder of files named by their hashes, from which the least recently used are evicted.

    Several attempts may use it at once.
    """

    def __init__(self, folder: Path, cap: int | None) -> None:
        self.folder = folder
        self._cap = cap
        self._users: Counter[Blob] = Counter()  # of the blobs in use
        self._fetching: dict[Blob, threading.Lock] = {}  # likewise
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()

    @contextlib.contextmanager
    def using(self, blobs: set[Blob], pause: Pause) -> Iterator[None]:
        """Makes room for the blobs, and keeps them from eviction. It waits while other runs' files take that room."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self._next_in_line, pause):  # or smaller runs could keep a large one out for ever
            while not self._reserve(blobs):
                pause(POLL_S)
        try:
            yield
        finally:
            with self._lock:
                self._users -= Counter(blobs)
                self._fetching = {blob: self._fetching[blob] for blob in self._users}

    def stage(self, files: dict[str, Blob], work: Path, download: Download, pause: Pause, copy: bool = False) -> None:
        """Puts files that are in use into `work`, and fetches those that are missing or corrupt.

        They are links to the cache's own, unless `copy`.
        """
        for name, blob in files.items():
            cached, placed = self.folder / blob.sha256, work / name
            with locked(self._fetching[blob], pause):
                if not self._is_intact(blob):
                    cached.unlink(missing_ok=True)
                    self._fetch(blob, cached, download)
                self._mark_used(blob)
                placed.parent.mkdir(parents=True, exist_ok=True)
                placed.unlink(missing_ok=True)  # from before a broken download
                if copy or not _link(cached, placed):
                    shutil.copyfile(cached, placed)

    def _is_intact(self, blob: Blob) -> bool:
        cached = self.folder / blob.sha256
        return cached.exists() and (self._verified(blob).recall(_stamp(cached)) or hash_file(cached)) == blob.sha256

    def _mark_used(self, blob: Blob) -> None:
        """Dates a file for eviction. A large one is remembered as verified, until it is written or the host reboots."""
        cached = self.folder / blob.sha256
        if blob.size < LARGE:
            return os.utime(cached)
        os.utime(cached, (before := time.time() - 3, before))  # so that any write gives it another time
        self._verified(blob).save(_stamp(cached), blob.sha256)

    def _verified(self, blob: Blob) -> RememberedHash:
        return RememberedHash(self.folder / f"{blob.sha256}.verified")

    def has_rotted(self, files: dict[str, Blob]) -> bool:
        """Hashes the large files again, after a run has failed. Returns whether any was damaged, and deletes that."""
        paths = [self.folder / blob.sha256 for blob in set(files.values()) if blob.size >= LARGE]
        damaged = [path for path in paths if path.exists() and hash_file(path) != path.name]
        for path in damaged:
            path.unlink()
        return bool(damaged)

    def is_truncated(self, files: dict[str, Blob]) -> bool:
        """Returns whether any of these files was cut short after it was staged."""
        sizes = {path.name: stat.st_size for path, stat in self._stats().items()}
        return any(sizes.get(blob.sha256, blob.size) < blob.size for blob in files.values())

    def evict(self, keep: int, spared: Iterable[Blob] = ()) -> None:
        """Deletes the least recently used files until at most `keep` bytes remain, beside those in use or `spared`."""
        with self._lock:
            kept = {blob.sha256 for blob in (*self._users, *spared)}
            for path, stat in sorted(self._stats().items(), key=lambda item: -item[1].st_mtime_ns):
                if path.stem not in kept:
                    keep -= stat.st_size
                    if keep < 0:
                        path.unlink(missing_ok=True)

    def _stats(self) -> dict[Path, os.stat_result]:
        stats = {}
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):
                if path.is_file():
                    stats[path] = path.stat()
        return stats

    def _fetch(self, blob: Blob, cached: Path, download: Download) -> None:
        partial = Partial(cached.with_suffix(".part"))
        for _ in range(2):
            while partial.size < blob.size:
                for data in download(blob, partial.size):
                    partial.append(partial.size, data)
            if partial.commit(blob.size, blob.sha256, cached).committed:
                return
        raise Fault(f"blob {blob.sha256[:12]} arrived damaged twice; run `benchfleet store check`", "lab")

    def _reserve(self, needed: set[Blob]) -> bool:
        """Marks the blobs as in use and evicts others, if they fit beside those that are. Raises if they never would.

        Without a cap, the cache keeps to half of the disk's room.
        """
        size = sum(blob.size for blob in needed)
        if self._cap is not None and size > self._cap:
            cap = format_mebibytes(self._cap)
            raise Fault(f"the run's files take {format_mebibytes(size)}, past the agent's cache_size of {cap}")
        with self._lock:
            room = shutil.disk_usage(self.folder).free + sum(stat.st_size for stat in self._stats().values())
            usable = int(room * USABLE_SHARE)
            most = usable if self._cap is None else min(self._cap, usable)
            if (in_use := sum(blob.size for blob in needed.union(self._users))) > most:
                if self._users:
                    return False
                raise NoRoom(
                    f"the run's files take {format_mebibytes(size)}, "
                    f"and the agent has room for {format_mebibytes(usable)}"
                )
            self.evict((min(DEFAULT_CAP, room // 2) if self._cap is None else most) - in_use, spared=needed)
            self._users.update(needed)
            self._fetching = {blob: threading.Lock() for blob in needed} | self._fetching
            return True


def _stamp(cached: Path) -> list[object]:
    """Returns what a write or a power cut changes. The ctime is of no use, since each run links the file."""
    stat = cached.stat()
    return [stat.st_ino, stat.st_size, stat.st_mtime_ns, boot_id()]


def _link(cached: Path, placed: Path) -> bool:
    """Makes a hard link if it can. A symlink will not do: ONNX Runtime refuses weights outside the model's folder."""
    try:
        os.link(cached, placed)
    except OSError:
        return False
    return True
