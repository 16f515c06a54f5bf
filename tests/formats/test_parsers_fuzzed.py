"""Whatever a parser is given, it reads it or refuses it in words: no other exception, and no hang.

BENCHFLEET_FUZZ multiplies the examples, and draws new ones each time. `make fuzz` sets it.
"""

import os
import re
import signal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from parsers import PARSERS

pytestmark = pytest.mark.no_cover  # tracing would count against the limit that tells a hang

FUZZ = int(os.environ.get("BENCHFLEET_FUZZ", 0))
HANG_S, STRETCHED = 5, 200_000  # so many bytes take a linear parser under a second, and a quadratic one minutes
TOKEN = re.compile(rb'"[\w.]*"|[0-9.]+|\w+|\0+|.', re.DOTALL)
VALUES = b'0 -1 0.0 1e999 1e-320 nan inf NaN null true false "" "x" [] {} [[]] [{}] "\\u0000" "\\ud800" 1979-05-27'
HUGE = [b"9" * 19, b"9" * 400, b"9" * 5000, b"[" * 2000, b"a." * 2000, b"\xff\xff\xff\x7f", b"\xff" * 4]
MARKS = [each.encode() for each in " \n\r\0\"'\\,.:=#{}[]()~/*²٣é\ufeff"]
JUNK = st.sampled_from([b"", *VALUES.split(), *HUGE, *MARKS]) | st.binary(max_size=4)


def examples(count):
    """It stops at the first failure, since each try at shrinking a hang would take HANG_S."""
    return settings(
        max_examples=count * max(FUZZ, 1), derandomize=not FUZZ, phases=[Phase.generate], report_multiple_bugs=False
    )


def read_or_refuse(name, data):
    # Processor time, so that a busy host fails nothing.
    before = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"{name} hangs on {data[:300]!r}"))
    signal.setitimer(signal.ITIMER_PROF, HANG_S)
    try:
        PARSERS[name].parse(data)
    except PARSERS[name].refusal as error:
        assert str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def tokens_of(name):
    """The seed must be read, or its variants would all be refused for one reason."""
    seed = PARSERS[name].example()
    assert PARSERS[name].parse(seed)
    return TOKEN.findall(seed)


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_input_is_read_or_refused(name):
    tokens = tokens_of(name)
    edit = st.tuples(st.sampled_from(range(len(tokens))), st.sampled_from([1, 1, 1, 0, 3, 10**6]), JUNK)

    @examples(15)
    @given(st.lists(edit, min_size=1, max_size=3))
    def check(edits):
        edited = list(tokens)
        for at, count, junk in edits:
            edited[at : at + count] = [junk]
        read_or_refuse(name, b"".join(edited))

    check()


@pytest.mark.extended
@pytest.mark.parametrize("name", PARSERS)
def test_any_value_replaced_by_an_odd_one_is_read_or_refused(name):
    tokens = tokens_of(name)
    for at, token in enumerate(tokens):
        if token[:1].isdigit() or (FUZZ and re.search(rb"\w", token)):
            for junk in *VALUES.split(), *HUGE:
                read_or_refuse(name, b"".join([*tokens[:at], junk, *tokens[at + 1 :]]))


@pytest.mark.extended
@pytest.mark.parametrize("name", PARSERS)
def test_an_input_with_a_part_repeated_is_read_or_refused(name):
    tokens = tokens_of(name)

    @examples(3)
    @given(st.sampled_from(range(len(tokens))), st.sampled_from([1, 2, 3, 5, 8, 20]), st.none() | JUNK)
    def check(at, count, end):
        part = b"".join(tokens[at : at + count])
        rest = b"".join(tokens[at:]) if end is None else end
        read_or_refuse(name, b"".join(tokens[:at]) + part * (STRETCHED // len(part)) + rest)

    check()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "start", "part", "end"),
    [
        ("agent.toml", "a", ".a", " = 1"),
        ("agent.toml", "[a", ' . "a"', "]"),
        ("pair", "", '""', ""),
        ("values", '"', '\\"', ""),
        ("trtexec outputs", '[{"name": "y", "value": [', "1, ", "]}]"),
        ("trtexec outputs", '[{"dimensions": "1", ', '"values": [', ""),
        ("trtexec profile", '[{"count": 1}, ', '{"name": "a", ', ""),
        ("trtexec layers", '{"Layers": ["', '\\"', ""),
        ("tidl config", "inData = a", " ", "b"),
        ("tidl config", "layerIndex2LayerGroupId = 1", " ", "2"),
        ("tidl names", "", "\n", ""),
        ("brainscript", "a =", "\n", "[]"),
        ("brainscript", "SGD = [", "size=1;", "]"),
        ("template", "", "{n} ", ""),
    ],
)
def test_what_a_backtracking_pattern_would_hang_on(name, start, part, end):
    read_or_refuse(name, (start + part * (STRETCHED // len(part)) + end).encode())
