"""Random circuits as a researcher might declare them, and the chips that their GPU kernels must fit."""

import random

import torch

import snn
from snn import ms
from snn.kernels import Link, Poisson, Program
from tests.kernels.programs import fill, lif
from tests.kernels.sparse_programs import random_sparse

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


def sparse_circuit(sizes, steps, batch, *, fan_out, delay=1, spread=0, seed=0):
    """A cortical circuit: every group reaches every group, through two drives a group, and Poisson counts excite it."""
    rng, groups, links = random.Random(seed), {f"g{i}": lif(f"g{i}", size) for i, size in enumerate(sizes)}, {}
    for j, (target, cells) in enumerate(zip(groups, sizes, strict=True)):
        links[f"noise {target}"] = Link("keys", target, kind=Poisson(1.5, j), drive=f"0 {target}")
        for i, (source, sources) in enumerate(zip(groups, sizes, strict=True)):
            kind = random_sparse(rng.getrandbits(32), sources, cells, sources * fan_out, spread)
            links[f"{source} {target}"] = Link(f"{source}.s", target, delay, kind, f"{i % 2} {target}")
    case = fill(Program({"keys": 8}, groups, links, tuple(f"{name}.s" for name in groups)), steps, batch, seed)
    generator = torch.Generator().manual_seed(seed)
    case.inputs["keys"] = torch.randint(256, (steps, batch, 8), dtype=torch.uint8, generator=generator)
    for name, weight in case.weights.items():  # on a binary grid, so that sums are exact
        least, most = (12, 20) if name.startswith("noise") else (-4, 3)
        case.weights[name] = torch.randint(least, most + 1, weight.shape, generator=generator) / 64
    return case


def random_sparse_circuit(seed):
    """Up to four groups with sparse links of any width, index type and spread, beside dense and Poisson ones."""
    rng = random.Random(seed)
    groups = {name: lif(name, random_size(rng, rng.choice([100, 3000, 200_000]))) for name in "abcd"[: 1 + seed % 4]}
    inputs = {"x": random_size(rng, 100_000), "keys": 8}
    widths = inputs | {f"{name}.{signal}": group.size for name, group in groups.items() for signal in "sv"}
    wiring = [("x", "a", 0)]
    for source in groups:
        for target in (target for target in groups if ord(target) - ord(source) == 1 or rng.random() < 0.6):
            delay = rng.choice([0, 1, 3] if source < target else [1, 1, 15])
            wiring.append((f"{source}.{rng.choice('ssssv')}", target, delay))
    links = {"noise": Link("keys", "a", kind=Poisson(10 ** rng.uniform(-3, 6), seed), drive=rng.choice([None, "in a"]))}
    for source, target, delay in wiring:
        sources, cells, drive = widths[source], groups[target].size, rng.choice([None, f"in {target}"])
        count, spread = (
            min(sources * random_size(rng, 2000), 100_000),
            rng.choice([0, 0, 20, 300 if cells < 3000 else 3]),
        )
        kind = random_sparse(seed, sources, cells, count, spread if sources < 3000 else min(spread, 3))
        dense = sources * cells < 10**7 and rng.random() < 0.2
        links[f"{source} {target}"] = Link(source, target, delay, drive=drive, **({} if dense else {"kind": kind}))
    case = fill(Program(inputs, groups, links, (f"{[*groups][-1]}.s",)), 2, rng.choice([1, 4, 5, 32]), seed)
    case.history = {}
    return case
