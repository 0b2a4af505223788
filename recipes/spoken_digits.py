"""Spoken digits, classified from their spectrograms by two layers of leaky cells, with a learned delay per connection.

python -m snn.recipes.spoken_digits spoken_digits.zip --out-dir runs/spoken_digits
"""

from collections.abc import Sequence

import snn
from snn import ms
from snn.training import AdamW, CrossEntropy, OneCycleSchedule, ParameterGroup, TrainSpec
from snn.training.convert.audio import BANDS, FRAME_MS


def network(
    hidden: Sequence[int] = (128, 128),
    longest_delay_ms: float = 120,
    learn_delays: bool = True,
    dropout: float = 0.1,
    lr: float = 0.01,
    epochs: int = 50,
) -> snn.Bundle:
    net = snn.Network("spoken_digits", dt=FRAME_MS * ms)
    source = net.input("sound", shape=("time", "batch", BANDS), signal_type="continuous")
    valid = net.input("valid", shape=("time", "batch"), signal_type="mask")
    longest = longest_delay_ms * ms
    weights: list[str] = []
    delays: list[str] = []
    for layer, size in enumerate(hidden, 1):
        cells = net.population(f"layer{layer}", size=size, neuron=snn.Leaky(beta=0.5, reset="subtract"))
        gain = 0.5 if layer == 1 else 1.0  # The spectrogram is dense, and drives cells harder than sparse spikes do.
        projection = net.connect(
            source,
            cells.excitatory,
            name=f"drive{layer}",
            synapse=snn.Delta(),
            weight=snn.Normal(0.0, gain * source.width**-0.5, scaling="direct"),
            delay=snn.Learnable(snn.Uniform(0 * ms, longest), high=longest),
            bias=True,
            dropout=dropout,
        )
        weights += projection.parameter_ids
        delays.append(f"drive{layer}.delay")
        source = cells.spikes
    logits = snn.readouts.SpikeRate(source=source, classes=10, name="classifier", mask=valid)
    net.output("logits", logits)
    recipe = TrainSpec(
        objectives=[CrossEntropy(prediction=logits, target="label", label_smoothing=0.1)],
        parameter_groups=[
            ParameterGroup(weights, "weights", lr),
            ParameterGroup(logits.parameters, "classifier", lr / 10),  # It reads rates in Hz, which are large numbers.
            ParameterGroup(delays, "delays", 0.3 * FRAME_MS if learn_delays else 0, frozen=not learn_delays),
        ],
        optimizer=AdamW(weight_decay=0.3),
        schedule=OneCycleSchedule(epochs=epochs, rise=0.15),
        surrogate=snn.ArcTan(),
        epochs=epochs,
    )
    return snn.compile(net, training=recipe)


if __name__ == "__main__":
    from snn.recipes.runner import main

    main("spoken_digits", network)
