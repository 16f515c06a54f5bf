"""The manual's examples, its links, the schema of specs, and completion."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
import typer

import models
import reference
from benchfleet.cli import make_app
from benchfleet.server.config import read_settings
from benchfleet_agent.config import read_config
from benchfleet_protocol.errors import Code
from benchfleet_protocol.util.files import parse_toml
from helpers import BIN, ROOT, cli, cli_json, needed_package

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# So that no verdict depends on how busy this machine is. A failed run or outputs that differ still fail the command.
UNTIMED = "--pairs 2 --margin 100000% --inconclusive pass"


def blocks(language, pages=PAGES):
    found = (re.findall(rf"(?ms)^ *```(?:{language})\n(.*?)^ *```", page.read_text()) for page in pages)
    return [block for own in found for block in own]


def lines(block):
    return [line.strip().removeprefix("$ ") for line in block.replace("\\\n", "").splitlines()]


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())]
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link for page, link in links if page == PAGES[0]}


def test_every_command_that_is_shown_has_the_flags_that_it_is_given():
    commands = [each.strip() for block in blocks("sh|console") for line in lines(block) for each in line.split("&&")]
    shown = [
        shlex.split(re.sub(r"\$\(.*?\)", "X", each), comments=True)[1:]
        for each in commands
        if each.startswith("benchfleet ")
    ]
    assert len(shown) > 40
    for name, *words in shown:
        command = typer.main.get_command(make_app()).commands[name]
        command = command.commands[words[0]] if name in ("store", "env") else command
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert name == "trtexec" or {each.partition("=")[0] for each in words if each.startswith("-")} <= known, words


def test_the_schema_takes_every_spec_that_is_shown_and_no_misspelt_one():
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    pages = [ROOT / "docs" / f"{name}.md" for name in ("specs", "release", "gpus", "ti")]
    for text in [*blocks("toml", pages), *(path.read_text() for path in (ROOT / "examples").glob("*.toml"))]:
        jsonschema.validate(parse_toml(text), schema)
    for wrong in {"timing": {"durration": "1s"}}, {"options": {"threds": 1}}, {"case": [{"repeats": "many"}]}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_the_daemons_settings_that_are_shown_can_be_read():
    agent, coordinator = blocks("toml", [ROOT / "docs/fleet.md"])
    defaults = read_settings(Path.cwd())
    Path("agent.toml").write_text(agent), Path("coordinator.toml").write_text(coordinator)
    assert read_config(Path.cwd()).labels == {"class": "orin-nx"} and read_settings(Path.cwd()) == defaults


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


def follow(script):
    """Runs a script's commands as a reader would, and returns how many. RUN is an id from the last job."""
    commands = [line for line in lines(script) if re.match(r"benchfleet |python |\w+=", line)]
    variables = ""
    for line in commands:
        if re.match(r"\w+=", line):
            variables += line + "\n"
            continue
        if "RUN" in line:
            line = line.replace("RUN", cli_json("show", "last")["runs"][0]["id"])
        path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
        done = subprocess.run(["bash", "-c", variables + line], env=os.environ | path, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stdout, done.stderr)
    return len(commands)


@pytest.mark.extended
def test_the_readme_can_be_followed():
    """All but what needs a GPU or a fleet, which have tests of their own."""
    for name in "model", "old", "new":
        models.dense(f"{name}.onnx")
    _, first, verdicts, *_ = blocks("sh", PAGES[:1])
    assert follow(first) == 4 and Path("layers.npz").exists()
    (python,) = blocks("python", PAGES[:1])
    assert len(subprocess.run([sys.executable, "-c", python], check=True, capture_output=True).stdout.splitlines()) == 2
    brief = verdicts.replace("--check-outputs", f"--check-outputs {UNTIMED} --duration 50ms --profile")
    assert follow(brief.partition("benchfleet ceilings")[0]) == 2
    pictures = blocks("sh", [ROOT / "docs/pictures.md"])
    assert follow("".join(each for each in pictures if "dashboard" not in each)) == 3

    import duckdb

    ((device, median),) = duckdb.sql(*blocks("sql")).fetchall()
    assert device == "local/cpu" and median > 0


@pytest.mark.extended
def test_the_worked_example_of_verdicts_can_be_followed():
    shutil.copytree(ROOT / "examples", "examples")
    shown = "\n".join(line for block in blocks("console") for line in block.splitlines() if line.startswith("$ "))
    # The last command asks for more agreement than the int8 model has, so it finds a difference and repairs it.
    script = shown.replace("--check-outputs", f"--check-outputs {UNTIMED}") + "; test $? = 4"
    assert follow(script) == 5
    int8 = "model=hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    found = cli_json("explain", "examples/minilm.toml", "--set-b", int8)
    assert found["layers"][0]["name"] == "/encoder/layer.0/output/dense/MatMul" and Path("better.onnx").exists()


def test_the_python_reference_is_current_and_has_every_error_code():
    text = reference.PAGE.read_text()
    assert text == reference.page(), "run: python tests/reference.py"
    assert [code for code in get_args(Code) if f"`{code}`" not in text.partition(reference.MARKER)[0]] == []


@pytest.mark.extended
def test_the_python_example_finds_the_layer_that_differs():
    models.dense("old.onnx")
    models.dense("new.onnx", seed=1)
    (example,) = blocks("python", [reference.PAGE])
    brief = example.replace('"1s"', '"10ms"').replace("margin=0.05", "pairs=2")
    printed = subprocess.run([sys.executable, "-c", brief], check=True, capture_output=True, text=True).stdout
    assert "latency_ms.p99" in printed
    assert "matmul" in printed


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
