"""Evaluates arithmetic in a dimension's name, as Optimum, torch.export and ONNX Runtime's shape inference write it."""

import ast
import bisect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

MAX_SIZE = 2**53
_MAX_TEXT = 500


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1 or abs(exponent) > 8 or max(abs(base.numerator), base.denominator) > MAX_SIZE**2:
        raise OverflowError
    return base ** int(exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
}
# By their names in sympy and torch, in lower case.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceiling", "ceil", "ceiltoint"), math.ceil),
    **dict.fromkeys(("int", "trunc", "trunctoint"), math.trunc),
    **dict.fromkeys(("mod", "pythonmod"), operator.mod),
    **dict.fromkeys(("floordiv", "cleandiv"), operator.floordiv),
    **dict.fromkeys(("inttruediv", "floattruediv"), operator.truediv),
    "ceildiv": lambda a, b: -(-a // b),
    "tofloat": operator.pos,
    "abs": abs,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Expression:
    tree: ast.expr
    symbols: tuple[str, ...]

    def value(self, sizes: Mapping[str, int]) -> Fraction | None:
        """Evaluates it exactly. Returns None where it has no value, as in a division by 0."""
        try:
            return _evaluate(self.tree, sizes)
        except (ArithmeticError, TypeError):
            return None

    def size(self, sizes: Mapping[str, int]) -> int | None:
        """Returns its value if a dimension can have that."""
        value = self.value(sizes)
        return int(value) if value is not None and value >= 0 and value.denominator == 1 else None

    def solve(self, symbol: str, size: int, sizes: Mapping[str, int]) -> int | None:
        """Finds the least value of `symbol` that gives this size, if the expression only rises or falls with it."""

        def at(guess: int) -> Fraction:
            return self.value({**sizes, symbol: guess}) or Fraction()

        sign = 1 if at(MAX_SIZE) >= at(1) else -1
        least = bisect.bisect_left(range(MAX_SIZE), Fraction(sign * size), 1, key=lambda guess: sign * at(guess))
        return next((guess for guess in (least, 0) if self.size({**sizes, symbol: guess}) == size), None)


def parse(text: str) -> Expression | None:
    """Returns the expression in a dimension's name, or None for text that is only a name."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body if len(text) <= _MAX_TEXT and "#" not in text else None
        if tree is None or isinstance(tree, ast.Name):
            return None
        symbols = tuple(dict.fromkeys(_symbols(tree)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return Expression(tree, symbols) if symbols else None


def _operation(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [operand]
        case ast.Call(ast.Name(name), operands, []) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()], operands
    raise ValueError("not arithmetic")


def _symbols(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(int() | float() as number) if abs(number) < MAX_SIZE and not isinstance(number, bool):
            return []
    return [name for operand in _operation(node)[1] for name in _symbols(operand)]


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Name(name):
            return Fraction(sizes[name])
        case ast.Constant(number):
            return Fraction(str(number))
    function, operands = _operation(node)
    return Fraction(function(*(_evaluate(operand, sizes) for operand in operands)))
