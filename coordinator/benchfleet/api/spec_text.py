"""Spec keys and values as they are typed on a command line."""

from benchfleet_protocol.errors import BadInput

from ..spec.keys import join_key, parse_value, parse_values

__all__ = ["check_local_selectors", "join_key", "parse_value", "parse_values"]


def check_local_selectors(selectors: list[str]) -> None:
    """Refuses selectors that name other hosts, in a command that was told to use this machine."""
    from .submission import within_host

    if any(within_host(selector) != selector.replace(" ", "") for selector in selectors):
        message = '`local=True` means this machine, so `on` can only choose among its devices, as in `on="kind=cuda"`'
        raise BadInput(message, "conflict")
