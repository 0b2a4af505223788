"""Sparse circuits, learnable delays and convolutions through each interface that users call.

    python -m benchmarks.interfaces

Circuits run for one simulated second through `Model`, `simulate` and `snn sim`. The last two also build the model, and
the command starts Python and writes its folder. Training compares a Lightning epoch with its bare passes.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

import snn
from benchmarks.lightning_epoch import Stopwatch, mnist_like
from snn import ms
from snn.recipes import brunel, microcircuit, mnist
from snn.training import AdamW, CrossEntropy, SnapshotFolder, SpikingModule, Trainer, TrainSpec


def seconds(function: Callable[[], Any]) -> float:
    """The second call's, since the first may compile."""
    function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def simulation_row(name: str, net: snn.Network, folder: Path) -> str:
    bundle, cells = snn.compile(net), list(net.populations)
    command = [sys.executable, "-m", "snn", "sim", "--bundle", str(bundle.write(folder / "bundle")), "--t-ms", "1000"]
    command += ["--spike-times", *cells, "--out-dir", str(folder / "run"), "--overwrite"]
    model, spec = snn.Model(bundle), snn.ExecutionSpec(bundle=bundle, spike_times=cells, options={"duration_ms": 1000})
    calls = (
        torch.no_grad()(lambda: model({}, steps=10_000, spike_times=cells)),
        lambda: snn.simulate(spec),
        lambda: subprocess.run(command, check=True, capture_output=True),
    )
    return f"| {name} | {' | '.join(f'{seconds(call):.2f}' for call in calls)} |"


def classifier(shape: tuple[int, ...], recurrent: bool = False, **keywords: Any) -> snn.Bundle:
    """One layer of that shape on 28 x 28 pixels. The keywords are those of its loop, or else of its input."""
    net = snn.Network("classifier", dt=1 * ms)
    x = net.input("pixels", shape=("time", "batch", 1, 28, 28), signal_type="spikes")
    h = net.population("h", shape=shape, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), **({} if recurrent else keywords))
    if recurrent:
        net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), **keywords)
    logits = net.output("logits", snn.readouts.SpikeCount(source=h.spikes, classes=10, name="out"))
    objective = CrossEntropy(prediction=logits, target="label")
    return snn.compile(net, training=TrainSpec(objectives=[objective], optimizer=AdamW(lr=1e-4)))


def training_row(name: str, bundle: snn.Bundle, folder: Path) -> str:
    snn.write_snapshot(folder / "train.npz", **mnist_like(512))
    settings = yaml.safe_load(Path(mnist.__file__).with_suffix(".yaml").read_text())["data"]
    data = SnapshotFolder(**settings | {"folder": str(folder), "batch_size": 32})
    watch = Stopwatch(data)
    trainer = Trainer(folder / "run", callbacks=[watch], max_epochs=3, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(SpikingModule(bundle), datamodule=data)
    bare, epoch = statistics.median(watch.bare[1:]), statistics.median(watch.epochs[1:])
    return f"| {name} | {bare:.2f} | {epoch:.2f} | {epoch / bare:.2f} |"


def main() -> None:
    def show(row: Callable[[str, Any, Path], str], cases: dict[str, Any]) -> None:
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                print(row(name, case, Path(folder)), flush=True)

    print("| One simulated second of | `Model`, s | `simulate`, s | `snn sim`, s |\n|---|---|---|---|")
    circuits = {"Brunel's slow regime": brunel.network(4.5, 0.9), "The microcircuit": microcircuit.network()}
    show(simulation_row, circuits)
    print("\n| 512 samples of 100 steps, at batch 32 | Bare, s | Epoch, s | Ratio |\n|---|---|---|---|")
    delay = snn.Learnable(snn.Uniform(1 * ms, 20 * ms), high=20 * ms)
    networks = {
        "8 channels of 5 x 5 convolutions": classifier((8, 24, 24), connectivity=snn.Conv2d(5)),
        "128 cells, learned delays from the input": classifier((128,), delay=delay),
        "128 recurrent cells, learned delays in the loop": classifier((128,), True, delay=delay),
        "2,000 recurrent cells of 50 inputs": classifier((2000,), True, connectivity=snn.FixedIndegree(50)),
    }
    show(training_row, networks)


if __name__ == "__main__":
    main()
