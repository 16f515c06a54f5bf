"""Pairs the inputs or outputs of two exports of one model, whose names may differ."""

from collections.abc import Callable, Mapping, Sequence

Port = tuple[str, Sequence[object]]  # its type and shape

# What two ports must share, from the most to nothing. The later ones only pair up what is left over on both sides.
_LIKENESSES: list[Callable[[Port], object]] = [
    lambda port: ("float" in port[0], [size for size in port[1] if size != 1]),
    lambda port: ("float" in port[0], len(port[1])),
    lambda port: None,
]


def pair(a: Mapping[str, Port], b: Mapping[str, Port]) -> dict[str, str]:
    """B's name for each of A's: the same name, or else one that fits. Ports that are alike pair in their order."""
    paired = {name: name for name in a if name in b}
    for likeness in _LIKENESSES:
        first = {name: likeness(port) for name, port in a.items() if name not in paired}
        second = {name: likeness(port) for name, port in b.items() if name not in paired.values()}
        for key in first.values():
            own, others = ([name for name, each in side.items() if each == key] for side in (first, second))
            if len(own) == len(others) and (len(own) == 1 or likeness is _LIKENESSES[0]):
                paired.update(zip(own, others, strict=True))
        if len(a) != len(b):
            break
    return paired


def guessed(a: Mapping[str, Port], paired: Mapping[str, str]) -> dict[str, str]:
    """Those of `pair`'s pairs that only their order made."""
    renamed = {name: _LIKENESSES[0](a[name]) for name, other in paired.items() if name != other}
    return {name: paired[name] for name, key in renamed.items() if list(renamed.values()).count(key) > 1}
