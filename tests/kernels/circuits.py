"""Random circuits as a researcher might declare them, and the chips that their GPU kernels must fit."""

import random

import snn
from snn import ms

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
"""The shared memory that one program may use, by compute capability."""

_POPULATIONS = (2, 1, 3, 2, 4, 1, 2, 3, 2, 5)
"""How many each circuit has, in turn. Five take about ten times as long to compile as two."""

_CELLS = (
    (snn.LIF(), snn.Delta()),
    (snn.LIF(refractory=2 * ms), snn.ExponentialCurrent()),
    (snn.COBA_LIF(), snn.AMPA()),
    (snn.ALIF(tau_mem=snn.Learnable(20 * ms)), snn.Delta()),
    (snn.Izhikevich(), snn.ExponentialCurrent()),
)


def random_size(rng, largest):
    """From 1 to `largest`, evenly on a logarithmic scale over the top two decades, and often a round number."""
    size = largest * 0.01 ** rng.random()
    return max(1, rng.choice([round(size), round(size), 16 * round(size / 16), 1 << int(size).bit_length() >> 1]))


def random_circuit(seed, largest=None):
    """One to five populations wired anyhow, with delays, same-step projections, and now and then a voltage source."""
    rng = random.Random(seed)
    largest, density = largest or rng.choice([100, 400, 3000]), rng.choice([0.3, 0.6, 1.0])
    net = snn.Network("random", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 70), signal_type=rng.choice(["spikes", "spikes", "continuous"]))
    models = [rng.choice(_CELLS) for _ in range(_POPULATIONS[seed % len(_POPULATIONS)])]
    cells = [net.population(f"p{i}", size=random_size(rng, largest), neuron=m[0]) for i, m in enumerate(models)]
    net.connect(x, cells[0].excitatory, name="in", synapse=models[0][1])
    for i, source in enumerate(cells):
        for j, target in enumerate(cells):
            if j == i + 1 or rng.random() < density:
                net.connect(
                    source.voltage if rng.random() < 0.05 else source.spikes,
                    target.inhibitory if i % 2 else target.excitatory,
                    name=f"p{i}_p{j}",
                    synapse=models[j][1],
                    delay=rng.choice([0, 1, 3] if i < j else [1, 1, 4]) * ms,
                )
    net.output("y", snn.readouts.SpikeCount(source=cells[-1].spikes, classes=3, name="out"))
    return net
