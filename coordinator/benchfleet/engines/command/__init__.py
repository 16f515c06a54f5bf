"""The `command` engine: any program that an agent lists, started once for each run."""

import glob
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from benchfleet_protocol import serde
from benchfleet_protocol.errors import BadInput
from benchfleet_protocol.journal import Journal
from benchfleet_protocol.messages import Blob
from benchfleet_protocol.util.files import UTF_16
from benchfleet_protocol.util.nested import flatten
from benchfleet_protocol.util.suggest import suggest
from benchfleet_protocol.util.text import escape_control_chars

from ...formats import ck, model_kinds, templates, text
from ...formats.templates import Late, Pieces
from ...results import Metric, RunError, RunResult
from ...results.models import ModelInfo as ModelInfo
from .. import onnx_files
from ..base import PROCESS_KEYS, Engine
from ..prepared import Prepared
from ..setup import Setup
from ..sources import FileResolver, identity
from .options import Options, Reading, Template

PIECES = ".benchfleet-template.json"
MAX_TEMPLATE = 1 << 20
MAX_PARSED = 64 << 20  # bytes, of a file that metrics are read from
MEASURED_METRICS = "wall_s", "cpu_s", "peak_memory_mib", "peak_gpu_memory_mib", "power_w", "energy_j"
PARSER_METRICS = {
    "cntk": ("startup_samples_per_s", "epoch_s", "epoch_[0-9]*_s", "train_*", "final_*"),
    "trtexec": ("latency_median_ms", "load_s", "build_s"),
    "tensorrt-time": ("time_fw_ms",),
}
PRIMARY_METRICS = {"cntk": "samples_per_s", "trtexec": "median", "tensorrt-time": "time_fw_ms"}


class _Placeholders:
    """The values of the `{NAME}` placeholders, and which of them were used. Only the agent knows a `Late` one."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self.values: dict[str, Any] = {
            **{f"dims.{name}": size for name, size in setup.dims.items()},
            **{f"vars.{name}": value for name, value in options.vars.items()},
            **dict.fromkeys(("folder", "device.name", "device.kind"), Late()),
            "device.index": Late(is_number=True),
            "seed": setup.seed,
        }
        self.used: set[str] = set()

    def __call__(self, name: str) -> Any:
        self.used.add(name)
        if name not in self.values and not name.startswith("datasets."):
            hint = suggest(name, [*self.values, "datasets.NAME"], 0.7)
            raise ValueError(f"there is no placeholder {{{name}}}; {hint}\nWrite {{{{{name}}}}} for that very text.")
        return self.values.get(name, Late())

    def used_in(self, table: str) -> list[str]:
        """Returns the names that were used of a table such as `dims`."""
        return sorted(name.partition(".")[2] for name in self.used if name.startswith(f"{table}."))

    def expand(self, key: str, value: str) -> Pieces:
        try:
            templates.ARGUMENT.apply(value)
            return templates.expand(value, self)
        except ValueError as error:
            raise BadInput(f"options.{key}: {error}", "invalid_value") from None


class Command(Engine):
    options_type = Options
    takes_folders = True
    needs_model = False
    kinds = "cpu", "cuda"
    spec_keys = PROCESS_KEYS
    hints: ClassVar = dict.fromkeys(
        ("timing", "collect", "inputs", "tolerance", "data"), "it starts a program once for each repeat"
    )
    runner_lists_keys = False

    def prepare(self, setup: Setup, options: Options, sources: FileResolver) -> Prepared:
        _check(options)
        placeholders = _Placeholders(setup, options)
        template = options.template
        path = sources.locate(template.file) if template else None
        files = sources.memoize((path, options.folder, *options.files), lambda: _shipped(options, path, sources)).copy()
        conditions: dict[str, Any] = options.model_dump(include={"program", "args", "env", "vars"}) | {
            "dims": setup.dims
        }
        if files:
            conditions["files_sha256"] = identity(files)
        if setup.model:
            placeholders.values["model"], model_files = _model(setup.model, sources)
            files |= model_files
            conditions["model_sha256"] = identity(model_files)

        prepared = Prepared(
            files,
            settings={},
            conditions=conditions,
            kinds=["cpu", "cuda"],
            has_timing_loop=False,
            programs=[options.program],
        )
        if template and path:
            placeholders.values["template"] = path.name
            _add_template(prepared, template, path, placeholders, sources)
        metric_files = [rule.file for rule in options.figures.values() if rule.file]
        variables = dict(options.env)
        if options.parser == "tensorrt-time":
            metric_files.append(ck.PROFILE)
            variables.setdefault("CK_TENSORRT_CJSON_PATH", ck.PROFILE)
        if stale := files.keys() & set(metric_files):
            raise BadInput(
                f"options.files ships {min(stale)}, whose old metrics could be taken for the run's; leave it out",
                "conflict",
            )
        prepared.settings |= {
            "program": options.program,
            "args": serde.dump([placeholders.expand("args", argument) for argument in options.args]),
            "env": serde.dump({name: placeholders.expand(f"env.{name}", value) for name, value in variables.items()}),
            "outputs": list(dict.fromkeys([*options.outputs, *map(glob.escape, metric_files)])),
            "reading": options.model_dump(include=set(Reading.model_fields)),
        }
        for name in placeholders.values.keys() - placeholders.used:
            if name.startswith("vars.") or name in setup.model_fields_set:
                key = f"options.{name}" if "." in name else name
                raise BadInput(
                    f"{key} would have no effect: no argument, variable or template has {{{name}}}", "no_effect"
                )
        prepared.metrics = [*MEASURED_METRICS, *options.figures, *PARSER_METRICS.get(options.parser or "", ())]
        prepared.primary_metric = PRIMARY_METRICS.get(options.parser or "") or next(iter(options.figures), "wall_s")
        return replace(prepared, dims=placeholders.used_in("dims"), datasets=placeholders.used_in("datasets"))

    def interpret(self, journal: Journal) -> RunResult:
        """Reads a run's metrics from what its program printed and wrote, and adds those that were measured."""
        from ...analysis import telemetry
        from ...journal import passes
        from ...journal.readers import Files, read_sensor_readings, read_settings
        from .. import imported
        from . import metrics

        settings = read_settings(journal).engine
        reading = Reading.model_validate(settings["reading"])
        (ended,) = journal.headers("program")
        files = Files(journal)
        output = text.decode(journal.output().encode())

        def read(name: str) -> str:
            if name not in files or files.size(name) > MAX_PARSED:
                raise ValueError(f"{name} is past the limit of 64 MiB" if name in files else f"no {name} was written")
            return text.decode(b"".join(files[name]))

        try:
            parsed, parse_error = metrics.read(reading, output, read), None
        except ValueError as error:
            parsed, parse_error = RunResult(), str(error)
        if failure := _failure(journal, settings["program"], ended, parsed, output) or parse_error:
            return RunResult(error=RunError("job", failure), conditions=parsed.conditions)

        wall_s = ended["duration_ns"] / 1e9
        sensed = telemetry.assess(read_sensor_readings(journal), (0, ended["duration_ns"]))
        if power := sensed.metrics.get("power_w"):
            sensed.metrics["energy_j"] = Metric(power.value * wall_s, "J", "lower")
        parsed = imported.complete(parsed)
        return replace(
            parsed,
            metrics={
                **parsed.metrics,
                "wall_s": Metric(wall_s, "s", "lower"),
                **passes.metrics(journal),
                **sensed.metrics,
            },
            conditions={**parsed.conditions, **passes.conditions(journal), **sensed.conditions},
            warnings=[*passes.warnings(journal), *parsed.warnings, *sensed.warnings],
        )


ENGINE = Command()


def _check(options: Options) -> None:
    if taken := options.figures.keys() & set(MEASURED_METRICS):
        raise BadInput(
            f"options.figures.{min(taken)}: benchfleet measures a metric of that name; choose another", "conflict"
        )
    if "" in options.fail_on:
        raise BadInput("options.fail_on: an empty text would fail every run", "invalid_value")


def _shipped(options: Options, template: Path | None, sources: FileResolver) -> dict[str, Blob]:
    """Returns the files that `options.files` matches, less the template, by their names in the program's folder."""
    folder = template.parent if template and not options.folder else sources.folder(options.folder or ".")
    files = {}
    for pattern in options.files:
        names = [name for name in glob.glob(pattern, root_dir=folder, recursive=True) if (folder / name).is_file()]
        if not names:
            raise BadInput(f"options.files: {pattern} matches no file in {folder}", "not_found")
        for name in sorted(names):
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise BadInput(
                    f"options.files: {name} is a link that leads outside {folder}; copy the file in", "invalid_file"
                )
            if escape_control_chars(name) != name:
                raise BadInput(
                    f"options.files: {name!r} has a control character, or is not UTF-8; rename it", "invalid_file"
                )
            if folder / name != template:
                files[name] = sources.blob(folder / name)
    return files


def _model(reference: str, sources: FileResolver) -> tuple[str, dict[str, Blob]]:
    """Returns the model's name in the program's folder, and its files."""
    path = sources.locate_model(reference)
    if path.suffix.lower() == ".onnx" and path.is_file():
        model_kinds.refuse_others(path, model_kinds.ONNX)
        return onnx_files.MODEL, onnx_files.files_of(reference, path, sources)
    return f"model/{path.name}", sources.blobs(path, f"model/{path.name}")


def _add_template(
    prepared: Prepared, template: Template, path: Path, placeholders: _Placeholders, sources: FileResolver
) -> None:
    if path.stat().st_size > MAX_TEMPLATE:
        raise BadInput(f"{path} is past the limit of 1 MiB for a template", "too_large")
    data = path.read_bytes()
    if data[:2] in UTF_16 or b"\0" in data:
        raise BadInput(f"{path} is UTF-16, or no text, which a program would misread; save it as UTF-8", "invalid_file")
    original = data.decode(errors="surrogateescape")
    values = flatten(template.set)
    try:
        if path.suffix.lower() == ".cntk":
            pieces, prepared.warnings = templates.edit_brainscript(original, values, placeholders)
        elif values:
            raise ValueError("only a .cntk file is edited by key; write {vars.NAME} in it, and set options.vars.NAME")
        else:
            pieces = templates.expand_file(path.name, original, placeholders)
    except ValueError as error:
        raise BadInput(f"options.template: {path.name}: {error}", "invalid_value") from None
    prepared.files[PIECES] = sources.blob_of(json.dumps(serde.dump(pieces)).encode())
    prepared.settings["template"] = {"name": path.name, "pieces": PIECES}
    prepared.conditions |= {"template_sha256": sources.blob(path).sha256, "template": values}
    prepared.template_diff = templates.diff(path.name, original, pieces)


def _failure(journal: Journal, program: str, ended: dict[str, Any], parsed: RunResult, output: str) -> str | None:
    """Returns why the run failed, or None. `ended` is the record of how the program exited."""
    device = journal.attempt.device
    on_cpu = device.partition(":")[0] == "cpu"
    if parsed.error or ended["failure"]:
        tail = " | ".join(line.strip() for line in output[-2000:].splitlines()[-3:] if line.strip())[-500:]
        if parsed.error:
            message = cause = parsed.error.message
        else:
            message = f"{program} {ended['failure']}; " + (f"its last output: {tail}" if tail else "it printed nothing")
            cause = tail
        if on_cpu and any(word in cause.lower() for word in ("cuda", "gpu")):
            message += "\nA run on a cpu sees no GPU: try --on kind=cuda."
        return message
    if any(header.get("cut") for header in journal.headers("output")):
        return f"{program} printed more than the agent's output_size, so its output was cut; quieten it, or raise that"
    if ended["missing"]:
        return f"{program} wrote no file that matches {', '.join(ended['missing'])}"
    if not on_cpu and parsed.conditions.get("computed_on") == "CPU":
        return f'{program} computed on the CPU, not on {device}; set deviceId to "{{device.index}}"'
    return None
