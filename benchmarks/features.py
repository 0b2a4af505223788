"""What each feature adds to a layer's time on the CPU, and what a short call costs through each interface.

Example: python -m benchmarks.features
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch

import snn
from benchmarks.custom_neuron import CopiedLif
from benchmarks.report import figure, table
from benchmarks.timing import time_calls

STEPS, BATCH, INPUTS = 250, 64, 700


def layer(neuron: snn.Neuron | None = None, size: int = 256, **loop: Any) -> snn.Bundle:
    """Default weights. With any keyword of `connect`, the cells also reach each other."""
    net = snn.Network("layer", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", INPUTS), signal_type="spikes")
    h = net.population("h", size=size, neuron=neuron or snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta())
    if loop:
        net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), **loop)
    net.output("logits", snn.readouts.SpikeCount(source=h.spikes, classes=10, name="out"))
    return snn.compile(net)


def median_ms(function: Callable[[], Any], seconds: float = 1.0) -> float:
    for _ in range(5):
        function()
    return 1000 * statistics.median(time_calls(function, least=5, seconds=seconds))


def passes_ms(bundle: snn.Bundle, x: torch.Tensor, **options: Any) -> tuple[float, float]:
    """Training and inference."""
    model = snn.Model(bundle)

    def loss() -> torch.Tensor:
        run = model({"x": x}, **options)
        return sum(value.mean() for value in (*run.outputs.values(), *run.recordings.values()))

    training = median_ms(lambda: torch.autograd.grad(loss(), list(model.parameters())))
    with torch.no_grad():
        return training, median_ms(lambda: model({"x": x}, **options))


def short_calls(x: torch.Tensor) -> dict[str, Callable[[], Any]]:
    bundle, sample = layer(), x[:, :1].contiguous()
    model, first = snn.Model(bundle).requires_grad_(False), sample[:1]

    def stepping(model: snn.Model) -> Callable[[], None]:
        state = None

        def advance() -> None:
            nonlocal state
            state = model({"x": first}, state).state

        return advance

    return {
        "`Model`, one step with its state": stepping(model),
        "The same, with a custom neuron": stepping(snn.Model(layer(CopiedLif())).requires_grad_(False)),
        "`Model`": lambda: model({"x": sample}),
        "`simulate`, on a bundle that it has run": lambda: snn.simulate(
            snn.ExecutionSpec(bundle=bundle, inputs={"x": sample})
        ),
        "`compile` and `simulate`": lambda: snn.simulate(snn.ExecutionSpec(bundle=layer(), inputs={"x": sample})),
    }


def main() -> None:
    x = torch.rand(STEPS, BATCH, INPUTS, generator=torch.Generator().manual_seed(0)) < 0.025
    cases = {
        "None": (layer(), {}),
        "Membrane noise": (layer(snn.LIF(noise_mv=1.0)), {}),
        "`DropSpikes`": (layer(), {"interventions": [snn.DropSpikes("h", 0.1)]}),
        "Recorded spikes": (layer(), {"record": "h.spikes"}),
        "`AdEx` cells": (layer(snn.AdEx()), {}),
    }
    cases |= {f"1,000 recurrent cells, `p={p}`": (layer(size=1000, p=p), {}) for p in (None, 0.2, 0.05)}
    rows = [[name, *map(figure, passes_ms(bundle, x, **options))] for name, (bundle, options) in cases.items()]
    print(f"{INPUTS} -> 256 -> 10, T {STEPS}, B {BATCH}, 2.5% input, on {torch.get_num_threads()} threads\n")
    print(table(["Feature", "Training, ms", "Inference, ms"], rows), end="\n\n")
    print(table(["One sample through", "ms"], [[k, figure(median_ms(f))] for k, f in short_calls(x).items()]))


if __name__ == "__main__":
    main()
