"""How the CLI rewords an error that names parameters."""

import pytest

from benchfleet.cli import make_app
from benchfleet.cli.errors import flags_of, with_flags


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("compare", "Pass `allow_unlike=True` or `set_b`", "Pass --allow-unlike or --set-b"),
        ("diff", 'Use `maps="A=B"`; run with `collect.layers`', "Use --map A=B; run with --dump-layers"),
        ("run", "pass `dims.past + 1=N` or `inputs.x:0.shape=...`", "pass --dim past + 1=N or --shape x:0=..."),
        ("run", 'use `engine="tensorrt"` and `on="*/cuda:1"`', "use --engine tensorrt and --on '*/cuda:1'"),
        (
            "export",
            "with `collect.inputs=True`, `inputs` and `path=PATH`",
            "with --set collect.inputs=true, --inputs and --output PATH",
        ),
        ("store gc", "`older_than` needs `delete=True`", "--older-than needs --yes"),
        (
            "run",
            "`benchfleet show ID` has the key `case`, and `a=b`",
            "`benchfleet show ID` has the key `case`, and `a=b`",
        ),
    ],
)
def test_parameters_become_flags_and_other_text_stays(command, message, expected):
    assert with_flags(message, flags_of(make_app(), command.split())) == expected
