"""Puts a report's sections into its page, under a heading and a verdict."""

from collections.abc import Sequence
from typing import Any

from benchfleet_protocol import __version__

from ...results import Job
from .. import text as t
from ..jobs import source_text
from .parts import Badge, Section, render

_WITHOUT_RUNS: dict[str, Any] = {"highlights": [], "runs": [], "sections_after_runs": [], "file_url": "?file=1"}


def about(job: Job) -> list[str]:
    """Returns the lines under a heading that say whose job it is."""
    words = f"Job {job.id[:8]}", job.owner, f"{t.timestamp(job.created_at)} UTC"
    tags = (f"{key}={value}" for key, value in job.tags.items())
    pins = (f"pinned as {alias}" for alias in job.aliases)
    return [" · ".join([*words, *tags, *pins]), *([source_text(job.imported_from)] if job.imported_from else [])]


def page(
    title: str,
    id: str,
    lines: Sequence[str],
    verdict: Badge,
    sections: Sequence[Section],
    root: str | None,
    **more: Any,
) -> str:
    """Returns one self-contained file; or with `root`, a page of the dashboard at that URL."""
    values = {"title": title, "subtitles": lines, "verdict": verdict, "sections_before_runs": sections, "root": root}
    return render("report.html", **values, version=__version__, file_name=f"report-{id}.html", **_WITHOUT_RUNS | more)
