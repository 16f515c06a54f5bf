"""Every parser of ours, with a small input that it takes, and the errors by which it may refuse another."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import boards
import composites
import llama_files
import models
import small_decoder
from benchfleet import BadInput, LabError
from benchfleet.analysis.best_config import Where
from benchfleet.api.tensors import read_map
from benchfleet.cli import flags
from benchfleet.engines.litert.health import product_model
from benchfleet.engines.prepared import METRICS
from benchfleet.engines.sources import FileResolver
from benchfleet.formats import (
    gguf,
    graph_files,
    imported,
    importing,
    metric_search,
    openvino_ir,
    templates,
    tflite,
    torch_archive,
)
from benchfleet.formats.tidl import artifacts, config, network
from benchfleet.formats.trtexec import flags as trtexec_flags
from benchfleet.graph import split
from benchfleet.results import Device
from benchfleet.server.config import read_settings
from benchfleet.server.scheduling import placement
from benchfleet.spec import document, expect, keys
from benchfleet.spec.plan import make_plan
from benchfleet_agent.config import read_config
from benchfleet_protocol import messages
from benchfleet_protocol.keys import LOGIN, Credential
from benchfleet_protocol.util import units
from benchfleet_protocol.util.files import parse_toml
from benchfleet_runner import records, sample_files
from benchfleet_runner.faults import BadData

SPEC = """\
name = "net"
model = "relu.onnx"
repeats = 2
timing = { duration = "2s", rate = "30/s", unstable_above = "5%" }
inputs.x.range = [0, 1.5]
expect."latency_ms.p99".max = 9
[sweep]
"dims.batch" = [1, 8]
[[case]]
case = "a"
options.optimization = "basic"
"""
AGENT = (
    'cache_size = "2GiB"\nallow_code = ["torch"]\nlabels.rack = 3\ndatasets.val = "val"\nenvironments.a.env.A = "1"\n'
)
TIDL_CONFIG = (
    boards.CONFIG + "layerIndex2LayerGroupId = { {4, 2}, {5, 2} }\nenableTrace = true\ninScaleF2Q = 1.5 2 # a\n"
)
BRAINSCRIPT = 'dir = "." # a\nTrain =\n[\n  SGD = { size = 8:16 ; f(x) = 1 }\n  steps = ({ a = "b;" } : { a = 2 })\n]\n'
TRTEXEC_LOG = """\
&&&& RUNNING TensorRT.trtexec [TensorRT v8401] # trtexec --onnx=m.onnx
[I] Batch: 2
[I] Duration: 3s (+ 200ms warm up)
[I] Engine built in 1.5 sec.
[I] Created input binding for x with dimensions 1x3
[I] Layers:
conv + relu
pool

Bindings:
x
[I] Timing trace has 12 queries over 0.3 s
[I] === Performance summary ===
[I] Throughput: 40 qps
[I] Latency: min = 3 ms, max = 4 ms, mean = 3.5 ms, median = 3.25 ms, percentile(99%) = 4 ms
[I] GPU Compute Time: min = 2 ms, max = 3 ms, mean = 2.5 ms, median = 2.25 ms
[I] Total Host Walltime: 0.3 s
[I] Total GPU Compute Time: 0.03 s
[W] * GPU compute time is unstable, with coefficient of variance = 6.5%.
[I] === Profile (5 iterations ) ===
[I]        Layer   Time (ms)   Avg. Time (ms)   Time %
[I]  conv + relu       7.50             1.50     75.0
[I]         pool       2.50             0.50     25.0
[I]        Total      10.00             2.00    100.0
[I] Output Tensors:
[I] y: (1x2)
[I] 1 0.5
&&&& PASSED TensorRT.trtexec [TensorRT v8401] # trtexec --onnx=m.onnx
""".replace("[I]", "[03/04/2021-10:00:00] [I]")
TRTEXEC_RUNS = "".join(
    f"&&&& {state} TensorRT.trtexec # trtexec --warmUp=5\n[E] a\n"
    for state in ("PASSED", "RUNNING", "RUNNING", "FAILED")
)
CNTK_LOG = """\
CNTK 2.2 (HEAD) on host
 Epoch[ 1 of 1]-Minibatch[   1-  10, 5.00%]: ce = 0.7 * 100; time = 10.0s; samplesPerSecond = 10.0
 Epoch[ 1 of 1]-Minibatch[  11-  20]: ce = 0.5 * 300; time = 1.0s; samplesPerSecond = 300.0
Finished Epoch[ 1 of 1]: [Training] ce = 0.5 * 400; errs = 2.5% * 400; epochTime=11s
COMPLETED.
"""
_STARTS = {f"start{phase}Ms": 300 + at for at, phase in enumerate(["Enq", "H2d", "Compute", "D2h"])}
TIMES = json.dumps([{**_STARTS, "endEnqMs": 301, "h2dMs": 0.5, "computeMs": 1, "d2hMs": 0.25}] * 2, indent=1)
PROFILE = '[\n{ "count" : 2 }\n, { "name" : "conv", "timeMs" : 3, "averageMs" : 1.5, "percentage" : 100 }\n]'
OUTPUTS = '[\n{ "name" : "y"\n, "dimensions" : "1x2"\n, "values" : [ inf, 0.5 ]\n}\n]'
LAYERS = '{"Layers": [{"Name": "a\\"b", "Alpha": -inf, "Metadata": "[ONNX Layer: a]"},\n"c"], "Bindings": ["x"]}'
CK = '{"per_layer_info": [{"name": "conv", "index": 0, "time_ms": 1.5}],\n"time_fw_ms": 1.5, "memory_bytes": 8}'
CK_RECORD = f'{{"characteristics_list": [{{"run": {CK}}}], "choices": {{"env": {{"CK_CAFFE_BATCH_SIZE": 2}}}}}}'
CK_FLAT = json.dumps(
    {f"##characteristics#run#per_layer_info@0#{key}#all": [value] for key, value in [("name", "a"), ("time_ms", 1.5)]}
)
_X = {"as_tensor": {"name": "x"}}
_SIZE = {"as_expr": {"expr_str": "Add(Mul(Integer(2), Symbol('s0', positive=True)), Integer(1))"}}
_GRAPH = {
    "tensor_values": {"x": {"dtype": 7, "sizes": [_SIZE, {"as_int": 4}], "strides": [{"as_int": 4}, {"as_int": 1}]}},
    "nodes": [{"target": "torch.ops.aten.relu.default", "metadata": {"nn_module_stack": "L,a,b"}, "outputs": [_X]}],
}
_SIGNATURE = {"input_specs": [{"user_input": {"arg": _X}}], "output_specs": [{"user_output": {"arg": _X}}]}
TORCH_GRAPH = json.dumps({"graph_module": {"graph": _GRAPH, "signature": _SIGNATURE}})
DECODER_CONFIG = json.dumps(
    {"decoder_start_token_id": 5, "forced_decoder_ids": [[1, 7]], "max_target_positions": 48, "num_mel_bins": 6}
)
PORTS = {"x": {"dtype": "float32", "shape": [2]}}


@dataclass(frozen=True)
class Parser:
    seed: str | Callable[[], object]  # text, or what writes a file or gives bytes
    parse: Callable[[bytes], object]
    refusal: type[Exception] | tuple[type[Exception], ...] = BadInput

    def example(self) -> bytes:
        made = self.seed.encode() if isinstance(self.seed, str) else self.seed()
        return made if isinstance(made, bytes) else Path(made).read_bytes()


def typed_in(parse):
    """An argument is UTF-8, and has no NUL."""
    return lambda data: parse(data.decode(errors="replace").replace("\0", ""))


def saved(name, read):
    def parse(data):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)
        return read(Path(name))

    return parse


def plan(source, values=None):
    Path("relu.onnx").exists() or models.relu()
    spec = document.read(source, values)
    return make_plan(spec, FileResolver(spec.base, Path("cache"), Path()))


def _generating(config):
    if not Path("decoder/encoder_model.onnx").exists():
        text = config.read_bytes()
        small_decoder.encoder_decoder("decoder", merged=False)
        config.write_bytes(text)
    return plan("decoder", {"generate": True})


def _import(path):
    return [record for run in importing.read([path], None) for record in imported.records(run, "a" * 16)]


def _tidl_config(path):
    Path("net.bin").touch()
    return config.read(path).find("netBinFile")


def _zipped(data):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        archive.writestr(zipfile.ZipInfo("m/models/model.json"), data, zipfile.ZIP_DEFLATED)
    return Path("m.pt2")


def _samples(suffix):
    save = np.savez_compressed if suffix == "npz" else np.save
    return Parser(
        lambda: save("x", np.ones((2, 2), np.float32)) or f"x.{suffix}",
        saved(f"x.{suffix}", labelled),
        BadData,
    )


def labelled(samples, labels=None):
    read = sample_files.read([os.path.abspath(samples)], PORTS, labels, {"limit": None, "label_array": None})
    return {sample.name: sample.label for sample in read}


def _labels(path):
    Path("x.npy").exists() or np.save("x", np.ones((2, 2), np.float32))
    return labelled("x.npy", str(path))


def _network(head):
    """Most of such a file is slots that are not used."""
    whole = boards.network()
    return saved("net.bin", network.read)(head[: len(whole)] + whole[len(head) :])


def _select(text):
    return placement.select(text, [Device("orin-1/cpu", "idle", {}, {"class": "nx"}, {"kind": "cpu"})], "cpu")


def _split(text):
    return split.by_names(graph_files.read(composites.softmax(), {}, {}).graph, text)


OPENVINO_IR = """<?xml version="1.0"?><net version="11"><layers>
<layer id="0" name="x" type="Parameter"><output>
<port id="0" precision="FP32" names="x,a\\,b"><dim>-1</dim></port></output>
</layer><layer id="1" name="w" type="Const"><data element_type="f16" offset="0" size="8"/></layer>
<layer id="2" name="y" type="Result"/></layers><edges><edge from-layer="0" from-port="0" to-layer="2"/></edges></net>"""
_TRTEXEC = "--onnx=m --shapes='a:0':1x3,b:2\n--memPoolSize=workspace:2G --percentile=90,99 --infStreams=2 --device=1"
_MESSAGE = messages.Assignments(
    "a" * 16, 1, [messages.Assignment("b" * 16, "cpu", messages.Task("e", {"a": [1]}, {}, 1, 1))], [], 2
)
PARSERS = {
    "duration": Parser("2.5 ms", typed_in(units.parse_duration), ValueError),
    "percent": Parser("2.5 %", typed_in(units.parse_percent), ValueError),
    "size": Parser("2.5 GiB", typed_in(units.parse_size), ValueError),
    "shape": Parser("[1x3, 224]", typed_in(units.parse_shape), ValueError),
    "time": Parser("2025-03-31T10:00:00+01:00", typed_in(lambda text: units.parse_time(text, 0)), ValueError),
    "key": Parser('inputs."a.\\"1".\'b\'.shape', typed_in(keys.split_key)),
    "values": Parser('1,[2, {a = 3}],"b,\\"c",\'d\',2s', typed_in(keys.parse_values)),
    "pair": Parser("inputs.\"a=b\".'c'=[1]", typed_in(lambda text: flags.settings("--set", [text]))),
    "selector": Parser("orin-*/[c]pu, class=nx,kind!=cuda", typed_in(_select), (BadInput, LabError)),
    "where": Parser("latency_ms.p99 <= 20.5e1", typed_in(Where.parse), ValueError),
    "split": Parser("top, shifted|raised", typed_in(_split)),
    "token": Parser(
        Credential("tcp://127.0.0.1:1", "a" * 40, "b" * 40).token(LOGIN),
        typed_in(lambda text: Credential.parse(text, LOGIN, "it")),
    ),
    "spec": Parser(SPEC, saved("spec.toml", plan)),
    "expect": Parser(
        'latency_ms.p99 = { min = 1, max = 2.5 }\n"load_s.max" = false\nno_warnings = ["throttled"]',
        typed_in(lambda text: expect.budgets(parse_toml(text), METRICS)),
    ),
    "agent.toml": Parser(AGENT, saved("agent.toml", lambda path: read_config(path.parent))),
    "coordinator.toml": Parser(
        'lease = "30s"\nattempts = 2\nblob_gib = 1.5',
        saved("coordinator.toml", lambda path: read_settings(path.parent)),
    ),
    "ceilings": Parser(
        "bandwidth_gb_s = 10.5\nvector_gflops = 20\nlanes = 4\nmatrix_gflops = { float32 = 100 }",
        saved("ceilings.toml", graph_files.read_device_peaks),
    ),
    "map": Parser('a = "b"\nc = { name = "d", transpose = [1, 0] }', saved("map", lambda path: read_map([str(path)]))),
    "trtexec flags": Parser(_TRTEXEC, typed_in(lambda text: trtexec_flags.parse(text.split()))),
    "trtexec log": Parser(TRTEXEC_LOG, saved("file", _import)),
    "trtexec times": Parser(TIMES, saved("file", _import)),
    "trtexec profile": Parser(PROFILE, saved("file", _import)),
    "trtexec layers": Parser(LAYERS, saved("file", _import)),
    "trtexec outputs": Parser(OUTPUTS, saved("file", _import)),
    "llama-bench": Parser(llama_files.RESULTS, saved("file", _import)),
    "gguf": Parser(llama_files.header, saved("m.gguf", gguf.context_length)),
    "decoder's settings": Parser(DECODER_CONFIG, saved("decoder/config.json", _generating)),
    "cntk log": Parser(CNTK_LOG, saved("file", _import)),
    "ck": Parser(CK, saved("file", _import)),
    "ck record": Parser(CK_RECORD, saved("file", _import)),
    "ck flat record": Parser(CK_FLAT, saved("file", _import)),
    "trtexec runs": Parser(TRTEXEC_RUNS, saved("file", _import)),
    "cntk runs": Parser(CNTK_LOG[-170:] + CNTK_LOG[:-11] + CNTK_LOG, saved("file", _import)),
    "tidl config": Parser(TIDL_CONFIG, saved("config.txt", _tidl_config)),
    "tidl network": Parser(lambda: boards.network()[: 32 + 7 * 1892], _network),
    "tidl names": Parser(
        "0 0 input\n1 2 a name\n", saved("tempDir/0_tidl_net.layer_info.txt", lambda _: artifacts.tensor_names(Path()))
    ),
    "composite": Parser(composites.softmax, saved("k.info", lambda path: graph_files.read(path, {}, {}))),
    "tflite": Parser(lambda: product_model(np.ones((2, 2), "f")), saved("m.tflite", tflite.read)),
    "openvino ir": Parser(OPENVINO_IR, saved("m.xml", openvino_ir.read)),
    "torch graph": Parser(TORCH_GRAPH, lambda data: torch_archive.declare(_zipped(data))),
    "torch archive": Parser(lambda: _zipped(TORCH_GRAPH), saved("m.pt2", torch_archive.declare)),
    "brainscript": Parser(
        BRAINSCRIPT, typed_in(lambda text: templates.edit_brainscript(text, {"SGD.size": "{n}"}, len)), ValueError
    ),
    "template": Parser(
        '{"a": "\\" {n}", \'b {n}\': {n}, "c": "{{n}} ${n}"}\n',
        typed_in(lambda text: templates.expand_file("a.json", text, str)),
        ValueError,
    ),
    "figure": Parser(
        '{"a": [{"b.c": [1.5, "1,234.5"]}]}',
        typed_in(lambda text: metric_search.fold(metric_search.by_key(text, "a.0.b.c"), "mean")),
        ValueError,
    ),
    "npy samples": _samples("npy"),
    "npz samples": _samples("npz"),
    "fortran samples": Parser(
        lambda: np.save("x", np.ones((3, 2), ">f4", order="F")) or "x.npy", saved("x.npy", labelled), BadData
    ),
    "text labels": Parser('name,label\n"x[0].png", 3\nx[1] 4.0\n', saved("labels.csv", _labels), BadData),
    "table of labels": Parser(
        'Title\n,label,image,note\n0,3,x[0],"a, b"\n1,4,x[1],\n', saved("l.csv", _labels), BadData
    ),
    "columns of labels": Parser(
        '{"image": {"0": "x[0]", "1": "x[1]"}, "label": {"0": 3, "1": 4}}', saved("l.json", _labels), BadData
    ),
    "json labels": Parser('{"x[0]": 3, "x[1]": 4}', saved("labels.json", _labels), BadData),
    "records": Parser(
        lambda: 2 * records.encode({"kind": "a"}, b"b"),
        lambda data: list(records.Decoder().feed(data)),
        records.DamagedRecord,
    ),
    "message": Parser(lambda: messages.encode(_MESSAGE), messages.decode, messages.Undecodable),
}
