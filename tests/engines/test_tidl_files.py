"""TIDL's configurations and networks, and all that is checked before a board sees them."""

import re
from pathlib import Path

import numpy as np
import pytest

import boards
from benchfleet import BadInput
from benchfleet.engines import tidl
from benchfleet.engines.sources import FileResolver
from benchfleet.formats.tidl import config, network
from benchfleet.report.listings import model_view
from benchfleet.report.text import render
from benchfleet.spec import document, plan
from helpers import raises


def prepared(model, values=()):
    """The settings, and the content of each file."""
    sources = FileResolver(Path.cwd(), Path.cwd(), Path.cwd())
    (point,) = plan.make_plan(document.read(model, dict(values)), sources).points
    return point.task.settings, {name: sources.paths[blob].read_bytes() for name, blob in point.task.files.items()}


def test_every_real_file_is_read(samples):
    folder = samples / "tidl"
    configs = {path.stem: config.read(path) for path in [*folder.rglob("*.txt"), *folder.rglob("*.cfg")]}
    networks = [network.read(path) for path in sorted(folder.rglob("tidl_net_*.bin"))]
    assert len(configs) == 22
    assert [len(each.layers) for each in networks] == [16, 16, 30, 45, 8, 41]
    assert configs["tidl_config_mobileNet2"].values["inNumChannels"] == 3
    assert configs["j11_v2_trace"].values["enableTrace"]

    shapes = "3x224x224 3x224x224 32x112x112 32x56x56 64x56x56 64x28x28 128x28x28 128x14x14 256x14x14 256x7x7 512x7x7"
    shapes += " 512x7x7 1x1x512 1x1x1000 1x1x1000"
    expected = [(id, "int8" if id in (1, 13) else "uint8", shape) for id, shape in enumerate(shapes.split())]
    for either_layout in networks[:2]:
        assert [
            (id, each.dtype, "x".join(map(str, each.shape))) for id, each in either_layout.buffers.items()
        ] == expected
    # From the examples' root, with a board's absolute paths, and with the groups that the network itself has.
    for name in "tidl_config_j11_v2_lg2", "stream_config_j11_v2":
        assert [layer.group for layer in tidl.ENGINE.inspect(configs[name].path).layers] == [0, *[1] * 11, 2, 2, 2, 0]
    ssd = tidl.ENGINE.inspect(configs["tidl_config_jdetnet"].path)
    assert (ssd.outputs[0].shape, ssd.outputs[0].dtype) == ([20, 7], "float32")
    assert ssd.layers[-2].group == 2
    assert tidl._dsp_layers(configs["tidl_config_jdetnet"], networks[3], tidl.Options())[-3:] == [41, 42, 43]


def test_the_real_mnist_digits_go_into_the_first_of_two_channels(samples):
    folder = samples / "tidl/test/testvecs"
    path, digits = folder / "config/infer/tidl_config_mnist_lenet.txt", folder / "input/digits10_images_28x28.y"
    assert prepared(path)[1]["frames.y"] == digits.read_bytes()[:784] + bytes(784)
    settings, files = prepared(path, {"inputs.input.file": digits})
    assert settings["frames"]["shape"] == [10, 2, 28, 28]
    assert files["frames.y"][-1568:-784] == digits.read_bytes()[-784:]


@pytest.mark.parametrize("old", [False, True])
def test_inspect_lists_layers_shapes_and_groups(client, old):
    model = boards.model("layerIndex2LayerGroupId = { {4, 2}, {5,2}, {4, 1} }", old)
    shown = render(model_view(client.inspect(model)))
    assert "7 layers" in shown
    assert re.search(r"2  slice_3 +Slice +2x4x6 +uint8 +1\n", shown)
    assert re.search(r"4  innerproduct_6 +InnerProduct +1x1x10 +int8 +2\n", shown)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(encoding):
    plain = prepared(boards.model("numFrames = 2"))
    text = "# Größe\n" + boards.CONFIG.replace("= frames.y", "= .\\frames.y   # three") + "\tnumFrames=2 # of them\n\n"
    Path("tidl_config.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert prepared("tidl_config.txt") == plain
    assert plain[1]["frames.y"] == b"".join(boards.frames()[:2])


@pytest.mark.parametrize(
    "written", ["../test/vectors/net.bin", "/usr/share/ti/examples//test/vectors/net.bin", "test/vectors/net.bin"]
)
def test_files_are_found_from_a_parent_as_in_tis_examples(written):
    boards.model(config=boards.CONFIG.replace("net.bin", written))
    Path("examples/test/vectors/infer").mkdir(parents=True)
    Path("net.bin").rename("examples/test/vectors/net.bin")
    Path("net.bin").write_text("a namesake in the working folder")
    settings, files = prepared(Path("tidl_config.txt").rename("examples/test/vectors/infer/config.txt"))
    assert files["network.bin"] == boards.network()
    assert settings["network"] == "network.bin"


def test_frames_can_be_arrays_or_generated():
    model = boards.model(config="netBinFile = net.bin\nparamsBinFile = param.bin")
    first, again, other = (prepared(model, {"seed": seed})[1]["frames.y"] for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == boards.FRAME_BYTES
    np.save("x.npy", x := np.arange(144, dtype=np.uint8).reshape(2, 3, 4, 6))
    assert prepared(model, {"inputs.input.file": "x.npy"})[1]["frames.y"] == x.tobytes()


@pytest.mark.parametrize(
    ("line", "values", "code", "facts"),
    [
        ("inwidth = 6", {}, "unknown_name", "line 7: .*inwidth.* inWidth"),
        ("inWidth 6", {}, "invalid_file", "line 7: .*KEY = VALUE"),
        ("\ninWidth = 6x", {}, "invalid_file", "line 8: inWidth.* whole number"),
        ("numFrames = -1", {}, "invalid_file", "line 7: numFrames.* whole number"),
        ("enableTrace = 1", {}, "invalid_file", "line 7: enableTrace.* true or false"),
        ("inData =", {}, "invalid_file", "line 7: inData.* file's name"),
        ("inScaleF2Q = high", {}, "invalid_file", "line 7: inScaleF2Q.* numbers"),
        ("layerIndex2LayerGroupId = { {4, 2}, }", {}, "invalid_file", "line 7: layerIndex2LayerGroupId.* pairs"),
        ("layerIndex2LayerGroupId = { {7, 2} }", {}, "invalid_file", "line 7: layerIndex2LayerGroupId.* layer 7.* 6"),
        ("layerIndex2LayerGroupId = { {5, 3} }", {}, "invalid_value", r"groups \[1, 3\].* 1 for EVE"),
        ("layerIndex2LayerGroupId = { {4, 2} }", {}, "invalid_value", "layer 5.* group 1.* layer 4.* group 2"),
        ("inWidth = 0", {}, "invalid_file", "line 7: inWidth is 0.* 3x4x6"),
        ("inData = absent.y", {}, "not_found", r"line 7: inData.* absent\.y"),
        ("inData = net.bin", {}, "invalid_file", r"net\.bin.* 3x4x6 frames of 72"),
        ("netBinFile = param.bin", {}, "invalid_file", r"param\.bin.* 720 bytes.* TIDL network"),
        ("paramsBinFile = frames.y", {}, "invalid_file", r"frames\.y.* weights.* 720"),
        ("", {"options.dsp_layers": "6"}, "invalid_value", r"options\.dsp_layers.* layer 6"),
        ("", {"options.dsp_layers": "1-5"}, "invalid_value", r"options\.dsp_layers.* every layer"),
        ("", {"options.dsp_layers": "5-4"}, "invalid_value", r"options\.dsp_layers.* 12-14"),
        ("", {"options.eves": 5}, "invalid_value", r"options\.eves.* 0 to 4.* all"),
        ("", {"options.eves": 0, "options.dsps": 0}, "conflict", r"options\.eves.* options\.dsps"),
        ("", {"options.network_heap": "4GiB"}, "invalid_value", r"options\.network_heap"),
        ("", {"options.file_channels": 4}, "invalid_value", r"options\.file_channels.* 4.* 3"),
        ("", {"collect.profile": True}, "unsupported", r"`collect\.profile`.* AM57x"),
        ("", {"collect.layers": "conv*"}, "unknown_name", r"collect\.layers.* conv\*"),
        ("", {"timing.streams": 2}, "no_effect", r"timing\.streams.* tidl"),
        ("", {"inputs.input.shape": "3x8x8"}, "invalid_value", r"inputs\.input.* 3x4x6"),
        ("", {"inputs.image.file": "frames.y"}, "unknown_name", r"inputs\.image.* called input"),
    ],
)
def test_what_would_abort_a_board_or_be_ignored_is_refused_with_its_line(line, values, code, facts):
    with raises(code, BadInput) as caught:
        prepared(boards.model(line), values)
    assert re.search(facts, str(caught.value))


def test_sizes_that_are_not_the_networks_give_way_to_it_as_in_tidl():
    Path("wider.y").write_bytes(bytes(range(3 * 4 * 8)))
    settings, files = prepared(boards.model("inWidth = 8\ninData = wider.y"))
    assert settings["frames"]["shape"] == [1, 3, 4, 6]
    assert files["frames.y"] == bytes(range(boards.FRAME_BYTES))
    (warning,) = settings["warnings"]
    assert warning["code"] == "size_ignored"
    assert "line 7: inWidth is 8, but the network takes" in warning["message"]


def test_a_damaged_network_is_refused_or_read_but_never_crashes_the_reader():
    random, whole, causes = np.random.RandomState(0), boards.network(), set()
    words = [at for at in range(0, 32 + 7 * 1892, 4) if whole[at : at + 4] != bytes(4)]
    for _ in range(300):
        data = bytearray(whole)
        data[random.choice(words) + random.choice([0, 3])] = random.choice([0, 20, 255])
        boards.model()
        Path("net.bin").write_bytes(data)
        try:
            tidl.ENGINE.inspect(Path("net.bin")), prepared("tidl_config.txt", {"collect.layers": True})
        except BadInput as error:
            causes.add(re.sub(r".*: |-?\d+", "", str(error)))
    assert {
        "it claims  layers",
        "layer  reads what no earlier layer writes",
        "layer  has an impossible type or shape",
    } <= causes
