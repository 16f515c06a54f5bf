"""The room on the store's disk, and the reserve that lets a full one be cleaned.

Transfers stop short of filling the disk, so that the index can still be written. Something else may fill it, though,
and deleting needs room too. So the home has a file of unused space, which is given up when it is needed.
"""

import contextlib
import os
import shutil
from pathlib import Path

RESERVE = "reserve"
MARGIN = 64 << 20  # the most that transfers leave free
STEP = 2 << 20  # the reserve grows in multiples of this
TO_OPEN = 256 << 10  # SQLite makes two files even to read


def _margin(total: int) -> int:
    return min(MARGIN, total // 20)


def room(home: Path) -> int:
    """Returns the bytes that transfers may take now."""
    usage = shutil.disk_usage(home)
    return max(usage.free - _margin(usage.total), 0)


def capacity(home: Path) -> int:
    """Returns the bytes that transfers could take if the disk were empty."""
    total = shutil.disk_usage(home).total
    return total - 2 * _margin(total)


def fill_reserve(home: Path, largest_file: int, greedy: bool) -> None:
    """Grows the reserve, as far as there is room, so that a file of this size could be rewritten.

    After `store gc` it is `greedy`, and takes the margin too: whatever filled the disk may still be writing.
    """
    with contextlib.suppress(OSError, AttributeError), (home / RESERVE).open("ab") as file:  # macOS cannot allocate
        usage = shutil.disk_usage(home)
        wanted = min(STEP * (1 + round(largest_file / STEP)), _margin(usage.total))
        if (more := min(wanted - file.tell(), usage.free - TO_OPEN if greedy else room(home))) > 0:
            os.posix_fallocate(file.fileno(), file.tell(), more)


def release_reserve(home: Path) -> None:
    """Gives the whole reserve back to the disk."""
    with contextlib.suppress(OSError):
        os.truncate(home / RESERVE, 0)


def is_full(home: Path) -> bool:
    """Tells whether the disk is too full even to open the index."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage(home).free < TO_OPEN
    return False


def make_room_to_open(home: Path) -> None:
    """Gives up a little of the reserve if the disk is full. The last of it is for `store gc` alone."""
    with contextlib.suppress(OSError):
        usage, size = shutil.disk_usage(home), (home / RESERVE).stat().st_size
        if (smaller := max(size - (TO_OPEN - usage.free), min(STEP, _margin(usage.total)) // 2)) < size:
            os.truncate(home / RESERVE, smaller)
