"""The words of a trtexec log that reading and writing must agree on."""

PHASES = {
    "Latency": "latency_ms",
    "End-to-End Host Latency": "end_to_end_ms",
    "Enqueue Time": "enqueue_ms",
    "H2D Latency": "h2d_ms",
    "GPU Compute Time": "compute_ms",
    "D2H Latency": "d2h_ms",
}
SWITCHES = {"Data transfers": "transfers", "Spin-wait": "spin_wait", "CUDA Graph": "cuda_graph"}
# Conditions, each with the unit that follows it.
DEVICE = {
    "Selected Device": ("gpu", ""),
    "Selected Device UUID": ("gpu_uuid", ""),
    "Compute Capability": ("compute_capability", ""),
    "SMs": ("multiprocessors", ""),
    "Device Global Memory": ("gpu_memory_mib", " MiB"),
}
METRICS = {"Engine built in": "build_s", "Engine deserialized in": "load_s", "Engine loaded in": "load_s"}
OTHER_ENGINE = "Measured with"  # our own line, for a run that was not TensorRT's
