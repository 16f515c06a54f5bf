"""Pairs the inputs or outputs of two exports of one model, whose names may differ."""

from collections.abc import Callable, Mapping, Sequence

TypeAndShape = tuple[str, Sequence[object]]  # the type and shape of an input or output

# What two tensors must share, from the most to nothing. The later ones only pair up what is left over on both sides.
_LIKENESSES: list[Callable[[TypeAndShape], object]] = [
    lambda tensor: ("float" in tensor[0], [size for size in tensor[1] if size != 1]),
    lambda tensor: ("float" in tensor[0], len(tensor[1])),
    lambda tensor: None,
]


def pair(a: Mapping[str, TypeAndShape], b: Mapping[str, TypeAndShape]) -> dict[str, str]:
    """Returns B's name for each of A's: the same name, or else one that fits. Alike tensors pair in their order."""
    paired = {name: name for name in a if name in b}
    for likeness in _LIKENESSES:
        first = {name: likeness(tensor) for name, tensor in a.items() if name not in paired}
        second = {name: likeness(tensor) for name, tensor in b.items() if name not in paired.values()}
        for key in first.values():
            names, others = ([name for name, other_key in side.items() if other_key == key] for side in (first, second))
            if len(names) == len(others) and (len(names) == 1 or likeness is _LIKENESSES[0]):
                paired.update(zip(names, others, strict=True))
        if len(a) != len(b):
            break
    return paired


def guessed(a: Mapping[str, TypeAndShape], paired: Mapping[str, str]) -> dict[str, str]:
    """Returns those of `pair`'s pairs that only their order made."""
    renamed = {name: _LIKENESSES[0](a[name]) for name, other in paired.items() if name != other}
    return {name: paired[name] for name, key in renamed.items() if list(renamed.values()).count(key) > 1}
