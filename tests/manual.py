"""Reads the manual's code blocks, and runs a page's commands as its reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchfleet_protocol.util.files import parse_toml
from helpers import BIN, ROOT, cli_json, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These would install software or need another machine. Only the files and extras that they name are checked.
NOT_RUN = re.compile(
    r"(python3 -m venv|\. \.venv|pip |/opt/|make |sudo |scp |useradd|cp |rm /|install |systemctl|runuser|podman|kubectl"
    r"|ansible-playbook|sbatch|optimum-cli|tar |python3 deploy/build_archive)"
)
IN_A_SHELL = re.compile(r"(python3? |pytest |sed |llama-bench |BENCHFLEET_HOME=|export |\(umask |\w+=\S+$)")
_SHORT = ["--warmup", "0", "--iterations", "3"]
# So that no verdict depends on how busy this machine is. A failed run or outputs that differ still fail the command.
_ANY_SPEED = ["--margin", "100000%"]


def blocks(language, pages=PAGES):
    found = (re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```", page.read_text()) for page in pages)
    return [block for own in found for block in own]


def steps(page):
    """Yields each file that a page says to save as (name, text), and each command as (line, its shown output)."""
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        text = re.sub(r"\\\n|(?<=\|)\n", "", text)
        if name := re.match(r"# (\S+\.(?:py|toml))\n", text):
            yield Path(name[1]), text
        elif language == "sh":
            yield from ((line, "") for line in text.splitlines() if not line.startswith("#"))
        elif language == "console":
            yield from (tuple(part.partition("\n")[::2]) for part in re.split(r"(?m)^\$ ", text)[1:])


def commands(page):
    return [line for line, _ in steps(page) if isinstance(line, str)]


def shortened(words):
    """Returns the flags that make a command quick, and its verdict independent of this machine's noise."""
    is_model = re.compile(r"\.(onnx|tflite|xml|pt2|gguf|txt)$|^smol").search
    if words[0] == "bisect":
        return [] if "--check-outputs" in words else _ANY_SPEED + _SHORT
    if words[0] == "compare":
        return [*_ANY_SPEED, "--inconclusive", "pass"] + [*_SHORT, "--pairs", "2"] * bool(is_model(words[1]))
    return {
        "run": _SHORT * any(map(is_model, words)),
        "graph": _SHORT * ("--measure" in words),
        "ceilings": ["--set", "timing.duration=1ms", "--set", "timing.warmup=0"],
        "outliers": _ANY_SPEED,
        "trtexec": ["--duration=0", "--warmUp=0"],
    }.get(words[0], [])


def _shape(text):
    """Returns a text without its figures, ids and layout."""
    return re.sub(r"\s+", " ", re.sub(r"\b[0-9a-f]{8,}\b|[-+]?\d[\d.,]*", "#", text))


class Reader:
    """Follows a page in the current folder. A command must exit with 0, or as its comment `exits with N` says.

    `edits` are replacements in each line, such as of a placeholder. `instead` has, by a part of a line, the function
    that carries that line out. `statuses` has, likewise, what else a line may exit with. `flags` adds to each command.
    """

    def __init__(self, edits=(), instead=(), statuses=(), flags=shortened):
        self.edits, self.instead, self.statuses, self.flags = dict(edits), dict(instead), dict(statuses), flags
        self.printed = {}  # by line
        self._variables = ""

    def follow(self, name):
        for step, shown in steps(ROOT / name):
            if isinstance(step, Path):
                step.write_text(shown)
            else:
                self._check_output(step, shown, self.printed[step] if shown and step in self.printed else self.do(step))
        return self

    def do(self, written):
        line = written
        for old, new in self.edits.items():
            line = line.replace(old, new() if callable(new) else new) if old in line else line
        line = re.sub(r"\bRUN\b", lambda _: cli_json("show", "last")["runs"][0]["id"], line)
        allowed = [int(status) for status in re.findall(r"# exits with (\d)", line)] or [0]
        allowed += [status for part, more in self.statuses.items() if part in line for status in more]
        self.printed[written] = ""
        if carry_out := next((function for part, function in self.instead.items() if part in line), None):
            carry_out(shlex.split(line.removesuffix(" &"), comments=True))
        elif NOT_RUN.match(line):
            check_names(line)
        else:
            for part in line.partition("  #")[0].split(" && "):
                done = self._run(part)
                assert done.returncode in allowed, (part, done.stdout, done.stderr)
                self.printed[written] += done.stdout
        return self.printed[written]

    def _run(self, line):
        if line.startswith("benchfleet "):  # in this process, which is quicker. The shell still splits the words
            words = self._shell(f"printf '%s\\0' {line}").stdout.split("\0")[1:-1]
            return run_cli(*words, *self.flags(words))
        assert IN_A_SHELL.match(line), f"say in manual.py how to run this: {line}"
        if re.fullmatch(r"\w+=\S+", line):
            self._variables += line + "\n"
        return self._shell(line)

    def _shell(self, line):
        path = {"PATH": f"{BIN}:{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-c", self._variables + line], env=os.environ | path, capture_output=True, text=True
        )

    def _check_output(self, line, shown, printed):
        """The first line that is shown must be printed, but for its figures. Later ones may change places by chance."""
        assert _shape(shown.partition("\n")[0]).strip() in _shape(printed), (line, printed)


def check_names(line):
    """Checks that the project has the files and the extras that a command names."""
    for path in re.findall(r"(?<![\w/])(?:\./)?((?:deploy|examples)/[\w./-]+)", line):
        assert (ROOT / path).exists(), line
    for extra in re.findall(r"'\.\[(\w+)\]'", line):
        assert extra in parse_toml((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"], line
    for target in re.findall(r"^make (\w+)", line):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line


def python(script):
    return subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
