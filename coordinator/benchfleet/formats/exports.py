"""Writes results for other tools: tensors as npz or raw files, runs as CSV, and a job's spec."""

import contextlib
import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import tomli_w

from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.util import scratch
from benchfleet_protocol.util.files import replacing

from ..journal.dtypes import is_extended
from ..journal.readers import Files, Tensors
from ..results import Answer, Job, Run
from ..results.base import columns_of
from ..results.runs import run_row


def destination(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a file to export to. A failed export leaves no partial file.

    A device, pipe or link, such as /dev/stdout, is written through.
    """
    if path.is_symlink() or (path.exists() and not path.is_file()):
        return path.open("wb")
    scratch.sweep(path.parent)
    return replacing(path)


def write_npz(tensors: Tensors, path: Path) -> None:
    write_arrays(tensors.items(), path)


def write_sample_outputs(answers: Iterable[Answer], path: Path) -> None:
    """Writes each sample's outputs into one npz file, as SAMPLE/OUTPUT."""
    write_arrays(
        ((f"{answer.name}/{name}", array) for answer in answers for name, array in answer.outputs.items()), path
    )


def write_arrays(arrays: Iterable[tuple[str, Any]], path: Path) -> None:
    """Writes an npz file. Types that .npy cannot name are widened, which loses nothing."""
    with destination(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            if array.dtype.kind == "O":
                array = array.astype(str)
            elif is_extended(array.dtype.name):
                array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def require_empty(folder: Path) -> None:
    """Refuses a path that is neither new nor an empty folder."""
    scratch.sweep(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(
            f"{folder} exists and is not an empty folder; choose another, so that runs do not get mixed", "cannot_write"
        )


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft folder for the files of a new or empty folder. They move there once all are complete."""
    require_empty(folder)
    existed = folder.exists()
    moved = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with scratch.folder(folder) as draft:
            yield draft
            for path in sorted(draft.iterdir()):
                moved.append(folder / path.name)
                path.rename(moved[-1])
    except BaseException:
        for path in moved:
            scratch.remove(path)
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def write_files(files: Files, folder: Path) -> None:
    """Writes the files that a run kept into a new or empty folder."""
    with filling(folder) as draft:
        for name, pieces in files.items():
            if {"", ".."} & set(name.split("/")) or "\0" in name:  # an agent does not get to choose where this writes
                raise BadInput(f"the run has a file called {name}, which would lie outside {folder}", "damaged")
            with replacing(draft / name) as file:
                file.writelines(pieces)


def write_raw(tensors: Tensors, folder: Path) -> None:
    """Writes a numbered file for each tensor. A name is never a path, so `index.json` says which is which."""
    with filling(folder) as draft:
        index = [_write_tensor(tensors, number, name, draft) for number, name in enumerate(tensors)]
        (draft / "index.json").write_text(json.dumps(index, indent=1) + "\n")


def _write_tensor(tensors: Tensors, number: int, name: str, folder: Path) -> dict[str, Any]:
    described = tensors.describe(name)
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")[-80:]
    file_name = f"{number:04d}_{stem}.{'json' if described['dtype'] == 'string' else 'bin'}"
    original = described.get("file", "")
    info = described.pop("info", None)
    if (
        re.fullmatch(r"(trace_dump_|tidl_trace)\w{1,200}\.(bin|y)", original, re.ASCII)
        and not (folder / original).exists()
    ):
        file_name = original  # for TI's own tools
        if info:
            (folder / original).with_suffix(".info").write_text(info, errors="replace")
    with (folder / file_name).open("wb") as file:
        file.writelines(tensors.pieces(name))
    return {**described, "file": file_name}


def csv_text(runs: list[Run]) -> str:
    rows = [{_spreadsheet_safe(key): _spreadsheet_safe(value) for key, value in run_row(run).items()} for run in runs]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns_of(rows), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _spreadsheet_safe(value: Any) -> Any:
    """Escapes text that a spreadsheet would run as a formula, and blanks its control characters."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def spec_text(job: Job) -> str:
    """Returns a job's spec as TOML, with the hashes of the models that it measured as comments."""
    hashes = dict.fromkeys(run.conditions["model_sha256"] for run in job.runs if "model_sha256" in run.conditions)
    notes = [f"The spec of job {job.id}.", *(f"It measured model_sha256 {sha256}" for sha256 in hashes)]
    return "".join(f"# {note}\n" for note in notes) + tomli_w.dumps(job.spec)
