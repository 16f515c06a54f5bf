"""The versions that `bisect` searches: the values of a key, or the releases of a package."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from benchfleet_protocol.errors import BadInput, LabError, RunFailed
from benchfleet_protocol.messages import DeviceId, EnvironmentTask
from benchfleet_protocol.requests import ChangeEnvironment, Point
from benchfleet_protocol.requirements import not_allowed, package_of
from benchfleet_protocol.util.files import new_id
from benchfleet_protocol.util.suggest import suggest

from ..analysis.bisect import Unusable
from ..results import Device, Run
from ..server.scheduling.placement import matching, unfit_reason
from ..spec import document
from ..spec.document import Source, Spec
from ..transport.connection import Connection, Need
from . import pairing, submission
from .arguments import Values
from .fleet import list_devices
from .search import Search, job_fault


class Versions:
    """Ordered versions of one spec, on one device. Each is known by its place in `labels`."""

    key: str
    labels: list[Any]
    device: str

    def __init__(self, search: Search, source: Source, values: Values) -> None:
        self._search, self._source, self._values = search, source, values
        self.skipped: dict[int, str] = {}  # why, by version

    def spec(self, version: int) -> Spec:
        """Returns a version's spec, ready to run on the device. Raises `Unusable` if it cannot be."""
        if version not in self.skipped:
            values = self._prepare(version)
        if version in self.skipped:
            raise Unusable(version)
        return self._read({**values, "on": [self.device], "pick": "any"})

    def skip(self, version: int, reason: str) -> None:
        self.skipped[version] = reason
        self._search.connection.notify(f"Skipping {self.labels[version]}: {reason}")

    def finish(self, kept: Sequence[int] = ()) -> list[str]:
        """Removes what was made for the versions that are not `kept`. Returns the environments that remain."""
        return []

    def _prepare(self, version: int) -> Values:
        """Returns the keys that make the spec this version, or else skips it."""
        raise NotImplementedError

    def _read(self, values: Values) -> Spec:
        spec = document.read(self._source, {**self._values, **values})
        return spec.with_point(pairing.only_point(spec, "bisect"))

    def _point(self, values: Values) -> Point:
        with submission.prepared(self._search.connection, self._read(values)) as (plan, _):
            return plan.points[0]


def _choose(connection: Connection, devices: Mapping[str, Device], merit: Mapping[str, int]) -> str:
    """Returns the device of the most merit, of those that take work. Of equals it prefers an idle one."""
    states = {name: device.state for name, device in devices.items()}
    name = min(
        sorted(devices),
        key=lambda name: (not merit[name], states[name] not in ("idle", "busy"), -merit[name], states[name] != "idle"),
    )
    if len(devices) > 1:
        connection.notify(f"{len(devices)} devices match, and a search keeps to one: {name}")
    return name


def _refuse_unknown_environments(names: Sequence[Any], devices: Sequence[Device]) -> None:
    known = {name for device in devices for found in device.engines.values() for name in found}
    known.update(name for device in devices for name in device.environments)
    broken = (re.match(r"environment ([\w.-]+)", line) for device in devices for line in device.problems + device.notes)
    known.update(match[1] for match in broken if match)
    if unknown := [name for name in names if name not in known]:
        raise BadInput(f"no agent has the environment {unknown[0]}; {suggest(unknown[0], sorted(known))}", "not_found")


class KeyValues(Versions):
    """The values of one key of the spec. All are checked at once, so that a misspelt one costs no measurement."""

    def __init__(self, search: Search, source: Source, values: Values, key: str, labels: Sequence[Any]) -> None:
        super().__init__(search, source, values)
        self.key, self.labels = key, list(labels)
        points = {}
        for version, label in enumerate(labels):
            try:
                points[version] = self._point({key: label})
            except BadInput as error:
                if key != "model" or error.code not in ("invalid_file", "damaged"):
                    raise error.within(f"with {key}={label}") from None
                self.skip(version, str(error))
        devices = list_devices(search.connection, "all")
        if key == "environment":
            _refuse_unknown_environments(labels, devices)
        matches = {version: matching(point, devices) for version, point in points.items()}

        def unfit(version: int, name: str) -> str | None:
            matched, misses = matches[version]
            if name not in matched:
                return misses[0].partition("\n")[0] if misses else f"{name} does not match the selector with it"
            return unfit_reason(matched[name], points[version])

        def choose() -> str:
            matched = {name: device for found, _ in matches.values() for name, device in found.items()}
            if not matched and points:
                raise LabError(next(iter(matches.values()))[1][0], "no_device")
            if not matched:
                raise BadInput(f"no value of {key} can be used: {self.skipped[0]}", "invalid_file")
            fitting = {name: sum(not unfit(version, name) for version in points) for name in matched}
            return _choose(search.connection, matched, fitting)

        self.device = search.device(choose)
        for version in points:
            if reason := unfit(version, self.device):
                self.skip(version, reason)
        if len(labels) - len(self.skipped) < 2:
            reason = self.skipped[max(self.skipped)]
            raise LabError(f"{self.device} can run fewer than two values of {key}: {reason}", "no_device")

    def _prepare(self, version: int) -> Values:
        return {self.key: self.labels[version]}


class Releases(Versions):
    """A package's releases, each in an environment that is made when it is first needed."""

    def __init__(self, search: Search, source: Source, values: Values, requirement: str, held: list[str]) -> None:
        """`requirement` gives the package with its range, and `held` are installed beside every release."""
        super().__init__(search, source, values)
        self.key, self._held = package_of(requirement), held
        self._environments: dict[int, str] = {}
        self._base_point = self._point({})
        self.device = search.device(lambda: self._choose_device([requirement, *held]))
        listing = self._run(f"listing {requirement}", EnvironmentTask("releases", self.key[:63], [requirement]))
        if fault := job_fault(listing):
            raise RunFailed(f"the releases cannot be listed on {self.device}: {fault}")
        self.labels = listing.conditions["releases"]
        if len(self.labels) < 2:
            found = f"only {self.labels[0]}" if self.labels else "no release"
            raise BadInput(
                f"for {requirement}, {self.device} finds {found} with a wheel for its Python; "
                "check the name, and give the older version in `first` and the newer in `last`",
                "not_found",
            )

    def _choose_device(self, requirements: list[str]) -> str:
        connection = self._search.connection
        matched, misses = matching(self._base_point, list_devices(connection, "all"))
        if not matched:
            raise LabError(misses[0], "no_device")
        willing = {name: not not_allowed(requirements, found.allow_packages or []) for name, found in matched.items()}
        return _choose(connection, matched, willing)

    def _run(self, title: str, task: EnvironmentTask) -> Run:
        connection = self._search.connection

        def submit(job: str, tags: dict[str, str]) -> None:
            connection.call(ChangeEnvironment(job, task, [self.device], connection.runs_locally, tags), Need.MEASURE)

        # A change is made again when the search resumes, since someone may have undone it. If not, it does nothing.
        return self._search.round(title, task if task.action == "releases" else new_id(), submit).runs[0]

    def _prepare(self, version: int) -> Values:
        if version not in self._environments:
            self._create(version)
        return {"environment": self._environments.get(version)}

    def _create(self, version: int) -> None:
        release = self.labels[version]
        # With the search's id in its name, no other search or person counts on it when it is removed.
        name = re.sub(r"[^\w.-]", "_", f"{self.key[:30]}-{release[:24]}-{self._search.id[:4]}")
        task = EnvironmentTask("create", name, [f"{self.key}=={release}", *self._held])
        if fault := job_fault(self._run(f"installing {self.key} {release}", task)):
            return self.skip(version, fault)
        self._environments[version] = name
        devices = list_devices(self._search.connection, DeviceId.parse(self.device).agent)
        point = self._point({"environment": name})
        if not (device := next((device for device in devices if device.name == self.device), None)):
            raise LabError(f"{self.device} is gone from the fleet", "no_device")
        # Where the environment has been removed since, the rounds that used it are in the store.
        if name in device.environments and (reason := unfit_reason(device, point)):
            engine = point.task.engine
            is_anywhere = any(name in device.engines.get(engine, {}) for device in devices)
            if len(self._environments) == 1 and not (is_anywhere or engine in self.key):
                raise BadInput(
                    f"{self.key} {release} does not bring {engine} with it; name its package in `with_packages`",
                    "missing_argument",
                )
            self.skip(version, _why_absent(device, name, engine) or reason)

    def finish(self, kept: Sequence[int] = ()) -> list[str]:
        for version, name in self._environments.items():
            if version not in kept:
                try:
                    job_fault(self._run(f"removing {name}", EnvironmentTask("remove", name)))
                except (BadInput, LabError) as error:  # the answer matters more
                    self._search.connection.notify(f"The environment {name} was not removed: {error}")
        return [self._environments[version] for version in kept]


def _why_absent(device: Device, environment: str, engine: str) -> str | None:
    lines = (line for line in [*device.problems, *device.notes] if f"environment {environment} has no {engine}" in line)
    return next(lines, None)
