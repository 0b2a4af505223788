"""`Leaky` and `IF` are snnTorch's cells: the same spikes and gradients, in layers and in graphs."""

import copy

import pytest
import torch
from torch import nn

import snn
from tests.peers.page import CELLS, INPUTS, assert_same_gradient, assert_same_spikes, layer, seeded, spike_trains

st = pytest.importorskip("snntorch")

RESETS = {"subtract_next_step": {}, "subtract": {"reset_delay": False}, "hard": {"reset_mechanism": "zero"}}
each_reset = pytest.mark.parametrize("reset", RESETS)


def their_run(modules, x):
    """snnTorch's loop over time. Its cells keep their voltage between calls."""
    outputs = []
    for y in x:
        for module in modules:
            y = module(y)[0] if isinstance(module, st.SpikingNeuron) else module(y)
        outputs.append(y)
    return torch.stack(outputs)


def linear(inputs, outputs, mean):
    module = seeded(lambda: nn.Linear(inputs, outputs))
    module.weight.data += mean
    return module


@each_reset
@pytest.mark.parametrize("beta", [0.85, 1.0], ids=["Leaky", "IF"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_population_has_snntorchs_spikes_and_gradients(reset, beta, backend):
    weight, x = linear(INPUTS, CELLS, 0.12).weight.detach().T.requires_grad_(), spike_trains()
    learn = {"threshold": snn.Learnable(0.7), "reset": reset}
    cell = snn.IF(**learn) if beta == 1 else snn.Leaky(snn.Learnable(beta), **learn)
    model = layer(cell, snn.Delta(), weight, backend=backend)
    theirs = st.Leaky(beta, 0.7, learn_beta=True, learn_threshold=True, **RESETS[reset])
    assert_same_spikes(model({"x": x}).outputs["y"], their_run([theirs], x @ weight))
    assert_same_gradient(model.parameter("fc.weight").grad, weight.grad)
    for name in cell.learnable:
        assert_same_gradient(model.parameter(f"h.{name}").grad.sum(), getattr(theirs, name).grad)


@each_reset
def test_a_dense_stack_has_snntorchs_spikes_and_gradients(reset, backend, device):
    x, betas = spike_trains().to(device), torch.linspace(0.5, 0.95, 20)
    first, second = linear(INPUTS, 20, 0.1), linear(20, CELLS, 0.05)
    theirs = nn.ModuleList(
        [
            first,
            st.Leaky(betas, learn_beta=True, **RESETS[reset]),
            second,
            st.Leaky(0.9, 0.6, learn_threshold=True, **RESETS[reset]),
        ]
    ).to(device)
    ours = nn.Sequential(
        copy.deepcopy(first),
        snn.nn.Neurons(snn.Leaky(snn.Learnable(betas), reset=reset), backend=backend),
        copy.deepcopy(second),
        snn.nn.Neurons(snn.Leaky(0.9, threshold=snn.Learnable(0.6), reset=reset), backend=backend),
    ).to(device)
    assert_same_spikes(ours(x).cpu(), their_run(theirs, x).cpu())
    for (name, own), (their_name, other) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
        assert name == their_name
        assert_same_gradient(own.grad, other.grad)


@each_reset
def test_a_convolutional_stack_has_snntorchs_spikes_and_gradients(reset):
    x = (torch.rand(12, 3, 2, 18, 18, generator=torch.Generator().manual_seed(0)) < 0.2).float()
    plain = seeded(lambda: [nn.Conv2d(2, 6, 3), nn.Conv2d(6, 8, 3), nn.Linear(72, 10)])
    for module in plain:  # multiples of 1/64 add up exactly, in any order
        for parameter in module.parameters():
            parameter.data = (parameter.data * 128 + 2).round() / 64
    betas, pool = torch.linspace(0.5, 0.9, 6)[:, None, None], nn.MaxPool2d(2)
    cells = [st.Leaky(beta, learn_beta=True, **RESETS[reset]) for beta in (betas, 0.5, 0.5)]
    theirs = nn.ModuleList([plain[0], cells[0], pool, plain[1], cells[1], pool, nn.Flatten(), plain[2], cells[2]])
    a, b, c = copy.deepcopy(plain)
    cells = [snn.nn.Neurons(snn.Leaky(snn.Learnable(beta), reset=reset)) for beta in (betas, 0.5, 0.5)]
    over_time = snn.nn.OverTime
    ours = nn.Sequential(
        over_time(a), cells[0], over_time(pool, b), cells[1], over_time(pool, nn.Flatten(), c), cells[2]
    )
    assert_same_spikes(ours(x), their_run(theirs, x))
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same_gradient(own.grad, other.grad)


@pytest.mark.parametrize("reset", ["subtract_next_step", "subtract"])
def test_strong_input_leaves_snntorchs_voltages(reset):
    """A voltage that is still above the threshold after its reset is where the two subtractions differ most."""
    x, theirs = seeded(lambda: 2 * torch.randn(40, 2, 30)), st.Leaky(0.9, **RESETS[reset])
    spikes, voltages = snn.nn.Neurons(snn.Leaky(0.9, reset=reset), output=("spikes", "voltage"))(x)
    expected = [torch.stack(values) for values in zip(*(theirs(step) for step in x), strict=True)]
    assert (voltages > 2).any() and torch.equal(spikes, expected[0]) and torch.equal(voltages, expected[1])


@each_reset
@pytest.mark.parametrize("threshold", [1.0, 0.0])
def test_a_voltage_exactly_at_the_threshold_does_not_fire_but_has_a_gradient(reset, threshold, backend, device):
    x = torch.tensor([[[threshold, threshold + 2**-23]]], device=device, requires_grad=True)
    ours = snn.nn.Neurons(snn.Leaky(0.9, threshold=threshold, reset=reset), backend=backend)(x)
    theirs = their_run([st.Leaky(0.9, threshold, **RESETS[reset]).to(device)], x)
    assert ours.flatten().tolist() == theirs.flatten().tolist() == [0, 1]
    assert_same_gradient(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))
