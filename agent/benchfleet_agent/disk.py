"""How much of the disk an agent may use."""

USABLE_SHARE = 0.9  # of the free space: a board with a full disk may not boot
MIN_FREE_BYTES = 1 << 20  # with less, a disk is full for every job


def format_mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
