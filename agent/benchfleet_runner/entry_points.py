"""Finds the entry points of plug-ins, for the runner and for the client. Runs on Python 3.5, where it finds none."""

import contextlib
import sys
from typing import Any, Container, Dict, List, NamedTuple

Claim = NamedTuple("Claim", [("package", str), ("version", str), ("entry_point", Any)])


def claims(group: str, built_in: Container[str]) -> Dict[str, List[Claim]]:
    """Returns the packages that claim each name in a group, but for the names that are built in."""
    if sys.version_info < (3, 8):
        return {}
    from importlib import metadata

    by_name = {}  # type: Dict[str, Dict[str, Claim]]
    for distribution in metadata.distributions():
        with contextlib.suppress(TypeError, ValueError):  # one package's damaged metadata must not hide the rest
            for point in distribution.entry_points:
                if point.group == group and point.name not in built_in:
                    claim = Claim(distribution.metadata["Name"], distribution.version, point)
                    # A package that is on the path twice counts where it comes first.
                    by_name.setdefault(point.name, {}).setdefault(claim.package, claim)
    return {name: list(by_package.values()) for name, by_package in sorted(by_name.items())}
