"""Spiking Heidelberg Digits, with the learned delays and the settings of Hammouamri et al. (2024).

    python -m snn.recipes.shd shd_train.h5 shd_test.h5 --out-dir runs/shd

docs/recipes.md lists what differs from the paper. For SSC, convert with `snn data ssc` and run `snn fit` with
`--model.arguments.classes 35`.
"""

from typing import ClassVar

from torch import Tensor
from torch.nn import functional

import snn
from snn import ms
from snn.training import AdamW, CosineSchedule, DelaySmoothing, Objective, ParameterGroup, TrainSpec

STEP = 10 * ms


class SummedSoftmax(Objective, name="summed_softmax"):
    """The paper's loss: each step votes with its softmax, and the sums of the votes are a cross-entropy's logits."""

    classifies: ClassVar[bool] = True

    def loss(self, output: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
        votes = output.softmax(-1) if mask is None else output.softmax(-1) * mask[..., None]
        return functional.cross_entropy(votes.sum(0), target, reduction="none")


def network(
    hidden: int = 256, layers: int = 2, classes: int = 20, lr: float = 1e-3, epochs: int = 150, dropout: float = 0.4
) -> snn.Bundle:
    net = snn.Network("shd", dt=STEP)
    cochlea = net.input("cochlea", shape=("time", "batch", 1, 1, 700), signal_type="spikes")
    source = snn.ops.pool(cochlea, size=(1, 5), operation="sum", name="bands")
    # The paper's membrane of 10.05 ms keeps 1 - 10 / 10.05 of its voltage from one step to the next.
    neuron = snn.Leaky(beta=0.005, reset="hard")
    weights: list[str] = []
    delays: list[str] = []
    for layer, size in enumerate([hidden] * layers + [classes]):
        is_output = layer == layers
        cells = net.population(f"layer{layer}", size=size, neuron=neuron, spiking=not is_output)
        bound = (6 / source.width) ** 0.5  # Kaiming's uniform draw
        projection = net.connect(
            source,
            cells.excitatory,
            name=f"drive{layer}",
            synapse=snn.Delta(),
            weight=snn.Uniform(-bound, bound, scaling="direct"),
            delay=snn.Learnable(snn.Uniform(0 * ms, 25 * STEP), high=25 * STEP),
            bias=not is_output,  # in place of the offset that batch normalisation learns
            dropout=dropout if layer else 0.0,
        )
        weights += projection.parameter_ids
        delays.append(f"drive{layer}.delay")
        source = cells.voltage if is_output else cells.spikes
    net.output("logits", source)
    recipe = TrainSpec(
        objectives=[SummedSoftmax(prediction="logits", target="label")],
        parameter_groups=[ParameterGroup(weights, "weights", lr), ParameterGroup(delays, "delays", 0.1 * STEP.value)],
        optimizer=AdamW(weight_decay=0),
        schedule=CosineSchedule(epochs=epochs),
        delay_smoothing=DelaySmoothing(width=12 * STEP, epochs=epochs / 4),
        surrogate=snn.ArcTan(slope=2.5),
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("shd", network)
