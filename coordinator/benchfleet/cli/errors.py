"""Rewords the API's errors for the command line: a parameter in backticks becomes its flag.

A command's parameters have the names of its method's, so its own flags need no table.
"""

import re
from typing import Any

import typer

# The flags that are short for spec keys, and others that a message may name though its command lacks them.
_SHARED_FLAGS = {
    r"collect\.profile": "--profile",
    r"collect\.layers": "--dump-layers",
    r"dims": "--dim",
    r"dims\.(.+)": r"--dim \1",
    r"shapes": "--shape",
    r"inputs\.(.+)\.shape": r"--shape \1",
    r"inputs": "--input",
    r"inputs\.(.+)\.file": r"--input \1",
    r"engine": "--engine",
    r"on": "--on",
    r"local": "--local",
    r"times": "--times",
}


def flags_of(app: typer.Typer, arguments: list[str]) -> dict[str, str]:
    """Returns the long flag of each option of the command that `arguments` name, by its parameter's name."""
    command: Any = typer.main.get_command(app)
    for word in arguments[:2]:
        command = getattr(command, "commands", {}).get(word, command)
    flags = {parameter.name: max(parameter.opts, key=len) for parameter in command.params}
    return {name: flag for name, flag in flags.items() if flag.startswith("-")}


def with_flags(message: str, flags: dict[str, str]) -> str:
    """Replaces each `name` or `name=VALUE` that is a parameter or a spec key. Other text in backticks stays."""
    return re.sub(
        r"`([^`=\n]+)(?:=([^`\n]+))?`", lambda match: _as_flag(match[1], match[2], flags) or match[0], message
    )


def _as_flag(name: str, value: str | None, flags: dict[str, str]) -> str | None:
    short = (match.expand(flag) for key, flag in _SHARED_FLAGS.items() if (match := re.fullmatch(key, name)))
    flag = flags.get(name) or next(short, None)
    if flag is None:
        is_spec_key = value and re.fullmatch(r"\w+(\.\w+)+", name)
        return f"--set {name}={'true' if value == 'True' else value}" if is_spec_key else None
    if value is None or value == "True":
        return flag
    if value.startswith('"'):
        value = f"'{value[1:-1]}'" if "*" in value else value[1:-1]
    return f"{flag}={value}" if " " in flag else f"{flag} {value}"
