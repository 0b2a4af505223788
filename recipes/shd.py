"""Spiking Heidelberg Digits, classified by two recurrent layers of adaptive LIF cells with learnable constants.

    python -m snn.recipes.shd shd_train.h5 shd_test.h5 --out-dir runs/shd

For SSC, convert with `snn data ssc` and run `snn fit` with `--model.arguments.classes 35`.
"""

import numpy as np

import snn
from snn import Learnable, ms
from snn.training import AdamW, CosineSchedule, CrossEntropy, SpikeBudgetPenalty, TrainSpec


def network(hidden: int = 128, layers: int = 2, classes: int = 20, lr: float = 0.01, epochs: int = 50) -> snn.Bundle:
    net = snn.Network("shd", dt=4 * ms)
    source = net.input("cochlea", shape=("time", "batch", 700), signal_type="spikes")
    draw = np.random.default_rng(0).uniform
    spikes = []
    for layer in range(layers):
        neuron = snn.AdLIF(
            tau_mem=Learnable(draw(10, 25, hidden) * ms, low=5 * ms, high=25 * ms),
            tau_adapt=Learnable(draw(60, 300, hidden) * ms, low=60 * ms, high=300 * ms),
            coupling_us=Learnable(draw(0, 0.5, hidden), low=0.0, high=2.0),
            increment_na=Learnable(draw(0, 0.2, hidden), low=0.0, high=2.0),
        )
        cells = net.population(f"layer{layer}", size=hidden, neuron=neuron)
        net.connect(source, cells.excitatory, name=f"drive{layer}", synapse=snn.Delta())
        net.connect(cells.spikes, cells.excitatory, name=f"loop{layer}", synapse=snn.Delta())
        net.expose(source := cells.spikes)
        spikes.append(source)
    logits = snn.readouts.SpikeCount(source=source, classes=classes, name="classifier")
    net.output("logits", logits)
    recipe = TrainSpec(
        objectives=[CrossEntropy(prediction=logits, target="label")],
        regularizers=[SpikeBudgetPenalty(signals=spikes, ceiling_hz=30, strength=1e-3)],
        optimizer=AdamW(lr=lr),
        schedule=CosineSchedule(epochs=epochs, warmup_epochs=1),
        gradient_clip=1.5,
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("shd", network)
