"""An engine whose cost and output follow from its version, so that a search has a known answer and times nothing."""

from benchfleet.engines import INFERENCE_KEYS, PROFILE_KEYS, OnnxEngine, SpecModel


class Options(SpecModel):
    version: int | None = None  # in place of its package's
    slow_from: int = 99
    creep: float = 0.0  # added to the cost by each version
    wrong_from: int = 99
    broken: list[int] = []  # noqa: RUF012
    random: bool = False


class Versioned(OnnxEngine):
    options_type = Options
    spec_keys = INFERENCE_KEYS | PROFILE_KEYS
    metrics = ("cost",)


ENGINE = Versioned()
