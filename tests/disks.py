"""Small disks to fill or to make read-only. They need a mount namespace: `unshare --map-root-user --mount`."""

import contextlib
import os
import shutil
import subprocess


@contextlib.contextmanager
def mounted(folder, *options):
    subprocess.run(["mount", *options, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small(folder, mebibytes):
    folder.mkdir(exist_ok=True)
    return mounted(folder, "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs")


@contextlib.contextmanager
def read_only(folder):
    with mounted(folder, "--bind", folder):
        subprocess.run(["mount", "-o", "remount,ro,bind", folder], check=True)
        yield folder


def free(folder):
    return shutil.disk_usage(folder).free


def fill(folder, but=0):
    """Takes all the free space but so many bytes, and returns the file that has it."""
    with (folder / "ballast").open("ab") as file:
        while (room := free(folder) - but) > 0:
            with contextlib.suppress(OSError):  # a daemon wrote meanwhile
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, room)
    return folder / "ballast"
