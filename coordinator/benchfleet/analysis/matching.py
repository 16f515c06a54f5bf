"""Finds the tensor of B that holds the value of each of A's, through a quantiser's rewrites."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Links:
    """What a model's graph says about its tensors."""

    scales: dict[str, list[float]] = field(default_factory=dict)  # of integers: the scale and the zero point
    seen_as: dict[str, str] = field(default_factory=dict)  # of one that is only quantised: what its consumers read
    activations: dict[str, str] = field(default_factory=dict)  # of one that only a Relu or Clip reads: its output

    def among(self, names: Iterable[str]) -> "Links":
        """Returns the links of only these tensors."""
        kept = dict.fromkeys(names)
        return Links(*({name: table[name] for name in kept if name in table} for table in vars(self).values()))


def match(a: Iterable[str], a_links: Links, b: Iterable[str], b_links: Links) -> dict[str, str]:
    """Returns B's name for each of A's tensors that B has, in A's order.

    A quantiser drops a Relu, since its range clips as well, and the tensor before the Relu may then have either name.
    So what counts is the value after quantising, and that stands for the Relu's output.
    """
    first, second = dict.fromkeys(a), dict.fromkeys(b)
    matches = _in_quantised(first, a_links, second, b_links)
    # Where A is the quantised one.
    back = {name: other for other, name in _in_quantised(second, b_links, first, a_links).items() if name != other}
    taken = set(back.values())
    matches = {name: other for name, other in matches.items() if other not in taken} | back
    return {name: matches[name] for name in first if name in matches}


def _in_quantised(a: Mapping[str, None], a_links: Links, b: Mapping[str, None], b_links: Links) -> dict[str, str]:
    """Matches A's tensors with B's, taking B to be the quantised model."""
    matches = {name: other for name in a if (other := _holder(name, a, b, b_links))}
    for name, activated in a_links.activations.items():
        if matches.get(name, name) != name and activated not in matches:
            matches[activated] = matches.pop(name)
    return matches


def _holder(name: str, a: Mapping[str, None], b: Collection[str], links: Links) -> str | None:
    """Returns the tensor of B that holds the value of A's tensor `name`, if any does."""
    if name in b:
        seen = links.seen_as.get(name)
        return seen if seen in b and seen not in a else name
    quantised = f"{name}_quantized"  # as ONNX Runtime's quantiser names the output of an integer operator
    return quantised if quantised in b and quantised in links.scales and quantised not in a else None
