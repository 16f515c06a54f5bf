"""Tells which tool wrote some files, by their content, and reads the runs in them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import UTF_16

from . import ck, ck_records, import_cases, text
from .cntk import log as cntk
from .cntk import log_runs as cntk_runs
from .folders import is_litter
from .imported import Imported
from .trtexec import reading as trtexec

MAX_RUNS = 2000
CK_RECORD, CK_RESULT, CK_SETTINGS = (f"Collective Knowledge's {each}" for each in ("record", "result", "settings"))
CNTK, TRTEXEC = "CNTK's log", "trtexec's"
_MARKS = {CK_RECORD: ck_records.MARK, CK_RESULT: ck.MARK, CK_SETTINGS: ck_records.SETTINGS_MARK, CNTK: cntk.MARK}
# Scripts and notes may quote a log.
_NO_RESULTS = {".md", ".rst", ".html", ".ipynb", ".py", ".sh", ".bat", ".ps1", ".toml", ".yml", ".yaml"}
_MODELS = {".onnx", ".data", ".plan", ".engine", ".trt"}

File = tuple[Path, str | None, str]  # with its kind and its text


def read(paths: Sequence[Path], warmup_s: float | None) -> list[Imported]:
    """Reads the runs in these files and folders. Only files of one folder, or given by name, can make one run."""
    groups = [_named([path for path in paths if not path.is_dir()])]
    groups += [_in_folder(path) for path in paths if path.is_dir()]
    runs = [run for files in groups for run in _runs(files, warmup_s)]
    if warmup_s is not None and not any(run.trace for run in runs):
        raise BadInput("--warmup would have no effect: it chooses rows of the file that --exportTimes wrote")
    if len({run.engine for run in runs}) > 1:
        other = next(run for run in runs if run.engine != runs[0].engine)
        raise BadInput(f"{runs[0].source} and {other.source} have runs of different tools; import each alone")
    if len(runs) > MAX_RUNS:
        raise BadInput(f"{len(runs):,} runs are past the limit of {MAX_RUNS:,} for an import; give fewer at a time")
    import_cases.name(runs)
    return runs


def _file(path: Path) -> File:
    content = text.unwrapped(text.read(path))
    kinds = (kind for kind, mark in _MARKS.items() if re.search(mark, content))
    return path, TRTEXEC if trtexec.kind_of(content) else next(kinds, None), content


def _named(paths: list[Path]) -> list[File]:
    files, seen = list(map(_file, paths)), dict[str, Path]()
    for path, kind, content in files:
        if re.fullmatch(r"\s*(\[\s*\]\s*)?", content):
            raise BadInput(f"{path} is empty, and so holds no result")
        if not kind:
            text.refuse_placeholder(path)
            if re.match(r"\s*(//|#).*\n\s*[\[{]\s*[{\"]", content):
                raise BadInput(f"{path} is not valid JSON, as it starts with a comment; remove that line")
            fix = "if it is text, save it as UTF-8" if "\0" in content else "name its figures with --spec"
            raise BadInput(f"{path} was not written by trtexec, CNTK or Collective Knowledge; {fix}")
        if content in seen and kind != CK_SETTINGS and trtexec.kind_of(content) in (None, "log"):
            raise BadInput(f"{seen[content]} and {path} are the same, and a run has one; give it once")
        seen[content] = path
    kinds = {kind for _, kind, _ in files}
    if kinds == {CK_SETTINGS}:
        raise BadInput(f"{paths[0]} has only {CK_SETTINGS}; the results of a point are in its ckp-ID.0001.json")
    for path, kind, _ in files if TRTEXEC in kinds else []:
        if kind != TRTEXEC:
            raise BadInput(f"{path} is {kind}, which is a whole run; import it alone, and without --warmup")
    return files


def _in_folder(folder: Path) -> list[File]:
    """Its results, without other files, copies of a log, or what its subfolders have."""
    try:
        paths = [path for path in sorted(folder.iterdir()) if path.is_file() and _may_be_result(path)]
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from None
    found: dict[str | Path, File] = {}
    for path, kind, content in map(_file, paths):
        if kind not in (None, CK_SETTINGS):
            found.setdefault(content if trtexec.kind_of(content) in (None, "log") else path, (path, kind, content))
    if not found:
        raise BadInput(f"{folder} has no result of trtexec, CNTK or Collective Knowledge; its subfolders are not read")
    return list(found.values())


def _may_be_result(path: Path) -> bool:
    """Models and engines can be large, so their first bytes decide."""
    if is_litter(path) or path.suffix.lower() in _NO_RESULTS | _MODELS:
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return start[:2] in UTF_16 or b"\0" not in start


def _runs(files: list[File], warmup_s: float | None) -> Iterator[Imported]:
    if texts := [(path, content) for path, kind, content in files if kind == TRTEXEC]:
        yield from trtexec.read(texts, warmup_s)
    names = {path for path, _, _ in files}
    profiles: dict[str, Path] = {}
    # CK keeps a run in several forms. The fullest is read first.
    for kind in CK_RECORD, CK_RESULT, CNTK:
        own = [(path, content) for path, each, content in files if each == kind]
        for path, content in sorted(own, key=lambda each: kind == CK_RESULT and "time_fw_ms" not in each[1]):
            if path.name.endswith(".flat.json") and path.with_name(path.name[:-9] + "0001.json") in names:
                continue
            for run in _whole_runs(path, kind, content):
                run.source = str(path)
                if not run.reported.profile or profiles.setdefault(repr(run.reported.profile), path) == path:
                    yield run


def _whole_runs(path: Path, kind: str, content: str) -> list[Imported]:
    try:
        if kind == CK_RECORD:
            return ck_records.parse(content)
        if kind == CK_RESULT:
            return [Imported("tensorrt", ck.parse(content), files={"ck": content.encode()})]
        return [Imported("command", result, log=part) for part, result in cntk_runs.parse(content)]
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} looks like {kind}, but cannot be read: {error}") from None
