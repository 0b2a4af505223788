"""Networks with every kind of connection, for the tests of export, transforms and streams."""

import torch
from torch import nn

import snn
from snn import ms
from snn.nn import Neurons, OverTime, Recurrent


def mixed(seed=0, **options):
    """Masked, sparse, delayed and learned connections, with bounds, a learned start and a masked readout."""
    net = snn.Network("mixed", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 6), signal_type="spikes")
    valid = net.input("valid", shape=("time", "batch"), signal_type="mask")
    a = net.population("a", size=8, neuron=snn.LIF(resting_mv=snn.Learnable(-62.0)))
    b = net.population("b", size=7, neuron=snn.Leaky(beta=0.8))
    delta, draw = snn.Delta(), snn.Uniform(0.1, 0.9, scaling="direct")
    strong = snn.Uniform(2 * snn.mV, 9 * snn.mV)
    net.connect(
        x, a.excitatory, name="x_a", synapse=delta, weight=strong, p=0.7, seed=seed, constraint=snn.NonNegative()
    )
    sparse = {"connectivity": snn.FixedIndegree(3), "delay": snn.Uniform(1 * ms, 3 * ms), "seed": seed}
    net.connect(a.spikes, b.excitatory, name="a_b", synapse=delta, weight=draw, **sparse)
    late = snn.Learnable(1.5 * ms, low=1 * ms, high=3 * ms)
    net.connect(b.spikes, b.inhibitory, name="b_b", synapse=delta, weight=0.1, delay=late)
    net.output("rate", snn.readouts.SpikeRate(source=b.spikes, classes=3, name="rate", mask=valid))
    net.output("last", snn.readouts.FinalVoltage(source=b.spikes, classes=2, name="last"))
    net.expose(b.spikes, name="cells")
    return snn.Model(snn.compile(net), **options)


def mixed_inputs(seed=0, steps=6, batch=3):
    generator = torch.Generator().manual_seed(seed)
    valid = torch.ones(steps, batch)
    valid[-1 - seed % 2 :, 0] = 0
    return {"x": (torch.rand(steps, batch, 6, generator=generator) < 0.6).float(), "valid": valid}


def stack(backend="auto"):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            OverTime(nn.Conv2d(2, 8, 3), nn.MaxPool2d(2)),
            Neurons(snn.Leaky(beta=snn.Learnable(0.9)), 8, backend=backend),
            nn.Flatten(2),
            nn.Linear(32, 6),
            Recurrent(6, snn.Leaky(beta=0.9, threshold=0.3), backend=backend),
        )


def frames(seed=0, steps=5, batch=2):
    return 2 * torch.rand(steps, batch, 2, 6, 6, generator=torch.Generator().manual_seed(seed))
