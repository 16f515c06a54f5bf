"""The results that searches store, by the command that made them."""

from benchfleet_protocol.errors import LabError

from .bisection import Bisection
from .explanation import Explanation
from .outliers import Outliers
from .reduction import Reduction

SearchResult = Bisection | Explanation | Outliers | Reduction

_TYPES: dict[str, type[SearchResult]] = {
    "bisect": Bisection,
    "explain": Explanation,
    "outliers": Outliers,
    "reduce": Reduction,
}


def result_type(kind: str) -> type[SearchResult]:
    if kind not in _TYPES:
        raise LabError(f"this benchfleet does not know the results of {kind[:40]}; upgrade it", "version_mismatch")
    return _TYPES[kind]
