"""Tells which tool wrote some files, by their content, and reads them as one run."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchfleet_protocol.errors import BadInput

from . import ck, text
from .cntk import log as cntk
from .imported import Imported
from .trtexec import reading as trtexec


def read(paths: Sequence[Path], warmup_s: float | None) -> Imported:
    texts = [(path, text.read(path)) for path in paths]
    for path, content in texts:
        if trtexec.kind_of(content):
            continue
        is_ck = re.search(ck.MARK, content)
        if not (is_ck or re.search(cntk.MARK, content)):
            if re.fullmatch(r"\s*(\[\s*\]\s*)?", content):
                raise BadInput(f"{path} is empty, and so holds no result")
            raise BadInput(
                f"{path} was not written by trtexec, CNTK or Collective Knowledge; name its figures with --spec"
            )
        what = "Collective Knowledge's result" if is_ck else "CNTK's log"
        if paths[1:] or warmup_s is not None:
            raise BadInput(f"{path} is {what}, which is a whole run; import it alone, and without --warmup")
        try:
            if is_ck:
                return Imported("tensorrt", ck.parse(content), files={"ck": content.encode()})
            return Imported("command", cntk.parse(content), log=content)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} looks like {what}, but cannot be read: {error}") from None
    return trtexec.read(texts, warmup_s)
