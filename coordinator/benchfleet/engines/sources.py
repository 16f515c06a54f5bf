"""Finds the files that a spec names, hashes them, and caches what is read from them."""

import contextlib
import hashlib
import json
import os
import posixpath
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from benchfleet_protocol import __version__, serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import hash_file, replacing
from benchfleet_protocol.util.hashes import LARGE, RememberedHash
from benchfleet_protocol.util.text import escape_control_chars

from ..formats import hub

T = TypeVar("T")
SLOW_TO_HASH = 1 << 30
MOST_FILES = 2000  # of a model, so that they fit in a task


def locate(reference: str, base: Path, or_folder: bool = False) -> tuple[Path, str]:
    """Returns the file, and a reference that names the same file from any folder and on any day."""
    if reference.startswith(hub.PREFIX):
        return hub.fetch(reference)
    path = base / os.path.expanduser(reference)
    if or_folder and os.path.isdir(path):
        path = Path(os.path.abspath(path))  # which has a name even for "."
    elif not os.path.isfile(path):
        raise BadInput(f"{path}: {'not a file' if os.path.exists(path) else 'no such file'}", "not_found")
    if not os.access(path, os.R_OK):
        raise BadInput(f"{path}: no permission to read it", "invalid_file")
    return path, str(path)


def identity(files: dict[str, Blob]) -> str:
    """Returns a hash of a set of files: a single file's own, or else a hash over all the files' hashes."""
    if len(files) == 1:
        return next(iter(files.values())).sha256
    return hashlib.sha256("".join(blob.sha256 for _, blob in sorted(files.items())).encode()).hexdigest()


def files_in(folder: Path) -> list[Path]:
    """Lists the files below a folder, less those that are hidden, such as `.git`. Links are followed."""

    def refuse(error: OSError) -> None:
        raise error

    files = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MOST_FILES:
            raise BadInput(f"{folder} has over {MOST_FILES:,} files; name the model's own folder", "too_large")
    if not files:
        raise BadInput(f"{folder} is an empty folder", "not_found")
    for file in files:
        if not file.is_file():
            raise BadInput(f"{file} is a broken link, or no ordinary file", "not_found")
        if escape_control_chars(str(file)) != str(file):
            raise BadInput(f"{str(file)!r} has a control character, or is not UTF-8; rename it", "invalid_file")
    return sorted(files)


def beside(pinned: str) -> Callable[[str], Path]:
    """Returns a function that finds a file by its name in the folder of `pinned`, which may be on the hub."""
    return lambda name: locate(posixpath.join(posixpath.dirname(pinned), name), Path.cwd())[0]


def _stamp(stat: os.stat_result) -> list[object]:
    """Returns what any change to a file changes. Its ctime does even where a tool puts the mtime back."""
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


class FileResolver:
    """The files of one submission. `paths` has each blob's file, and `pinned` each reference's lasting form."""

    def __init__(
        self, base: Path, cache: Path, scratch: Path, admit: Callable[[int], None] = lambda size: None
    ) -> None:
        """`admit` raises for a size that the coordinator would refuse."""
        self._admit = admit
        self._base, self._cache, self.scratch = base, cache, scratch
        self._memo: dict[object, Any] = {}
        self.paths: dict[Blob, Path] = {}
        self.pinned: dict[str, str] = {}

    def memoize(self, key: object, compute: Callable[[], T]) -> T:
        """Returns `compute()`, called once for each key, since a sweep reads the same files at every point."""
        if key not in self._memo:
            self._memo[key] = compute()
        return cast(T, self._memo[key])

    def locate(self, reference: str) -> Path:
        path, self.pinned[reference] = self.memoize(reference, lambda: locate(reference, self._base))
        return path

    def locate_model(self, reference: str) -> Path:
        """Finds a file or a folder."""
        path, self.pinned[reference] = self.memoize((reference, "model"), lambda: locate(reference, self._base, True))
        return path

    def blobs(self, path: Path, name: str) -> dict[str, Blob]:
        """Returns a file as `name`, or each file of a folder below `name`, and registers them for upload."""
        if not path.is_dir():
            return {name: self.blob(path)}
        files = self.memoize((path, "files"), lambda: files_in(path))
        return {f"{name}/{file.relative_to(path).as_posix()}": self.blob(file) for file in files}

    def folder(self, reference: str) -> Path:
        return self._base / os.path.expanduser(reference)

    def sibling(self, reference: str, name: str) -> Path:
        """Finds the file `name` in the folder of `reference`."""
        return self.locate(posixpath.join(posixpath.dirname(self.pinned.get(reference, reference)), name))

    def blob(self, path: Path) -> Blob:
        """Hashes a file, and registers it for upload."""

        blob = self.memoize(path, lambda: self._hashed(path))
        self.paths[blob] = path
        return blob

    def _hashed(self, path: Path) -> Blob:
        """Hashes a file, unless it is large and has not changed since it was last hashed."""
        stat, began_ns = path.stat(), time.time_ns()
        if stat.st_size < LARGE:
            return Blob(hash_file(path), stat.st_size)
        remembered = RememberedHash(self._cache / "hashes" / f"{stat.st_dev}-{stat.st_ino}")
        if not (sha256 := remembered.recall(_stamp(stat))):
            if stat.st_size > SLOW_TO_HASH:
                self._admit(stat.st_size)
            sha256 = hash_file(path)
            # A write within one tick of the file system's clock would leave the times as they are.
            tick_ns = 20_000_000 if stat.st_ctime_ns % 10**9 else 2 * 10**9
            if _stamp(path.stat()) == _stamp(stat) and began_ns - stat.st_ctime_ns > tick_ns:
                remembered.save(_stamp(stat), sha256)
        return Blob(sha256, stat.st_size)

    def blob_of(self, data: bytes) -> Blob:
        """Writes the bytes to a scratch file, and registers that for upload."""
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data))
        if blob not in self.paths:
            self.paths[blob] = self.scratch / blob.sha256
            self.paths[blob].write_bytes(data)
        return blob

    def cached_metadata(self, path: Path, kind: type[T], read: Callable[[Path], T]) -> T:
        """Returns `read(path)`, which is cached on disk by the file's hash."""
        cached = self._cache / f"{self.blob(path).sha256}-{kind.__name__}-{__version__}.json"

        def recall() -> T:
            with contextlib.suppress(OSError, ValueError):
                return serde.load(kind, json.loads(cached.read_text()))
            value = read(path)
            with contextlib.suppress(OSError), replacing(cached) as file:
                file.write(json.dumps(serde.dump(value)).encode())
            return value

        return self.memoize(cached, recall)
