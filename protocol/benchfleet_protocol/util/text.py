"""Makes users' text safe to show."""

import re


def escape_control_chars(text: str, keep: str = "") -> str:
    """Spells out control characters, other than those in `keep`, so that a terminal does not obey them."""
    unsafe = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
