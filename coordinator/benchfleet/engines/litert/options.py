"""The options of the LiteRT engine."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from benchfleet_protocol.errors import BadInput

from ..setup import SpecModel, Threads, as_text

_PATH = r"[/\\]|\.so\b|^[.~]"
_PATH_KEY = r"path|dir|folder|(?<!pro)file|(?<![a-z])lib|plugin|socket|address|(?<![a-z])(url|host)"


def _as_option(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else as_text(value)


class Options(SpecModel):
    threads: Threads = 1
    xnnpack: bool = True
    delegate: Annotated[str, Field(min_length=1)] | None = None  # a name under [plugins] in agent.toml
    delegate_options: dict[str, Annotated[str, BeforeValidator(_as_option)]] = Field(default_factory=dict)


def check(options: Options) -> None:
    """Refuses what would reach into the agent, or have no effect."""
    if options.delegate and re.search(_PATH, options.delegate):
        raise BadInput(
            f"options.delegate: {options.delegate} is a path, which a spec cannot name on an agent. "
            "Give it a name under [plugins] in agent.toml, and use that",
            "unsupported",
        )
    if options.delegate_options and not options.delegate:
        raise BadInput("options.delegate_options would have no effect without options.delegate", "no_effect")
    for key, value in options.delegate_options.items():
        if re.search(_PATH, value) or re.search(_PATH_KEY, key.lower()):
            message = f"options.delegate_options.{key}: a spec cannot name a path, library or address on an agent"
            raise BadInput(message, "unsupported")
