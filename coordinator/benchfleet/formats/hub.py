"""Fetches a file from the Hugging Face hub, by a reference of the form `hf://OWNER/REPO[@REVISION]/PATH`."""

import os
import re
import sys
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from benchfleet_protocol.errors import BadInput

PREFIX = "hf://"


def fetch(reference: str) -> tuple[Path, str]:
    """Downloads the file, unless the hub's cache has it. Returns its path, and the reference pinned to its commit."""
    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?/(.+)", reference)
    if not match:
        raise BadInput(f"{reference}: expected hf://OWNER/REPO/PATH", "invalid_value")
    repository, revision, name = match.groups()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(repository, name, revision=revision and unquote(revision)))
    except Exception as error:  # the hub's errors come from several libraries, with no common base
        cause = " ".join(str(error).split())[:200]
        raise BadInput(
            f"cannot fetch {reference}: {cause}\nCheck the name, the network and HF_TOKEN.", "not_found"
        ) from None
    commit = path.parents[len(PurePosixPath(name).parts) - 1].name
    return path, f"{PREFIX}{repository}@{commit}/{name}"
