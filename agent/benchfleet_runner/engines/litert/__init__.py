"""The LiteRT engine, on the CPU and on the delegates that the agent's config names."""

from __future__ import annotations

import os
from typing import Any

from ...cuda.driver import is_installed
from ...faults import Absent

if not is_installed("ai_edge_litert"):
    raise Absent("it is not installed; run: pip install 'benchfleet[litert]'")

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin for a while after they start

from .session import VERSION, LiteRtSession

SPEC_KEYS = (
    *("collect.profile", "collect.layers"),
    *("options.threads", "options.xnnpack", "options.delegate", "options.delegate_options"),
)
create_session = LiteRtSession


def probe() -> dict[str, Any]:
    return {"version": VERSION, "devices": {"cpu": {}}}
