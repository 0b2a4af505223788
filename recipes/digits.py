"""scikit-learn's digits, classified by a conductance-based excitatory-inhibitory (PING) circuit.

    python -m snn.recipes.digits --out-dir runs/digits

The E-I loop is frozen, so the circuit keeps its rhythm; its input and the readout learn.
"""

import snn
from snn.training import AdamW, CosineSchedule, CrossEntropy, ParameterGroup, TrainSpec


def network(n_e: int = 128, n_i: int = 32, lr: float = 2e-4, readout_lr: float = 2e-3, epochs: int = 40) -> snn.Bundle:
    net = snn.Network("digits", dt=1 * snn.ms)
    pixels = net.input("pixels", shape=("time", "batch", 64), signal_type="spikes")
    # Sparse input weights make the cells differ; mild inhibition lets many of them fire in each cycle.
    w_in, w_ie = snn.LowerClampedNormal(0.2, 0.1, initial_zero_fraction=0.85), snn.Normal(0.5, 0.05)
    cell = snn.components.ping(
        net, name="cell", n_e=n_e, n_i=n_i, source=pixels, w_in=w_in, w_ie=w_ie, voltage_grad_dampen=1
    )
    logits = snn.readouts.SpikeCount(source=cell.E.spikes, classes=10, name="classifier")
    net.output("logits", logits)
    net.expose(cell.E.spikes, name="excitatory")
    net.expose(cell.I.spikes, name="inhibitory")
    recipe = TrainSpec(
        objectives=[CrossEntropy(prediction=logits, target="label")],
        parameter_groups=[
            ParameterGroup(["cell_input.weight"], "input", lr=lr),
            ParameterGroup(logits.parameters, "readout", lr=readout_lr),
            ParameterGroup(["cell_E_to_I.weight", "cell_I_to_E.weight"], "loop", lr=0, frozen=True),
        ],
        optimizer=AdamW(weight_decay=1e-4),
        schedule=CosineSchedule(epochs=epochs),
        gradient_clip=1.0,
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("digits", network)
