"""WARNING_CODES lists exactly the warnings that the source can give, so each can be forbidden by `no_warnings`."""

import ast
import re

import pytest

from benchfleet.results import WARNING_CODES
from helpers import ROOT

pytestmark = pytest.mark.no_cover  # it only reads the source


class WarningFinder:
    """Finds the code of each `RunWarning(...)` and `recorder.warning(...)` in some modules, given by name."""

    def __init__(self, sources):
        trees = {name: ast.parse(text) for name, text in sources.items()}
        self._nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self.places = {}  # where each code is given
        for name, tree in trees.items():
            for call in filter(is_warning, ast.walk(tree)):
                argument = call.args[0] if call.args else next(key.value for key in call.keywords if key.arg == "code")
                try:
                    codes = self._codes(argument)
                except LookupError:
                    raise AssertionError(f"{name}:{call.lineno}: the warning's code must be a literal") from None
                self.places |= dict.fromkeys(codes, f"{name}:{call.lineno}")

    def _codes(self, node):
        match node:
            case ast.Constant(str(code)):
                return [code]
            case ast.IfExp(body=body, orelse=other):
                return self._codes(body) + self._codes(other)
            case ast.Subscript(slice=ast.Constant("code")) | ast.Attribute(attr="code"):
                return []  # a copy of a warning that was made elsewhere
            case ast.Name(name) | ast.Starred(ast.Name(name)):
                return [code for row in self._rows(self._loop_over(name, node)) for code in self._codes(row.elts[0])]
        raise LookupError

    def _loop_over(self, name, node):
        """Returns what the enclosing loop iterates over, whose first variable is `name`."""
        while True:
            node = self._parents[node]
            for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", []):
                if ast.unparse(getattr(loop.target, "elts", [loop.target])[0]) == name:
                    return loop.iter

    def _rows(self, iterable):
        """Returns the tuples that a loop goes through: those written out, or those that a generator yields."""
        rows = getattr(iterable, "elts", [])
        if isinstance(iterable, ast.Call):
            if called(iterable) == "findall":
                return []  # read back from a log that benchfleet exported
            functions = [n for n in self._nodes if isinstance(n, ast.FunctionDef) and n.name == called(iterable)]
            rows = [node.value for function in functions for node in ast.walk(function) if isinstance(node, ast.Yield)]
            rows = [row for row in rows if not (isinstance(row, ast.Call) and is_warning(row))]
        if not rows or not all(isinstance(row, ast.Tuple) for row in rows):
            raise LookupError
        return rows


def called(call):
    return ast.unparse(call.func).rpartition(".")[2]


def is_warning(node):
    if not isinstance(node, ast.Call) or called(node) not in ("RunWarning", "warning"):
        return False
    return not re.search(r"(?<![a-z])(log|logger|logging)\b", ast.unparse(node.func))


@pytest.mark.extended
def test_the_listed_codes_are_those_that_the_source_gives():
    paths = [path for top in ("agent", "coordinator", "protocol") for path in (ROOT / top).glob("benchfleet*/**/*.py")]
    places = WarningFinder({path.relative_to(ROOT): path.read_text() for path in paths}).places
    assert {code: place for code, place in places.items() if code not in WARNING_CODES} == {}
    assert [code for code in WARNING_CODES if code not in places] == []


def test_every_code_is_documented():
    documented = (ROOT / "docs/measuring.md").read_text()
    assert [code for code in WARNING_CODES if f"`{code}`" not in documented] == []


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        ("RunWarning('a', m); RunWarning(code='b', message=m); self._log.warning('c')", ["a", "b"]),
        ("for code, m in ('a', 1), ('b' if x else 'c', 2): recorder.warning(code, m)", ["a", "b", "c"]),
        ("def f(): yield 'a', m\nfor code, m in plan.f(): recorder.warning(code, m)", ["a"]),
    ],
)
def test_the_finder_follows_loops_and_generators(source, codes):
    assert list(WarningFinder({"m.py": source}).places) == codes


@pytest.mark.parametrize(
    "source", ["RunWarning(f'{x}_bound', m)", "recorder.warning(code, m)", "[RunWarning(code, m) for code, m in f()]"]
)
def test_the_finder_refuses_a_code_that_it_cannot_read(source):
    with pytest.raises(AssertionError, match="must be a literal"):
        WarningFinder({"m.py": source})
