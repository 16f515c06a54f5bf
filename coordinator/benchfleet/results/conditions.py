"""A difference between the conditions that runs recorded."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """A condition, such as the driver's version, with its value on each side."""

    key: str
    a: Any
    b: Any
