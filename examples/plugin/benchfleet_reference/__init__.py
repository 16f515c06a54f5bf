"""An engine on ONNX's reference evaluator. This file imports nothing, since each side runs without the other."""
