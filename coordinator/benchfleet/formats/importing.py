"""Recognises which tool wrote some files, by their content, and reads the runs in them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util.files import UTF_16

from . import ck, ck_records, import_cases, llama_bench, text
from .cntk import log as cntk
from .cntk import log_runs as cntk_runs
from .folders import is_litter
from .imported import Imported
from .trtexec import reading as trtexec

MAX_RUNS = 2000
# The kinds of file, as messages name them.
CK_RECORD = "Collective Knowledge's record"
CK_RESULT = "Collective Knowledge's result"
CK_SETTINGS = "Collective Knowledge's settings"
CNTK = "CNTK's log"
TRTEXEC = "trtexec's"
LLAMA_BENCH = "llama-bench's JSON"
_MARKS = {
    LLAMA_BENCH: llama_bench.MARK,
    CK_RECORD: ck_records.MARK,
    CK_RESULT: ck.MARK,
    CK_SETTINGS: ck_records.SETTINGS_MARK,
    CNTK: cntk.MARK,
}
# Scripts and notes may quote a log.
_NO_RESULTS = {".md", ".rst", ".html", ".ipynb", ".py", ".sh", ".bat", ".ps1", ".toml", ".yml", ".yaml"}
_MODELS = {".onnx", ".data", ".plan", ".engine", ".trt", ".gguf"}

File = tuple[Path, str | None, str]  # with its kind and its text


def read(paths: Sequence[Path], warmup_s: float | None) -> list[Imported]:
    """Reads the runs in these files and folders. Only files of one folder, or given by name, can make one run."""
    groups = [_read_named([path for path in paths if not path.is_dir()])]
    groups += [_read_folder(path) for path in paths if path.is_dir()]
    runs = [run for files in groups for run in _runs(files, warmup_s)]
    if warmup_s is not None and not any(run.trace for run in runs):
        raise BadInput(
            "`warmup` would have no effect: it chooses rows of the file that --exportTimes wrote", "no_effect"
        )
    if len({run.engine for run in runs}) > 1:
        other = next(run for run in runs if run.engine != runs[0].engine)
        raise BadInput(
            f"{runs[0].source} and {other.source} have runs of different tools; import each alone", "conflict"
        )
    if len(runs) > MAX_RUNS:
        raise BadInput(
            f"{len(runs):,} runs are past the limit of {MAX_RUNS:,} for an import; give fewer at a time", "too_large"
        )
    import_cases.name(runs)
    return runs


def _read_file(path: Path) -> File:
    content = text.unwrapped(text.read(path))
    kinds = (kind for kind, mark in _MARKS.items() if re.search(mark, content))
    return path, TRTEXEC if trtexec.kind_of(content) else next(kinds, None), content


def _read_named(paths: list[Path]) -> list[File]:
    """Reads files that were given by name. Each must be a result, and no two may be the same log."""
    files = [_read_file(path) for path in paths]
    seen: dict[str, Path] = {}
    for path, kind, content in files:
        if re.fullmatch(r"\s*(\[\s*\]\s*)?", content):
            raise BadInput(f"{path} is empty, and so holds no result", "invalid_file")
        if not kind:
            text.refuse_lfs_pointer(path)
            if re.match(r"\s*(//|#).*\n\s*[\[{]\s*[{\"]", content):
                raise BadInput(
                    f"{path} is not valid JSON, as it starts with a comment; remove that line", "invalid_file"
                )
            if re.search(llama_bench.TABLE, content):
                raise BadInput(
                    f"{path} is llama-bench's table, which lacks the times; run it with -o json", "invalid_file"
                )
            fix = "if it is text, save it as UTF-8" if "\0" in content else "name its figures with `spec`"
            raise BadInput(
                f"{path} was not written by trtexec, llama-bench, CNTK or Collective Knowledge; {fix}", "invalid_file"
            )
        if content in seen and kind != CK_SETTINGS and trtexec.kind_of(content) in (None, "log"):
            raise BadInput(f"{seen[content]} and {path} are the same, and a run has one; give it once", "conflict")
        seen[content] = path
    kinds = {kind for _, kind, _ in files}
    if kinds == {CK_SETTINGS}:
        raise BadInput(
            f"{paths[0]} has only {CK_SETTINGS}; the results of a point are in its ckp-ID.0001.json", "invalid_file"
        )
    if TRTEXEC in kinds and (others := [(path, kind) for path, kind, _ in files if kind != TRTEXEC]):
        path, kind = others[0]
        raise BadInput(f"{path} is {kind}, which is a whole run; import it alone, and without `warmup`", "conflict")
    return files


def _read_folder(folder: Path) -> list[File]:
    """Reads a folder's results. It leaves out other files, copies of a log, and subfolders."""
    try:
        paths = [path for path in sorted(folder.iterdir()) if path.is_file() and _may_be_result(path)]
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}", "invalid_file") from None
    results: dict[str | Path, File] = {}
    for path, kind, content in map(_read_file, paths):
        if kind not in (None, CK_SETTINGS):
            results.setdefault(content if trtexec.kind_of(content) in (None, "log") else path, (path, kind, content))
    if not results:
        raise BadInput(
            f"{folder} has no result of trtexec, llama-bench, CNTK or Collective Knowledge; "
            "its subfolders are not read",
            "not_found",
        )
    return list(results.values())


def _may_be_result(path: Path) -> bool:
    """Returns whether a file may be text with a result. Models and engines can be large, so only its start is read."""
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
    for kind in CK_RECORD, CK_RESULT, CNTK, LLAMA_BENCH:
        of_kind = [(path, content) for path, file_kind, content in files if file_kind == kind]
        for path, content in sorted(of_kind, key=lambda file: kind == CK_RESULT and "time_fw_ms" not in file[1]):
            if path.name.endswith(".flat.json") and path.with_name(path.name[:-9] + "0001.json") in names:
                continue
            for run in _whole_runs(path, kind, content):
                run.source = str(path)
                if not run.reported.profile or profiles.setdefault(repr(run.reported.profile), path) == path:
                    yield run


def _whole_runs(path: Path, kind: str, content: str) -> list[Imported]:
    """Reads a file that holds complete runs by itself, as those of CK and CNTK do."""
    try:
        if kind == LLAMA_BENCH:
            return llama_bench.imported_runs(content)
        if kind == CK_RECORD:
            return ck_records.parse(content)
        if kind == CK_RESULT:
            return [Imported("tensorrt", ck.parse(content), files={"ck": content.encode()})]
        return [Imported("command", result, log=part) for part, result in cntk_runs.parse(content)]
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} looks like {kind}, but cannot be read: {error}", "invalid_file") from None
