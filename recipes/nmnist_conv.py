"""N-MNIST, classified by two convolutional layers of leaky cells, each followed by mean pooling.

python -m snn.recipes.nmnist_conv Train.zip Test.zip --out-dir runs/nmnist_conv
"""

from collections.abc import Sequence

import snn
from snn.training import AdamW, CosineSchedule, CrossEntropy, TrainSpec

KERNEL = 5


def network(channels: Sequence[int] = (16, 32), lr: float = 5e-3, epochs: int = 30) -> snn.Bundle:
    net = snn.Network("nmnist_conv", dt=20 * snn.ms)
    source = net.input("events", shape=("time", "batch", 2, 34, 34), signal_type="spikes")
    for layer, count in enumerate(channels, 1):
        side, fan_in = source.cell_shape[1] - KERNEL + 1, source.cell_shape[0] * KERNEL**2
        maps = net.population(f"maps{layer}", shape=(count, side, side), neuron=snn.Leaky(beta=0.5))
        net.connect(
            source,
            maps.excitatory,
            name=f"conv{layer}",
            synapse=snn.Delta(),
            connectivity=snn.Conv2d(KERNEL),
            weight=snn.Normal(0.0, fan_in**-0.5, scaling="direct"),  # smaller than the default, and it validates better
        )
        source = snn.ops.pool(maps.spikes, size=2, operation="mean", name=f"pooled{layer}")
    logits = snn.readouts.SpikeCount(source=source, classes=10, name="classifier")
    net.output("logits", logits)
    recipe = TrainSpec(
        objectives=[CrossEntropy(prediction=logits, target="label")],
        optimizer=AdamW(lr=lr, weight_decay=0.5),
        schedule=CosineSchedule(epochs=epochs),
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("nmnist_conv", network)
