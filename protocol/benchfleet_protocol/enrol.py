"""Trades an invitation for a key of one's own."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from .errors import AccessRefused, BadInput
from .keys import INVITATION, LOGIN, Credential, new_secret, public_key
from .link import Link
from .messages import NAME_PATTERN, Enrol, Welcome
from .util.files import read_secret, write_private


def saved_credential(path: Path) -> Credential | None:
    return Credential.parse(path.read_text(), LOGIN, str(path)) if path.exists() else None


def stored_invitation(token_file: Path | None) -> str | None:
    """Reads an invitation from a file, else from the environment. Neither shows in the host's process list."""
    if token_file is None:
        return os.environ.get("BENCHFLEET_INVITATION", "").strip() or None
    if str(token_file).startswith((INVITATION, LOGIN)) and not os.path.exists(token_file):
        raise BadInput(
            "--token-file takes the name of a file, not the token itself", "invalid_value"
        )  # never log the token
    return read_secret(token_file) or None


def check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadInput(f"the name {name!r} will not do: use up to 63 letters, digits and . _ @ -", "invalid_value")
    return name


def enrol(token: str, name: str, agent: bool, path: Path) -> tuple[Credential, Welcome]:
    """Enrols a new key and saves the credential at `path`."""
    invitation = Credential.parse(token, INVITATION, "the invitation")
    # The key is saved first. If the reply is lost, the next try offers the same key and spends no second use.
    pending = path.with_suffix(".pending")
    if not pending.exists():
        write_private(pending, new_secret())
    credential = replace(invitation, secret=pending.read_text())
    try:
        link = Link(invitation)
    except AccessRefused:
        raise AccessRefused("the invitation has expired or is not this coordinator's; ask for a new one") from None
    with contextlib.closing(link):
        try:
            welcome = link.call(Enrol(public_key(credential.secret), check_name(name), agent), Welcome)
        except AccessRefused:
            pending.unlink()
            raise
    write_private(path, credential.token(LOGIN))
    pending.unlink()
    return credential, welcome
