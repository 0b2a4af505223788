"""MNIST as Poisson spike trains, classified by one layer of LIF cells.

python -m snn.recipes.mnist MNIST_FOLDER_OR_CSV --out-dir runs/mnist
"""

import snn
from snn.training import AdamW, CosineSchedule, CrossEntropy, ParameterGroup, TrainSpec


def network(hidden: int = 512, lr: float = 0.08, readout_lr: float = 2e-3, epochs: int = 30) -> snn.Bundle:
    net = snn.Network("mnist", dt=1 * snn.ms)
    pixels = net.input("pixels", shape=("time", "batch", 784), signal_type="spikes")
    cells = net.population("hidden", size=hidden, neuron=snn.LIF(tau_mem=20 * snn.ms))
    drive = net.connect(pixels, cells.excitatory, name="drive", synapse=snn.Delta())
    logits = snn.readouts.SpikeCount(source=cells.spikes, classes=10, name="classifier")
    net.output("logits", logits)
    net.expose(cells.spikes)
    recipe = TrainSpec(
        objectives=[CrossEntropy(prediction=logits, target="label")],
        parameter_groups=[
            ParameterGroup(drive.parameter_ids, "input", lr=lr),  # these weights are in mV
            ParameterGroup(logits.parameters, "readout", lr=readout_lr),
        ],
        optimizer=AdamW(weight_decay=0.01),
        schedule=CosineSchedule(epochs=epochs),
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("mnist", network)
