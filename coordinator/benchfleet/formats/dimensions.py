"""The sizes of a model's named dimensions: those that are given, and those that follow from them."""

import re
from collections.abc import Iterable, Iterator

from benchfleet_protocol.errors import BadInput

from ..results.models import TensorSpec
from . import expressions
from .expressions import Expression

DEFAULT = "the default"
_LARGEST_DEFAULT = 4096
_ENFORCED = r"([1-9]\d{0,8}\*)?s\d+([+-]\d{1,9})?"  # as torch.export writes an input's size, and checks it


class Dimensions:
    """A model's named dimensions, and their sizes so far. A name is a symbol, or an expression of symbols.

    To ONNX an expression is only a name, and exporters write some that do not always hold: Optimum's
    `past_sequence_length + 1` is that only for one new token. So a size that is given for an expression stands.
    """

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        declared = dict.fromkeys(size for tensor in tensors for size in tensor.shape or [] if isinstance(size, str))
        parsed = {name: expression for name in declared if (expression := expressions.parse(name))}
        self._expressions = {
            name: expression for name, expression in parsed.items() if not _is_word(name, expression, declared)
        }
        self.names = list(dict.fromkeys([*(symbol for name in declared for symbol in self.symbols(name)), *declared]))
        self._sizes: dict[str, int] = {}
        self._origins: dict[str, str] = {}

    def symbols(self, name: str) -> tuple[str, ...]:
        return self._expressions[name].symbols if name in self._expressions else (name,)

    def origin(self, name: str) -> str | None:
        """Returns what gave the name its size, if anything has yet."""
        return self._origins.get(name)

    def offer(self, name: str, size: int, by: str) -> None:
        """Sets a size, unless the name has one."""
        self._sizes.setdefault(name, size)
        self._origins.setdefault(name, by)

    def give(self, name: str, size: int, by: str, subject: str) -> None:
        """Sets a size, and raises if the name has another. `subject` starts the message."""
        if name in self._expressions and re.fullmatch(_ENFORCED, name):
            (symbol,) = self.symbols(name)
            if (value := self._expressions[name].solve(symbol, size, {})) is None:
                raise BadInput(f"{subject} has {size} where the model takes {name}", "invalid_value")
            self.offer(symbol, value, by)
            self.offer(name, self._evaluate(name), self._origins[symbol])
        self.offer(name, size, by)
        if self._sizes[name] != size:
            raise BadInput(
                f"{subject} makes {name} {size}, but {self._origins[name]} makes it {self._sizes[name]}", "conflict"
            )

    def unset(self, name: str) -> str | None:
        """Returns a symbol that the name's size still needs."""
        self._derive()
        return None if name in self._sizes else next(iter(self._unknown(name)), None)

    def size(self, name: str) -> int:
        """Returns the size of a name that has nothing unset."""
        return self._sizes[name] if name in self._sizes else self._evaluate(name)

    def default(self, symbol: str) -> int:
        """Sets a symbol to 1, or to the least size that leaves no expression of it empty or fractional."""
        dependent = [
            name
            for name, expression in self._expressions.items()
            if symbol in expression.symbols and name not in self._sizes
        ]

        def fits(name: str, size: int) -> bool:
            guesses = ({**dict.fromkeys(self._unknown(name), other), symbol: size} for other in (1, size))
            return any(self._expressions[name].size(self._sizes | guess) for guess in guesses)

        fitting = (size for size in range(1, _LARGEST_DEFAULT + 1) if all(fits(name, size) for name in dependent))
        self.offer(symbol, next(fitting, 1), DEFAULT)
        return self._sizes[symbol]

    def mismatches(self) -> Iterator[str]:
        """Describes each expression that was given another size than its symbols make it."""
        self._derive()
        for name, expression in self._expressions.items():
            if name in self._sizes and not self._unknown(name) and expression.size(self._sizes) != self._sizes[name]:
                yield f"{self._origins[name]} makes {name} {self._sizes[name]}, though {self._values(name)}"

    def _unknown(self, name: str) -> list[str]:
        return [symbol for symbol in self.symbols(name) if symbol not in self._sizes]

    def _values(self, name: str) -> str:
        return " and ".join(f"{symbol} is {self._sizes[symbol]}" for symbol in self.symbols(name))

    def _evaluate(self, name: str) -> int:
        if (size := self._expressions[name].size(self._sizes)) is None:
            value = self._expressions[name].value(self._sizes)
            raise BadInput(
                f"{self._values(name)}, so the dimension {name} is {value or 'undefined'}, which is no size",
                "invalid_value",
            )
        return size

    def _derive(self) -> None:
        """Solves each expression that has a size for its one unknown symbol, until none is left."""
        count = None
        while count != len(self._sizes):
            count = len(self._sizes)
            for name, expression in self._expressions.items():
                unknown = self._unknown(name) if name in self._sizes else []
                if (
                    len(unknown) == 1
                    and (size := expression.solve(unknown[0], self._sizes[name], self._sizes)) is not None
                ):
                    self.offer(unknown[0], size, self._origins[name])


def _is_word(name: str, parsed: Expression, declared: Iterable[str]) -> bool:
    """Tells `batch-size`, `dim-1` and `N/A` from `n-1`, whose symbols are dimensions themselves."""
    are_dimensions = all(symbol in declared or re.fullmatch(r"s\d+", symbol) for symbol in parsed.symbols)
    return not are_dimensions and bool(re.fullmatch(r"\w+(-\w+|/[^\W\d]\w*)+", name))
