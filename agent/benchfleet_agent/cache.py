"""The blobs that this agent has fetched, so that a model crosses the link once. Runners add what they build."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from benchfleet_protocol.files import hash_file
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.transfer import Partial

from .outcome import Failure, mebibytes

DEFAULT_CAP = 20 << 30

Download = Callable[[Blob, int], Iterable[bytes]]  # from an offset; it may stop early


class Cache:
    def __init__(self, folder: Path, cap: int | None) -> None:
        self.folder, self._cap = folder, cap

    def lay_out(self, files: dict[str, Blob], work: Path, download: Download) -> None:
        """Puts the files into `work`, fetching those that are missing or corrupt."""
        self.folder.mkdir(exist_ok=True)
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

    def _fetch(self, blob: Blob, cached: Path, download: Download) -> None:
        partial = Partial(cached.with_suffix(".part"))
        for _ in range(2):
            while partial.size < blob.size:
                for data in download(blob, partial.size):
                    partial.append(partial.size, data)
            if partial.seal(blob.size, blob.sha256, cached).sealed:
                return
        raise Failure("lab", f"blob {blob.sha256[:12]} arrived damaged twice; run `benchfleet store check`")

    def _make_room(self, needed: set[Blob]) -> None:
        """Evicts the least recently used. Without a cap of its own the cache keeps to half of the disk's room."""
        size, names = sum(blob.size for blob in needed), {blob.sha256 for blob in needed}
        if self._cap is not None and size > self._cap:
            cap = mebibytes(self._cap)
            raise Failure("job", f"the run's files take {mebibytes(size)}, past the agent's cache_size of {cap}")
        stats = {path: path.stat() for path in self.folder.iterdir()}
        room = shutil.disk_usage(self.folder).free + sum(stat.st_size for stat in stats.values())
        cap_now = min(DEFAULT_CAP, room // 2) if self._cap is None else min(self._cap, int(room * 0.9))
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
            if path.stem not in names:
                size += stats[path].st_size
                if size > cap_now:
                    path.unlink()
