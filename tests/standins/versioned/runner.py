import random
import struct

from benchfleet_runner.session import Layer, Session, Tensor

VERSION = 1
OPTIONS = "version", "slow_from", "creep", "wrong_from", "broken", "random"
SPEC_KEYS = ["collect.profile", *(f"options.{key}" for key in OPTIONS)]


def probe():
    return {"version": f"{VERSION}.0", "devices": {"cpu": {}}}


class VersionedSession(Session):
    def load(self):
        options = self.settings["options"]
        version = options["version"] or VERSION
        self.recorder.conditions(engine_version=f"{version}.0")
        if version in options["broken"]:
            raise ValueError(f"version {version} has no such operator")
        self._added = 0.2 * (version >= options["slow_from"]) + options["creep"] * version
        self._value = random.random() if options["random"] else 1.0 + (version >= options["wrong_from"])
        self.recorder.metric("cost", 1 + self._added, "ms")

    def inputs(self):
        self.recorder.conditions(inputs_sha256="none")
        return {}

    def bind(self, inputs):
        return lambda: None

    def outputs(self):
        return {"y": Tensor("float32", [1], memoryview(struct.pack("f", self._value)))}

    def profile(self, inputs):
        return lambda: [Layer("steady", 500_000), Layer("changing", round(1e6 * (0.5 + self._added)))]


create_session = VersionedSession
