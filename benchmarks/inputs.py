"""Start-up time, memory and throughput of the input routes: `python -m benchmarks.inputs`. Linux only.

Each measurement has a fresh process. Features are generated with MNIST's shape and share of inked pixels.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import snn
from benchmarks.timing import time_calls

WIDTH = 784


def network(dt_ms: float) -> "snn.Bundle":
    net = snn.Network("inputs", dt=dt_ms * snn.ms)
    x = net.input("x", shape=("time", "batch", WIDTH), signal_type="spikes")
    h = net.population("h", size=256, neuron=snn.CUBA_LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta())
    net.output("logits", snn.readouts.SpikeCount(source=h.spikes, classes=10, name="count"))
    return snn.compile(net)


def opened(path: Path, bundle: "snn.Bundle", encoder: "snn.DatasetEncoder") -> "snn.Snapshot":
    return snn.open_snapshot(bundle.graph, snn.DatasetSnapshotBinding(path, "x", "generated", "train", encoder))


def best(action: Callable[[], object], repeats: int = 5) -> float:
    return min(time_calls(action, least=repeats))


def peak_mb() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def write_images(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    features = np.sqrt(rng.random((count, WIDTH), np.float32))
    features *= rng.random(features.shape, np.float32) < 0.19
    snn.write_snapshot(path, features=features, labels=np.arange(count) % 10)


def start_up(path: Path) -> str:
    bundle, encoder = network(0.1), snn.DatasetEncoder("rate_poisson", 200, 100)
    start = time.perf_counter()
    snapshot = opened(path, bundle, encoder)
    snapshot.batch(range(64)).inputs["x"].read(0, 2000, "cpu")
    first = time.perf_counter() - start
    for i in range(0, 1280, 64):
        snapshot.batch(range(i, i + 64)).inputs["x"].read(0, 2000, "cpu")
    beyond = peak_mb() - path.stat().st_size / 1e6
    size = f"{len(snapshot):,} x {WIDTH} at 2,000 steps"
    return f"{size}: first batch in {first:.2f} s; peak {beyond:.0f} MB beyond the file"


def encoding(path: Path, dt_ms: float, steps: int) -> str:
    snapshot = opened(path, network(dt_ms), snn.DatasetEncoder("rate_poisson", steps * dt_ms, 100))
    seconds = best(lambda: snapshot.batch(range(64)).to("cpu"), 50) / (64 * steps)
    cost = f"{seconds / WIDTH * 1e9:.3f} ns a cell, {seconds * 1e6:.3f} us a sample-step"
    return f"rate encoding at 100 Hz, dt {dt_ms} ms, {steps} steps: {cost}"


def binning(path: Path, count: int) -> str:
    rng, samples = np.random.default_rng(0), count // 5000
    snn.write_snapshot(
        path,
        event_sample=rng.integers(0, samples, count, np.int32),
        event_time_ms=rng.random(count, np.float32) * 249,
        event_channel=rng.integers(0, WIDTH, count, np.int16),
        labels=np.arange(samples) % 10,
    )
    bundle, encoder = network(1), snn.DatasetEncoder("event_bin", 250)
    snapshot = opened(path, bundle, encoder)
    opening = best(lambda: opened(path, bundle, encoder), 3)
    batches = np.array_split(np.arange(samples), max(1, samples // 64))
    epoch = best(lambda: all(snapshot.batch(positions).to("cpu") for positions in batches), 3)
    return (
        f"{count:,} unsorted events: read, hashed, checked and binned in {opening:.3f} s "
        f"({count / opening / 1e6:.0f} M/s); an epoch of batches in {epoch:.3f} s ({count / epoch / 1e6:.0f} M/s)"
    )


def simulation(steps: int) -> str:
    bundle = network(0.1)

    def run(steps: int) -> None:
        poisson = [snn.PoissonInputBinding("x", steps, 8, (25.0,), 0)]
        snn.simulate(snn.ExecutionSpec(bundle=bundle, poisson_bindings=poisson, recording="none", device="cpu"))

    run(1)
    return f"simulating 8 x {steps:,} steps unrecorded: {best(lambda: run(steps), 1):.2f} s; peak {peak_mb():.0f} MB"


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        small, large, events = (Path(folder, f"{name}.npz") for name in ("small", "large", "events"))
        write_images(small, 6_000)
        write_images(large, 60_000)
        jobs = [(encoding, small, 1.0, 100), (encoding, small, 0.1, 200), (start_up, small), (start_up, large)]
        jobs += [(binning, events, 10**6), (binning, events, 10**7), (simulation, 10_000), (simulation, 100_000)]
        for job in jobs:
            print(pool.submit(*job).result(), flush=True)


if __name__ == "__main__":
    main()
