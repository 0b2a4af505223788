"""Each feature of a graph through each interface that users call, at a small and a large size.

    python -m benchmarks.interfaces [--only simulation|training] [--no-commands]

A circuit runs for one simulated second through `Model`, `simulate` and `snn sim`. The last two also build the model,
and the command starts Python and writes its folder. A classifier trains for an epoch as bare passes and through
Lightning, and for three epochs through `snn fit`. The first row of each table has none of the features.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import snn
from benchmarks.lightning_epoch import Stopwatch, mnist_like
from benchmarks.report import figure
from snn import Hz, ms, mV, nA
from snn.recipes import mnist
from snn.training import AdamW, CrossEntropy, SnapshotFolder, SpikingModule, Trainer, TrainSpec

CIRCUIT_SIZES, LAYER_SIZES = (700, 30_000), (72, 1152)
LEARNED = snn.Learnable(snn.Uniform(1 * ms, 20 * ms), high=20 * ms)


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def warm_seconds(function: Callable[[], Any]) -> float:
    """The second call's, since the first may compile."""
    function()
    return seconds(function)


def command_seconds(*arguments: object) -> float:
    """The calls before it have filled the kernel cache."""
    command = [sys.executable, "-m", "snn", *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def circuit(size: int, rate: Any = 9 * Hz, **excitation: Any) -> snn.Network:
    """Sparse E and I cells under a Poisson background. The keywords are those of the excitatory projection."""
    net = snn.Network("circuit", dt=0.1 * ms)
    cells = net.population("cells", size=size, neuron=snn.LIF(refractory=2 * ms))
    e, i, wiring = cells[: size * 4 // 5], cells[size * 4 // 5 :], {"synapse": snn.Delta(), "delay": 1 * ms}
    net.poisson(cells.excitatory, name="drive", sources=400, rate=rate, weight=0.2 * mV, synapse=snn.Delta())
    net.connect(i.spikes, cells.inhibitory, name="i", connectivity=snn.FixedIndegree(30), weight=1 * mV, **wiring)
    wiring |= excitation
    net.connect(e.spikes, cells.excitatory, name="e", connectivity=snn.FixedIndegree(120), weight=0.1 * mV, **wiring)
    return net


def circuits(size: int) -> Iterator[tuple[str, snn.Network]]:
    yield "Sparse, between slices", circuit(size)
    yield "A delay for each connection", circuit(size, delay=snn.Uniform(1 * ms, 3 * ms))
    net = circuit(size)
    net.inject(
        net.populations["cells"][::3], snn.Sinusoid(np.linspace(0, 0.1, len(range(0, size, 3))) * nA, 8 * Hz), name="in"
    )
    net.expose(net.populations["cells"][:5].voltage)
    yield "A stimulus, and five voltages", net
    yield "A varying background", circuit(size, snn.Sinusoid(2 * Hz, 8 * Hz, offset=9 * Hz))
    yield "Short-term plasticity", circuit(size, short_term=snn.TsodyksMarkram(tau_fac=100 * ms))
    rule = snn.STDP(a_plus=0.001 * mV, a_minus=0.001 * mV, w_max=0.2 * mV)
    yield "STDP", circuit(size, plasticity=rule)
    yield "STDP, a delay for each connection", circuit(size, plasticity=rule, delay=snn.Uniform(1 * ms, 3 * ms))


def simulation_times(net: snn.Network, folder: Path, commands: bool) -> list[float]:
    bundle = snn.compile(net)
    model, spec = (
        snn.Model(bundle),
        snn.ExecutionSpec(bundle=bundle, spike_times=["cells"], options={"duration_ms": 1000}),
    )
    with torch.no_grad():
        times = [warm_seconds(lambda: model({}, steps=10_000, spike_times=["cells"], seed=0))]
    times.append(warm_seconds(lambda: snn.simulate(spec)))
    flags = "--t-ms", 1000, "--spike-times", "cells", "--out-dir", folder / "run"
    return times + [
        command_seconds("sim", "--bundle", bundle.write(folder / "bundle"), *flags) for _ in range(commands)
    ]


def classifier(
    shape: tuple[int, ...], loop: dict[str, Any] | None = None, readout: Any = snn.readouts.SpikeCount, **keywords: Any
) -> snn.Bundle:
    """One layer on 28 x 28 pixels. The keywords are those of its input, and `loop` those of any recurrence."""
    net = snn.Network("classifier", dt=1 * ms)
    x = net.input("pixels", shape=("time", "batch", 1, 28, 28), signal_type="spikes")
    h = net.population("h", shape=shape, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), **keywords)
    if loop:
        net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), **loop)
    source = snn.ops.pool(h.spikes, size=2, operation="max", name="pooled") if len(shape) > 1 else h.spikes
    objective = CrossEntropy(
        prediction=net.output("logits", readout(source=source, classes=10, name="out")), target="label"
    )
    return snn.compile(net, training=TrainSpec(objectives=[objective], optimizer=AdamW(lr=1e-4)))


def classifiers(size: int) -> Iterator[tuple[str, snn.Bundle]]:
    yield "Dense", classifier((size,))
    yield "Dropout", classifier((size,), dropout=0.3)
    yield "`MaxVoltage`", classifier((size,), readout=snn.readouts.MaxVoltage)
    yield "Learned short-term plasticity", classifier((size,), short_term=snn.TsodyksMarkram(U=snn.Learnable(0.5)))
    yield "A sparse loop", classifier((size,), {"connectivity": snn.FixedIndegree(30)})
    yield "Learned delays", classifier((size,), delay=LEARNED)
    yield (
        "A sparse loop with learned delays",
        classifier((size,), {"connectivity": snn.FixedIndegree(30), "delay": LEARNED}),
    )
    yield "A convolution and a pool", classifier((size // 36, 24, 24), connectivity=snn.Conv2d(5))


def training_times(bundle: snn.Bundle, folder: Path, commands: bool) -> list[float]:
    snn.write_snapshot(folder / "train.npz", **mnist_like(480))
    settings = yaml.safe_load(Path(mnist.__file__).with_suffix(".yaml").read_text())["data"]
    settings |= {"folder": str(folder), "batch_size": 48, "duration_ms": 60}
    data = SnapshotFolder(**settings)
    watch = Stopwatch(data)
    trainer = Trainer(folder / "run", callbacks=[watch], max_epochs=3, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(SpikingModule(bundle), datamodule=data)
    options = {"out_dir": str(folder / "fit"), "max_epochs": 3, "accelerator": "cpu"}
    config = {"model": {"bundle": str(bundle.write(folder / "bundle"))}, "data": settings, "trainer": options}
    (folder / "fit.yaml").write_text(yaml.safe_dump(config))
    times = [statistics.median(watch.bare[1:]), statistics.median(watch.epochs[1:])]
    return times + [command_seconds("fit", "--config", folder / "fit.yaml") for _ in range(commands)]


TABLES: dict[str, Any] = {
    "simulation": (circuits, CIRCUIT_SIZES, simulation_times, ["`Model`", "`simulate`", "`snn sim`"]),
    "training": (classifiers, LAYER_SIZES, training_times, ["Bare passes", "Lightning epoch", "`snn fit`"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=TABLES)
    parser.add_argument("--no-commands", action="store_true", help="leave out the command line, which takes longest")
    args = parser.parse_args()
    for name in [args.only] if args.only else TABLES:
        cases, sizes, measure, columns = TABLES[name]
        columns = columns[:2] if args.no_commands else columns
        print(f"\n| Seconds, small / large | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
        for pair in zip(*map(cases, sizes), strict=True):
            times = []
            for _, case in pair:
                with tempfile.TemporaryDirectory() as folder:
                    times.append(measure(case, Path(folder), not args.no_commands))
            cells = (" / ".join(map(figure, both)) for both in zip(*times, strict=True))
            print(f"| {pair[0][0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
