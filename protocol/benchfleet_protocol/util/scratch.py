"""Temporary files and folders that a killed process does not leak.

Their maker holds a lock on each, which ends with the process. So one that can be locked is abandoned.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

PREFIX = ".benchfleet-tmp-"


@contextlib.contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """Makes a private temporary folder, by default in the system's, and removes the abandoned ones beside it."""
    parent = parent or Path(tempfile.gettempdir())
    sweep(parent)
    with _locked(parent, _make_folder) as (path, _):
        yield path


def file(parent: Path, mode: int) -> contextlib.AbstractContextManager[tuple[Path, int]]:
    """Makes a temporary file, and gives its path and a descriptor for writing."""
    return _locked(parent, lambda path: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def _make_folder(path: Path) -> int:
    path.mkdir(0o700)
    return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def _locked(parent: Path, make: Callable[[Path], int]) -> Iterator[tuple[Path, int]]:
    while True:
        with contextlib.ExitStack() as stack:
            stack.callback(remove, path := parent / f"{PREFIX}{secrets.token_hex(4)}")
            try:
                descriptor = make(path)
            except FileNotFoundError:
                if parent.is_dir():  # a sweep came between the making and the opening
                    continue
                raise
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # a file system without locks is never swept
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if path.exists():
                yield path, descriptor
                return


def sweep(parent: Path) -> None:
    """Removes the temporary files and folders in `parent` whose maker has died."""
    for path in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(path)


def remove(path: Path) -> None:
    """Removes a file or a tree as far as it can, even the folders that a program made read-only."""
    if path.is_symlink() or not path.is_dir():
        with contextlib.suppress(OSError):
            path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.chmod(0o700)
        for child in path.iterdir():
            remove(child)
        path.rmdir()
