"""Recognises what desktops, editors and people leave in a folder, beside the files that it is for."""

import re
from pathlib import Path

_LITTER = re.compile(
    r"\..*|~\$.*|.*~|.*:zone\.identifier|(eh)?thumbs\.db|desktop\.ini|icon\r|readme(\..*)?", re.I | re.S
)


def is_litter(path: Path) -> bool:
    """Returns whether a file is to be ignored.

    That includes hidden files, such as .DS_Store and the ._NAME that macOS writes beside each file on a foreign disk.
    """
    return bool(_LITTER.fullmatch(path.name))
