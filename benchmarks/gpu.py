"""The CUDA loop against a hand-written event loop and trtexec, on whatever GPU engines this Python has.

Each round measures every contender once, in a fresh process, so drift is shared. Exits 1 if a target is missed.
"""

import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import benchfleet
from benchfleet.formats import squeezenet
from benchfleet_runner.cuda import driver

ROUNDS = 3
SECONDS = 2  # of each measurement
LEAST_MS = 0.5  # of one inference
TOLERANCE = 0.02  # how far our median may be from a peer's
LEAST_BUSY = 0.97  # the share of the time for which the GPU must compute


def by_hand(record, launch, read_ms):
    """Times in the usual way: queues a few hundred inferences, each between two events, and reads the events later."""
    times = []
    while sum(times) < 1000 * (SECONDS + 0.2):
        pairs = [(record(), launch(), record())[::2] for _ in range(200)]
        times += [read_ms(*pair) for pair in pairs]
    return statistics.median(times[len(times) // 10 :])


def torch_by_hand(batch):
    import torch

    def record():
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def launch():
        model(x)

    def read_ms(start, end):
        end.synchronize()
        return start.elapsed_time(end)

    model, x = torch_model().cuda(), torch.rand(int(batch), 3, 128, 128, device="cuda") * 2 - 1
    with torch.no_grad():
        launch()
        return by_hand(record, launch, read_ms)


def torch_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 128, 3, bias=False), nn.ReLU(), nn.Conv2d(128, 128, 5, bias=False), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers).eval()


def torch_export(path):
    import torch

    shapes = [{0: torch.export.Dim("batch", max=4096)}]
    torch.export.save(torch.export.export(torch_model(), (torch.ones(2, 3, 128, 128),), dynamic_shapes=shapes), path)
    return 0


def tensorrt_by_hand(path):
    import numpy as np

    from benchfleet_runner.engines.tensorrt.library import LOG, trt

    cuda = driver.open_driver({"driver": None, "cuda": {"cuda_graph": False}}, 0)
    stream, runtime = cuda.stream(), trt.Runtime(LOG)
    engine = runtime.deserialize_cuda_engine(Path(path).read_bytes())
    context = engine.create_execution_context()
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            context.set_input_shape(name, shape := engine.get_tensor_profile_shape(name, 0)[1])
        else:
            shape = context.get_tensor_shape(name)
        values = np.random.uniform(-1, 1, tuple(shape)).astype(np.float32).reshape(-1).view(np.uint8)
        (host := cuda.pinned(len(values)))[:] = values
        context.set_tensor_address(name, address := cuda.allocate(len(values)))
        cuda.upload(address, host, stream)
        cuda.finish(stream)

    def record():
        cuda.record(event := cuda.event(True), stream)
        return event

    def read_ms(start, end):
        cuda.synchronize(end)
        return cuda.elapsed_ms(start, end)

    try:
        return by_hand(record, lambda: context.execute_async_v3(cuda.handle(stream)), read_ms)
    finally:
        cuda.close()


def in_a_process(function, *arguments):
    done = subprocess.run(
        [sys.executable, __file__, function.__name__, *map(str, arguments)], stdout=subprocess.PIPE, check=True
    )
    return float(done.stdout.split()[-1])


def trtexec(engine, version):
    # Version 11 has other defaults.
    flags = ["--includeDataTransfers", "--noSpinWait", "--noCudaGraph"] if int(version.partition(".")[0]) >= 11 else []
    command = ["trtexec", f"--loadEngine={engine}", f"--duration={SECONDS}", *flags]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"GPU Compute Time: min.*?median = ([\d.]+)", log)[1])


def measure(client, spec, values):
    (run,) = client.run(spec, {"on": "*/cuda:0", "timing.duration": f"{SECONDS}s", **values}).runs
    if run.error:
        sys.exit(f"{run.engine}: {run.error.message}")
    print(f"{run.engine}: {run.summary.compute_ms.median:.4f} ms", file=sys.stderr)
    return run


def large_enough(client, spec_at):
    """Returns the least batch of 16, 64, 256 and so on that takes LEAST_MS, and its run."""
    for batch in (4**power for power in itertools.count(2)):
        run = measure(
            client,
            spec_at(batch),
            {"timing.duration": "200ms", "timing.cuda_graph": has_cuda_graphs(), "timing.transfers": False},
        )
        if run.summary.compute_ms.median >= LEAST_MS:
            return batch, run


def has_cuda_graphs():
    return "cuda-bindings" in driver.installed()


def compare(client, title, spec, peers):
    """Measures the spec and its peers, prints the medians, and returns whether every target was met."""
    variants = {name: {"options.driver": name} for name in driver.installed()}
    times, runs = {name: [] for name in peers}, {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, peer in peers.items():
            times[name].append(peer())
        for name, values in variants.items():
            runs[name].append(measure(client, spec, values))
    print(f"\n{title}")
    for name in peers:
        print(f"  {name:14} {statistics.median(times[name]):.4f} ms ({min(times[name]):.4f} to {max(times[name]):.4f})")
    met = True
    for name, variant_runs in runs.items():
        ours = statistics.median(run.summary.compute_ms.median for run in variant_runs)
        busy = statistics.median(run.summary.total_compute_s / run.summary.walltime_s for run in variant_runs)
        ratios = {peer: ours / statistics.median(times[peer]) for peer in peers}
        good = busy >= LEAST_BUSY and all(abs(ratio - 1) <= TOLERANCE for ratio in ratios.values())
        against = ", ".join(f"{ratio:.3f}x {peer}" for peer, ratio in ratios.items())
        warned = " ".join(sorted({warning.code for run in variant_runs for warning in run.warnings}))
        print(f"  {name:14} {ours:.4f} ms, {against}, GPU {busy:.1%} busy: {'met' if good else 'MISSED'}  {warned}")
        met &= good
    return met


def bench_torch(client, version):
    in_a_process(torch_export, "model.pt2")

    def spec_at(batch):
        return {"model": "model.pt2", "inputs": {"input": {"shape": [batch, 3, 128, 128]}}}

    batch, _ = large_enough(client, spec_at)
    peers = {"by hand": lambda: in_a_process(torch_by_hand, batch)}
    return compare(client, f"torch {version}, two convolutions at batch {batch}", spec_at(batch), peers)


def bench_tensorrt(client, version):
    Path("model.onnx").write_bytes(squeezenet.build())
    spec = {"model": "model.onnx", "engine": "tensorrt", "options": {"keep_engine": True}}
    batch, run = large_enough(client, lambda batch: {**spec, "dims": {"batch": batch}})
    subprocess.run(
        [sys.executable, "-m", "benchfleet", "export", run.id, "--format", "tensorrt-engine", "-o", "model.engine"],
        check=True,
    )
    peers = {"by hand": lambda: in_a_process(tensorrt_by_hand, "model.engine")}
    if shutil.which("trtexec") and not version.startswith("rtx"):
        peers["trtexec"] = lambda: trtexec("model.engine", version)
    return compare(client, f"TensorRT {version}, SqueezeNet at batch {batch}", {"model": "model.engine"}, peers)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["BENCHFLEET_HOME"] = f"{folder}/home"
        with benchfleet.connect(local=True) as client:
            cpu, *others = client.devices()
            gpu = next((device for device in others if device.name.endswith("/cuda:0")), None)
            benches = {"torch": bench_torch, "tensorrt": bench_tensorrt}
            if not (gpu and gpu.engines.keys() & benches):
                sys.exit("\n".join(["Neither torch nor TensorRT runs on a GPU here.", *cpu.problems, *cpu.notes]))
            print(f"{gpu.facts['gpu']}, driver {gpu.facts.get('nvidia_driver')}; medians of {ROUNDS} rounds")
            met = [bench(client, gpu.facts[name]) for name, bench in benches.items() if name in gpu.engines]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:])) if sys.argv[1:] else main()
