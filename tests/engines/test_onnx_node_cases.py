"""The ONNX package's own operator tests, each as a case of one real job."""

import os
import random
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from helpers import QUICK

pytestmark = [pytest.mark.extended, pytest.mark.timeout(3600)]


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def write_input(value, declared, path):
    kind = declared.type.WhichOneof("value")
    if kind == "optional_type":
        inner = declared.type.optional_type.elem_type.WhichOneof("value")
        message = numpy_helper.from_optional(
            value, dtype=onnx.OptionalProto.SEQUENCE if inner == "sequence_type" else onnx.OptionalProto.TENSOR
        )
    else:
        message = (
            numpy_helper.from_list(value, dtype=onnx.SequenceProto.TENSOR)
            if kind == "sequence_type"
            else numpy_helper.from_array(value)
        )
    path.write_bytes(message.SerializeToString())
    return {"file": str(path)}


def named(name, value):
    if isinstance(value, list):
        return {key: each for index, item in enumerate(value) for key, each in named(f"{name}[{index}]", item).items()}
    return {} if value is None else {name: value}


def differs(got, expected, case):
    if list(got) != list(expected):
        return f"outputs {list(got)}"
    for name, want in expected.items():
        have = got[name]
        if have.shape != want.shape or (have.dtype != want.dtype and want.dtype.kind not in "OU"):
            return f"{name} is {have.dtype} {have.shape}"
        if want.dtype.kind in "OUiub":
            same = have.tolist() == want.tolist()
        else:
            same = np.allclose(have.astype(np.float64), want.astype(np.float64), case.rtol, case.atol, equal_nan=True)
        if not same:
            return f"{name} has other values"
    return None


def plain_session(session, case, feed):
    """What ONNX Runtime gives without us, fed through OrtValues where numpy lacks the type."""
    import ctypes

    import onnxruntime as ort

    extended = {name for name, value in feed.items() if isinstance(value, np.ndarray) and value.dtype.isbuiltin == 2}
    if not extended and not any(
        isinstance(each, np.ndarray) and each.dtype.isbuiltin == 2 for each in map(as_value, case.data_sets[0][1])
    ):
        return session.run(None, feed)
    values, outputs = {}, []
    for name, array in feed.items():
        proto = numpy_helper.from_array(array)
        values[name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), proto.data_type)
        ctypes.memmove(values[name].data_ptr(), proto.raw_data, len(proto.raw_data))
    for value in session.run_with_ort_values(None, values):
        raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        outputs.append(
            numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))
        )
    return outputs


def test_node_cases_give_their_expected_outputs(client):
    """A case is excused only if a plain ONNX Runtime session does not give the expected outputs either."""
    import onnxruntime as ort
    from onnx.backend.test.loader import load_model_tests

    ort.set_default_logger_severity(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    random.Random(0).shuffle(every)
    wanted, chosen = int(os.environ.get("BENCHFLEET_NODE_CASES", 150)), []
    for case in every:
        try:
            session = ort.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
        except Exception:
            continue
        Path(f"{case.name}.onnx").write_bytes(case.model.SerializeToString())
        ports, given = case.model.graph.input, map(as_value, case.data_sets[0][0])
        feed = {port.name: value for port, value in zip(ports, given, strict=True)}
        inputs = {
            port.name: write_input(feed[port.name], port, Path(f"{case.name}.{n}.pb")) for n, port in enumerate(ports)
        }
        chosen.append((case, feed, {"case": case.name, "model": f"{case.name}.onnx", "inputs": inputs}))
        if len(chosen) == wanted:
            break

    job = client.run({"case": [spec for _, _, spec in chosen]}, QUICK)
    wrong, excused = {}, []
    for (case, feed, _), run in zip(chosen, job.runs, strict=True):

        def by_name(values, case=case):
            pairs = zip(case.model.graph.output, map(as_value, values), strict=True)
            return {key: each for port, value in pairs for key, each in named(port.name, value).items()}

        expected = by_name(case.data_sets[0][1])
        if problem := run.error.message if run.error else differs(client.tensors(run.id), expected, case):
            try:
                session = ort.InferenceSession(f"{case.name}.onnx")
                theirs_too = differs(by_name(plain_session(session, case, feed)), expected, case)
            except Exception as error:
                theirs_too = run.error and "ONNXRuntimeError" in str(error)
            excused.append(case.name) if theirs_too else wrong.update({case.name: problem})
    print(f"{len(chosen)} cases ran; ONNX Runtime itself misses {len(excused)}: {excused}")
    assert not wrong
    assert len(excused) < len(chosen) / 10
