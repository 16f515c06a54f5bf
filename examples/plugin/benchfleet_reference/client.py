"""The client side, which declares what the engine supports."""

from benchfleet.engines import DUMP_KEYS, INFERENCE_KEYS, OnnxEngine, SpecModel


class Options(SpecModel):
    check: bool = False  # run ONNX's checker on the model first


class Reference(OnnxEngine):
    options_type = Options
    spec_keys = INFERENCE_KEYS | DUMP_KEYS


ENGINE = Reference()
