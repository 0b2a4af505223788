"""Small networks and inputs that several tests share."""

import torch

import snn
from snn import ms


def start(width=6, dt=1.0, signal_type="spikes"):
    net = snn.Network("net", dt=dt * ms)
    return net, net.input("x", shape=("time", "batch", width), signal_type=signal_type)


def layer(neuron=None, synapse=None, *, width=6, size=5, dt=1.0, recurrent=True, signal_type="spikes", **connect):
    """x -> h, with recurrence, and a spike count as output "y"."""
    net, x = start(width, dt, signal_type)
    synapse = synapse or snn.ExponentialCurrent()
    h = net.population("h", size=size, neuron=neuron or snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=synapse, **connect)
    if recurrent:
        net.connect(h.spikes, h.excitatory, name="h_h", synapse=synapse, delay=2 * net.dt)
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=3, name="out"))
    return net


def reference(net, **options):
    return snn.Model(snn.compile(net), backend="reference", **options)


def spikes(steps=30, batch=2, width=6, density=0.15, seed=0):
    return torch.rand(steps, batch, width, generator=torch.Generator().manual_seed(seed)) < density


def observed(model, inputs, **options):
    """Outputs and recordings, then the gradient of a fixed random mixture of them for each parameter."""
    run = model(inputs, **options)
    values = run.outputs | run.recordings | {f"count {name}": count for name, count in run.counts.items()}
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).mean() for x in values.values())
    names = list(model.bundle.graph.parameters)
    grads = torch.autograd.grad(loss, [model.parameter(name) for name in names], materialize_grads=True)
    return {k: x.detach().cpu() for k, x in values.items()} | {
        f"grad {k}": g.cpu() for k, g in zip(names, grads, strict=True)
    }


def assert_agree(actual, expected):
    """Spikes exactly; everything else to 1e-3 of its largest value."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        exact = name.endswith("spikes") or name.startswith("count")
        assert (actual[name] - want).abs().max() <= (0 if exact else 1e-3 * want.abs().max()), name
