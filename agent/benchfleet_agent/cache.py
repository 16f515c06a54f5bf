"""The blobs that this agent has fetched, so that a model crosses the link once. Runners add what they build."""

import contextlib
import os
import shutil
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from benchfleet_protocol.messages import Blob
from benchfleet_protocol.transfer import Partial
from benchfleet_protocol.util.files import hash_file
from benchfleet_runner.faults import Fault, NoRoom

from .disk import USABLE_SHARE, format_mebibytes

DEFAULT_CAP = 20 << 30

Download = Callable[[Blob, int], Iterable[bytes]]  # from an offset; it may stop early


class Cache:
    """A folder of files named by their hashes, from which the least recently used are evicted."""

    def __init__(self, folder: Path, cap: int | None) -> None:
        self.folder = folder
        self._cap = cap

    def stage(self, files: dict[str, Blob], work: Path, download: Download) -> None:
        """Puts the files into `work`, fetching those that are missing or corrupt."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._make_room(set(files.values()))
        for name, blob in files.items():
            cached, placed = self.folder / blob.sha256, work / name
            if not cached.exists() or hash_file(cached) != blob.sha256:
                cached.unlink(missing_ok=True)
                self._fetch(blob, cached, download)
            os.utime(cached)
            placed.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(cached, placed)  # not a symlink: ONNX Runtime refuses weights outside the model's folder
            except OSError:
                shutil.copyfile(cached, placed)

    def is_truncated(self, files: dict[str, Blob]) -> bool:
        """Returns whether any of these files was cut short after it was staged."""
        sizes = {path.name: stat.st_size for path, stat in self._stats().items()}
        return any(sizes.get(blob.sha256, blob.size) < blob.size for blob in files.values())

    def evict(self, keep: int, spared: Container[str] = ()) -> None:
        """Deletes the least recently used files until at most `keep` bytes remain, apart from the `spared` hashes."""
        for path, stat in sorted(self._stats().items(), key=lambda item: -item[1].st_mtime_ns):
            if path.stem not in spared:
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

    def _make_room(self, needed: set[Blob]) -> None:
        """Checks that the files fit, and evicts others. Without a cap the cache keeps to half of the disk's room."""
        size = sum(blob.size for blob in needed)
        if self._cap is not None and size > self._cap:
            cap = format_mebibytes(self._cap)
            raise Fault(f"the run's files take {format_mebibytes(size)}, past the agent's cache_size of {cap}")
        room = shutil.disk_usage(self.folder).free + sum(stat.st_size for stat in self._stats().values())
        usable = int(room * USABLE_SHARE)
        if size > usable:
            raise NoRoom(
                f"the run's files take {format_mebibytes(size)}, and the agent has room for {format_mebibytes(usable)}"
            )
        limit = min(DEFAULT_CAP, room // 2) if self._cap is None else min(self._cap, usable)
        self.evict(keep=limit - size, spared={blob.sha256 for blob in needed})
