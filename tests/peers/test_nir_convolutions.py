"""Convolutional networks pass to and from SpikingJelly and snnTorch through NIR, with the same spikes."""

import pytest
import torch
from torch import nn

import snn

nir = pytest.importorskip("nir")
pytest.importorskip("nirtorch")

FRAMES = (torch.rand(40, 3, 2, 10, 10, generator=torch.Generator().manual_seed(1)) < 0.3).float()


def assert_same_spikes(net, step):
    with torch.no_grad():
        theirs = torch.stack([step(frame) for frame in FRAMES])
        model = snn.Model(snn.compile(net), backend="reference")
        (name,), (output,) = model.bundle.graph.inputs, model.bundle.graph.outputs
        ours = model({name: FRAMES}).outputs[output]
    assert 30 < theirs.sum() < 0.8 * theirs.numel()
    assert torch.equal(ours, theirs)


def excited(*layers):
    """A stack with seeded weights that are large enough to make it fire."""
    stack, generator = nn.Sequential(*layers), torch.Generator().manual_seed(0)
    for parameter in stack.parameters():
        nn.init.uniform_(parameter, -0.1, 0.2, generator=generator)
    return stack


def test_snntorchs_export_with_pooled_currents_fires_the_same_spikes_here():
    st = pytest.importorskip("snntorch")
    export_to_nir = pytest.importorskip("snntorch.export_nir").export_to_nir

    def stack():
        def cells(*shape):
            return st.Leaky(beta=torch.full(shape, 0.8), threshold=torch.ones(shape), init_hidden=True)

        return excited(nn.Conv2d(2, 4, 3), nn.AvgPool2d(2), cells(4, 4, 4), nn.Flatten(), nn.Linear(64, 5), cells(5))

    graph = export_to_nir(stack(), FRAMES[0, :1], ignore_dims=[0])
    net = snn.nir.from_nir(graph, dt=1 * snn.ms, peer_dt=0.1 * snn.ms, reset="subtract_next_step")
    assert_same_spikes(net, stack())


def test_spikingjellys_export_fires_the_same_spikes_here_and_ours_does_there():
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    from spikingjelly.activation_based import layer, neuron

    def stack():
        maps = layer.Conv2d(2, 4, 3, stride=2, padding=2), neuron.IFNode(), layer.AvgPool2d(2)
        return excited(*maps, layer.Flatten(), layer.Linear(36, 5), neuron.LIFNode(tau=4.0, decay_input=False))

    net = snn.nir.from_nir(exchange.export_to_nir(stack(), FRAMES[0], dt=1e-3), dt=1 * snn.ms)
    assert_same_spikes(net, stack())

    module, state = exchange.import_from_nir(snn.nir.to_nir(snn.Model(snn.compile(net))), dt=1e-3), None

    def step(frame):
        nonlocal state
        spikes, state = module(frame, state)
        return spikes

    assert_same_spikes(net, step)
