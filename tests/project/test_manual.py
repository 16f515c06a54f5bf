"""The manual's links, flags and settings, the schema of specs, and completion."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
import typer

import reference
from benchfleet.api.tensors import read_map
from benchfleet.cli import make_app
from benchfleet.server.config import read_settings
from benchfleet_agent.config import read_config
from benchfleet_protocol.errors import Code
from benchfleet_protocol.util.files import parse_toml
from helpers import BIN, ROOT, cli, needed_package
from manual import PAGES, blocks, commands


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= {link for page, link in links if page == PAGES[0]}


def test_every_command_that_is_shown_has_the_flags_that_it_is_given():
    lines = [each.strip() for page in PAGES for line in commands(page) for each in line.split("&&")]
    shown = [
        shlex.split(re.sub(r"\$\(.*?\)", "X", each), comments=True)[1:]
        for each in lines
        if each.startswith("benchfleet ")
    ]
    assert len(shown) > 40
    for name, *words in shown:
        command = typer.main.get_command(make_app()).commands[name]
        command = command.commands[words[0]] if name in ("store", "env") else command
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert name == "trtexec" or {each.partition("=")[0] for each in words if each.startswith("-")} <= known, words


def test_every_settings_file_that_is_shown_can_be_read():
    """Each block is a spec, or else has a key that tells whose settings it is. test_examples.py reads the others."""
    schema, defaults = json.loads(cli("schema").stdout), read_settings(Path.cwd())
    for text in [*blocks("toml"), *(path.read_text() for path in (ROOT / "examples").glob("*.toml"))]:
        keys = parse_toml(text).keys()
        if keys & {"programs", "allow_packages", "cpu_sets"}:
            Path("agent.toml").write_text(text.replace('"0-3", "4-7"', '"0"'))  # cores that this machine has
            read_config(Path.cwd())
        elif keys & {"attempts", "power"}:
            Path("coordinator.toml").write_text(text)
            assert replace(read_settings(Path.cwd()), power={}) == defaults
        elif "logits" in keys:
            Path("map.toml").write_text(text)
            assert read_map("map.toml").keys() == keys
        elif "bandwidth_gb_s" not in keys and "figures" not in text:
            jsonschema.validate(parse_toml(text), schema)


def test_the_schema_takes_no_misspelt_spec():
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    for wrong in {"timing": {"durration": "1s"}}, {"options": {"threds": 1}}, {"case": [{"repeats": "many"}]}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_bash_completes_commands_and_flags():
    def complete(*words):
        script = f"""eval "$(benchfleet --show-completion)"
            COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}
            $(complete -p benchfleet | awk '{{print $(NF - 1)}}') benchfleet; echo "${{COMPREPLY[@]}}" """
        path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-c", script], env=os.environ | path, capture_output=True, text=True
        ).stdout.split()

    assert complete("benchfleet", "his") == ["history"] and complete("benchfleet", "run", "--dum") == ["--dump-layers"]


def test_the_python_reference_is_current_and_has_every_error_code():
    text = reference.PAGE.read_text()
    assert text == reference.page(), "run: python tests/reference.py"
    assert [code for code in get_args(Code) if f"`{code}`" not in text.partition(reference.MARKER)[0]] == []


@pytest.mark.extended
def test_the_example_notebook_runs():
    needed_package("nbclient")
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(ROOT / "examples/quantised.ipynb", as_version=4), timeout=200)
    tables = [
        output.data.get("text/html", "")
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        if "data" in output
    ]
    assert any("Comparison(verdict=" in table and "<th>outputs_agree</th>" in table for table in tables)
    assert any("/encoder/layer.0/output/dense/MatMul" in table for table in tables)
