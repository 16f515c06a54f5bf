"""Checks what an environment is made of. The client does so for an early message, and the agent before it builds."""

import re

from .errors import BadInput

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]*[A-Za-z0-9])?"
_CLAUSE = r"(?:==|!=|<=|>=|~=|<|>) *v?[0-9][A-Za-z0-9.+!]*(?:\.\*)?"
_REQUIREMENT = rf"({_NAME}) *(?:\[ *{_NAME}(?: *, *{_NAME})* *\])? *(?:{_CLAUSE}(?: *, *{_CLAUSE})*)?"
_ARCHIVE = r"\.(whl|zip|tar|tgz|gz|bz2|xz|zst|txt|toml)$"  # which an installer would take for a file
MAX_LENGTH = 200


def normalised(name: str) -> str:
    """Returns the one spelling of a package's name, as package indexes have it."""
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def package_of(requirement: str) -> str:
    """Returns the package that a requirement names. A URL, a path or an installer's option is refused."""
    text = requirement.strip()
    match = re.fullmatch(_REQUIREMENT, text) if len(text) <= MAX_LENGTH else None
    if not match or re.search(_ARCHIVE, text, re.IGNORECASE):
        raise BadInput(
            f"{requirement[:MAX_LENGTH]!r} is not a package's name with its versions, such as onnxruntime==1.23.2 or "
            "numpy<2; URLs, paths, markers and installer options are refused",
            "invalid_value",
        )
    return normalised(match[1])


def not_allowed(requirements: list[str], allowed: list[str]) -> str | None:
    """Says which packages an agent's `allow_packages` lacks, and what to write. Returns None if it has them all."""
    if not (lacking := [name for name in dict.fromkeys(map(package_of, requirements)) if name not in allowed]):
        return None
    names = ", ".join(f'"{name}"' for name in [*allowed, *lacking])
    return f"{' and '.join(lacking)} may not be installed there; its agent.toml needs allow_packages = [{names}]"
