"""The page's recipes for snnTorch and SpikingJelly give those libraries' spikes and gradients."""

import copy
from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn

import snn
from tests.peers.page import (
    CELLS,
    INPUTS,
    PAGE,
    assert_same_gradient,
    assert_same_spikes,
    definitions,
    evaluate,
    keywords,
    layer,
    quoted,
    seeded,
    spike_trains,
    table,
)

PACKAGES = {"snnTorch": "snntorch", "SpikingJelly": "spikingjelly.activation_based"}
CELL_ROWS = [(library, *row) for library in PACKAGES for row in table(library, "`neuron=`")]
COPYING = dict(table("There", "Here"))
ARCTAN = snn.ArcTan(slope=1)


def peer(library, module=""):
    pytest.importorskip(PACKAGES[library], reason=f"{library} is not installed")
    return import_module(f"{PACKAGES[library]}.{module}".rstrip("."))


def their_cell(library, expression):
    """The library's cell, with the surrogate `ARCTAN` and no gradient through its reset."""
    cell = seeded(lambda: evaluate(expression, peer(library, "" if library == "snnTorch" else "neuron")))
    if library == "SpikingJelly":
        cell.surrogate_function, cell.detach_reset = peer(library, "surrogate").ATan(alpha=2.0), True
    return cell


def their_spikes(cell, drive):
    """Both libraries' cells keep their state between calls. snnTorch's return it after the spikes."""
    results = [cell(step) for step in drive]
    return torch.stack([result[0] if isinstance(result, tuple) else result for result in results])


def their_linear(inputs=INPUTS, bias=True, mean=0.1):
    linear = seeded(lambda: nn.Linear(inputs, CELLS, bias))
    linear.weight.data += mean
    return linear


def copied(linear):
    return keywords(COPYING["A layer's weight"], linear=linear)["weight"]


def gradient(model, name):
    return model.parameter(name).grad


@pytest.mark.parametrize(("library", "theirs", "neuron", "synapse"), CELL_ROWS, ids=[quoted(r[1]) for r in CELL_ROWS])
def test_each_cell_gives_the_same_spikes_and_gradients(library, theirs, neuron, synapse):
    cell, x = their_cell(library, quoted(theirs)), spike_trains()
    linear = their_linear(mean=0.25 if "gain" in neuron else 0.05)
    loop = cell.recurrent if "with a loop" in neuron else None
    bias = keywords(COPYING["Its bias"], linear=linear)["bias"] + (loop.bias.detach() if loop else 0)
    models = evaluate(quoted(neuron)), evaluate(quoted(synapse))
    model = layer(*models, copied(linear), loop and copied(loop), ARCTAN, bias=bias)

    assert_same_spikes(model({"x": x}).outputs["y"], their_spikes(cell, linear(x)))
    assert_same_gradient(gradient(model, "fc.weight"), linear.weight.grad.T)
    assert_same_gradient(gradient(model, "fc.bias"), linear.bias.grad)
    if loop:
        assert_same_gradient(gradient(model, "loop.weight"), loop.weight.grad.T)
    if "learn_beta" in theirs:
        assert_same_gradient(gradient(model, "h.beta").sum(), cell.beta.grad)
    if "Parametric" in theirs:  # It learns w, where 1 - sigmoid(w) is the decay; our parameter is log(tau_mem).
        (slope,) = torch.autograd.grad(torch.log(-1 / torch.log(1 - cell.w.sigmoid())), cell.w)
        assert_same_gradient(gradient(model, "h.tau_mem").sum() * slope, cell.w.grad)


def test_the_graph_is_snntorchs_default_network():
    model, x = definitions()["model"], spike_trains(784)
    model.zero_grad()
    first, last = (model.parameter(f"{name}.weight") for name in ("fc", "readout_projection"))
    weight = first.detach().clone().requires_grad_()
    theirs = their_spikes(peer("snnTorch").Leaky(beta=0.9), x @ weight)
    run = model({"x": x}, record=["h.spikes"])
    assert theirs.sum() > 100 and torch.equal(run.recordings["h.spikes"].float(), theirs)
    for logits in (run.outputs["logits"], theirs.sum(0) @ last.detach()):
        nn.functional.cross_entropy(logits, torch.arange(3)).backward()
    assert_same_gradient(first.grad, weight.grad)


@pytest.mark.parametrize(
    ("library", "theirs", "neuron", "synapse"),
    [row for row in CELL_ROWS if "Delta" in row[3] and "loop" not in row[2] and "theta" not in row[1]],
    ids=lambda cell: quoted(cell) if "`" in cell else cell,
)
def test_a_voltage_exactly_at_the_threshold_fires_only_where_the_library_does(library, theirs, neuron, synapse):
    x, weight = torch.ones(1, 1, 1), torch.tensor([[1.0, 1 + 2**-23]])
    ours = layer(evaluate(quoted(neuron)), evaluate(quoted(synapse)), weight)({"x": x}).outputs["y"]
    assert torch.equal(ours, their_spikes(their_cell(library, quoted(theirs)), x @ weight))
    assert ours.flatten().tolist() == [library == "SpikingJelly", 1]


@pytest.mark.parametrize(("library", "theirs", "neuron", "synapse"), CELL_ROWS, ids=[quoted(r[1]) for r in CELL_ROWS])
def test_each_cell_gives_the_same_spikes_and_gradients_as_a_layer(library, theirs, neuron, synapse):
    cell, linear = their_cell(library, quoted(theirs)), their_linear(mean=0.25 if "gain" in neuron else 0.05)
    drive = linear(spike_trains()).detach()
    own, other = drive.clone().requires_grad_(), drive.clone().requires_grad_()
    options = {"synapse": evaluate(quoted(synapse)), "surrogate": ARCTAN}
    if "with a loop" in neuron:
        loop = {"weight": copied(cell.recurrent), "allow_autapses": True}
        ours = snn.nn.Recurrent(CELLS, evaluate(quoted(neuron)), **loop, **options)(own + cell.recurrent.bias)
    else:
        ours = snn.nn.Neurons(evaluate(quoted(neuron)), **options)(own)
    assert_same_spikes(ours, their_spikes(cell, other))
    assert_same_gradient(own.grad, other.grad)


def test_the_stack_is_snntorchs_network_inside_a_loop():
    stack, leaky = copy.deepcopy(definitions()["stack"]), peer("snnTorch").Leaky
    for parameter in stack.parameters():  # multiples of 1/64 add up exactly, in any order
        parameter.data, parameter.grad = (parameter.data * 128).round() / 64, None
    first, last = copy.deepcopy(stack[0]), copy.deepcopy(stack[2])
    theirs = nn.Sequential(*first, leaky(0.9, init_hidden=True), *last, leaky(0.9, init_hidden=True, output=True))
    x = spike_trains(2 * 34 * 34).unflatten(2, (2, 34, 34))[:15]
    spikes, voltages = map(torch.stack, zip(*(theirs(step) for step in x), strict=True))
    ours = stack(x)
    assert_same_spikes(ours[0], spikes)
    assert torch.equal(ours[1], voltages)
    for own, other in zip(stack.parameters(), theirs.parameters(), strict=True):
        assert_same_gradient(own.grad, other.grad)


@pytest.mark.parametrize(
    ("mechanism", "options"), [("zero", {"output": "pre_reset_voltage"}), ("none", {"spiking": False})]
)
def test_snntorchs_other_voltages(mechanism, options):
    cell, drive = peer("snnTorch").Leaky(0.9, reset_mechanism=mechanism), their_linear()(spike_trains())
    ours = snn.nn.Neurons(snn.Leaky(0.9, reset="hard"), **options)(drive)
    assert (ours > 1).any() and torch.equal(ours, torch.stack([cell(step)[1] for step in drive]))


def test_leaky_is_spikingjellys_cell_away_from_the_threshold():
    cell, drive = their_cell("SpikingJelly", "LIFNode(tau, decay_input=False)"), their_linear()(spike_trains())
    ours = snn.nn.Neurons(evaluate('Leaky(1 - 1 / tau, reset="hard")'))(drive)
    assert ours.any() and torch.equal(ours, their_spikes(cell, drive))


def test_a_convolution_is_copied_with_its_geometry():
    conv, x = seeded(lambda: nn.Conv2d(2, 3, 3, 2, 1, bias=False)), spike_trains(72).unflatten(2, (2, 6, 6))
    net = snn.Network("maps")
    source = net.input("x", shape=("time", "batch", 2, 6, 6), signal_type="spikes")
    h = net.population("h", shape=(3, 3, 3), neuron=snn.Leaky(0.0), spiking=False)
    net.connect(source, h.excitatory, name="k", synapse=snn.Delta(), **keywords(COPYING["A convolution"], conv=conv))
    net.output("y", h.voltage)
    ours = snn.Model(snn.compile(net), backend="reference")({"x": x}).outputs["y"]
    torch.testing.assert_close(ours.flatten(0, 1), conv(x.flatten(0, 1)))


def test_a_recurrent_container_splits_into_an_input_and_a_loop():
    cell, x = their_cell("SpikingJelly", "LIFNode(tau, decay_input=False)"), spike_trains(CELLS)
    container = seeded(lambda: peer("SpikingJelly", "layer").LinearRecurrentContainer(cell, CELLS, CELLS, bias=False))
    container.rc.weight.data += 0.1
    weight = copied(container.rc)
    model = layer(evaluate("lif(1 - 1 / tau)"), snn.Delta(), weight[:CELLS], weight[CELLS:], ARCTAN)
    assert_same_spikes(model({"x": x}).outputs["y"], their_spikes(container, x))
    ours = torch.cat([gradient(model, "fc.weight"), gradient(model, "loop.weight")])
    assert_same_gradient(ours, container.rc.weight.grad.T)


@pytest.mark.parametrize(("theirs", "library", "ours"), table("There", "Library"))
def test_each_surrogate_has_the_same_derivative(theirs, library, ours):
    u = torch.linspace(-2, 2, 200, requires_grad=True)
    (expected,) = torch.autograd.grad(evaluate(quoted(theirs), peer(library, "surrogate"))(u).sum(), u)
    model = layer(evaluate("lif(beta)"), snn.Delta(), 1 + u.detach()[None], surrogate=evaluate(quoted(ours)))
    model({"x": torch.ones(1, 1, 1)}).outputs["y"].sum().backward()
    assert_same_gradient(gradient(model, "fc.weight")[0], expected)


def test_a_run_continues_from_its_state_and_otherwise_starts_afresh():
    cell, linear, x = their_cell("SpikingJelly", "IFNode()"), their_linear(bias=False), spike_trains()
    model = layer(evaluate("lif(1 - 1e-9)"), snn.Delta(), copied(linear))
    first, again = (their_spikes(cell, linear(x)) for _ in range(2))
    assert not torch.equal(first, again)
    assert torch.equal(model({"x": x}, state=model({"x": x}).state).outputs["y"], again)
    peer("SpikingJelly", "functional").reset_net(cell)
    assert torch.equal(model({"x": x}).outputs["y"], their_spikes(cell, linear(x)))


@pytest.mark.parametrize("library", PACKAGES)
def test_rate_coding_at_one_spike_a_step_has_the_same_rates(library, tmp_path):
    features, steps = torch.linspace(0, 1, INPUTS)[None], 4000
    held = features.expand(steps, 1, INPUTS)
    if library == "snnTorch":
        theirs = seeded(lambda: peer(library, "spikegen").rate(features, num_steps=steps))
    else:
        theirs = seeded(lambda: peer(library, "encoding").PoissonEncoder()(held))
    snn.write_snapshot(tmp_path / "a.npz", features=features.numpy(), labels=np.zeros(1, int))
    (row,) = (row for row in table("To get") if row[0] == "Rate coding")
    encoder = snn.DatasetEncoder("rate_poisson", duration_ms=steps, **keywords(row[-1].partition(" with ")[2]))
    binding = snn.DatasetSnapshotBinding(tmp_path / "a.npz", "x", "ramp", "test", encoder)
    graph = layer(snn.LIF(), snn.Delta(), torch.ones(INPUTS, 1)).bundle.graph
    ours = snn.resolve_dataset_snapshot_binding(graph, binding)[0].tensors["x"]
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), rtol=0, atol=0.04)


@pytest.mark.parametrize(
    ("library", "module", "name"),
    [
        ("snnTorch", "", "SpikingNeuron"),
        ("snnTorch", "utils", "reset"),
        ("snnTorch", "spikeplot", "raster"),
        ("SpikingJelly", "functional", "set_step_mode"),
        ("SpikingJelly", "neuron", "BaseNode"),
        ("SpikingJelly", "neuron", "FlexSN"),
        ("SpikingJelly", "monitor", "OutputMonitor"),
    ],
)
def test_the_other_names_on_the_page_exist(library, module, name):
    assert name in PAGE.read_text(encoding="utf-8") and callable(getattr(peer(library, module), name))
