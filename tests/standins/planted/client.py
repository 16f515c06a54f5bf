"""ONNX Runtime with a fault that a test plants. Each option names nodes, and does nothing to a model that lacks one."""

from benchfleet.engines import OnnxEngine, SpecModel


class Options(SpecModel):
    wrong: list[str] = []  # noqa: RUF012  The last one's output is 10% too large, unless an output comes between them
    inexact: str = ""  # its output is 0.05% too large
    nan: str = ""
    crash: str = ""
    refuse: list[str] = []  # noqa: RUF012  Loading fails, with words of its own for each. The first is reported


class Planted(OnnxEngine):
    options_type = Options


ENGINE = Planted()
