"""The page's account of snnlab: the same network in both, and each difference that it lists."""

import pytest
import torch

import snn
from tests.peers.page import CELLS, INPUTS, assert_same_gradient, keywords, spike_trains, table

lang = pytest.importorskip("snnlab.lang", reason="snnlab is not installed")
sim = pytest.importorskip("snnlab.sim", reason="snnlab is not installed")

RECIPES = {row[0]: row[-1] for row in table("Default", "snnlab")}


def recipe(name, library=snn, **values):
    """The keywords that restore one of snnlab's defaults here. snnlab itself needs none."""
    return keywords(RECIPES[name], **values) if library is snn else {}


def network(library, conductance=False, readout="SpikeCount", delay_ms=2, refractory_ms=2, size=CELLS, **drawn):
    """One source text for both libraries: cells with an input, an inhibitory loop and a readout."""
    ms = library.ms
    net = library.Network("both", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", INPUTS), signal_type="spikes", unit="spike")
    times = {"tau_mem": 20 * ms, "refractory": refractory_ms * ms}
    if conductance:
        neuron = library.COBA_LIF(**times, **recipe("The gradient of `COBA_LIF`", library))
        synapses = library.AMPA(tau=2 * ms), library.GABA(tau=9 * ms)
    else:
        neuron, synapses = library.CUBA_LIF(**times), [library.ExponentialCurrent(tau=5 * ms)] * 2
    h = net.population("h", size=size, neuron=neuron)
    options = recipe("A projection's weight", library) | recipe("A projection's constraint", library)
    net.connect(x, h.excitatory, name="fc", synapse=synapses[0], **options | drawn)
    loop = {"connection": "recurrent", "delay": delay_ms * ms}
    net.connect(h.spikes, h.inhibitory, name="loop", synapse=synapses[1], **loop, **options)
    zeros = recipe("A readout's weight, except in `MeanVoltage`", library)
    readouts = snn.readouts if library is snn else lang
    net.output("y", getattr(readouts, readout)(source=h.spikes, classes=3, name="out", **zeros))
    net.expose(h.spikes, name="spikes")
    return net


NAMES = ("fc.weight", "loop.weight", "out_projection.weight")


def their_model(net):
    plan = sim.plan_graph(lang.compile(net).graph)
    return sim.GraphExecutor(plan, trainable_parameters=NAMES, compile_mode=None, compile_block_steps=1)


def our_model(net):
    return snn.Model(snn.compile(net), backend="reference", **recipe("The surrogate"))


def with_equal_weights(**options):
    """Both models, with the same random weights in place of the uniform ones that they start with."""
    ours, theirs = our_model(network(snn, **options)), their_model(network(lang, **options))
    generator = torch.Generator().manual_seed(0)
    for name, scale in zip(NAMES, (3.0, 0.2, 1.0), strict=True):
        mine, other = ours.parameter(name).detach(), theirs.parameter_map()[name].detach()
        weight = torch.rand(mine.shape, generator=generator) * scale * (1 if name == NAMES[-1] else mine)
        mine.copy_(weight), other.copy_(weight)
    return ours, theirs


@pytest.mark.parametrize("conductance", [False, True])
def test_the_recipes_restore_the_starting_weights(conductance):
    ours, theirs = our_model(network(snn, conductance)), their_model(network(lang, conductance))
    for name in NAMES:
        torch.testing.assert_close(ours.parameter(name), theirs.parameter_map()[name])


@pytest.mark.parametrize("conductance", [False, True])
def test_the_recipes_restore_the_spikes_and_gradients(conductance):
    (ours, theirs), x = with_equal_weights(conductance=conductance), spike_trains()
    here, there = ours({"x": x}), theirs({"x": x})
    assert there.diagnostics["spikes"].sum() > 30
    assert torch.equal(here.recordings["spikes"].float(), there.diagnostics["spikes"].float())
    for run in (here, there):
        torch.nn.functional.cross_entropy(run.outputs["y"], torch.arange(3)).backward()
    for name in NAMES:
        assert_same_gradient(ours.parameter(name).grad, theirs.parameter_map()[name].grad)


def test_the_recipe_restores_the_clamped_normal_draw():
    ours = our_model(network(snn, size=400, **recipe("A normal draw", mean=0.5, std=1.0))).parameter("fc.weight")
    theirs = their_model(network(lang, size=400, weight=lang.Normal(0.5, 1.0))).parameter_map()["fc.weight"]
    assert ours.min() == theirs.min() == 0
    for statistic in (torch.mean, torch.std, torch.count_nonzero):
        assert statistic(ours).item() == pytest.approx(statistic(theirs).item(), rel=0.08)
    assert our_model(network(snn, weight=snn.Normal(0.5, 1.0))).parameter("fc.weight").min() < 0


def test_without_a_constraint_negative_weights_act_alike():
    (ours, theirs), x = with_equal_weights(), spike_trains()
    before = ours({"x": x}).recordings["spikes"].sum()
    for weight in (ours.parameter("loop.weight"), theirs.parameter_map()["loop.weight"]):
        weight.detach().mul_(-10)
    spikes = ours({"x": x}).recordings["spikes"].float()
    assert spikes.sum() > before and torch.equal(spikes, theirs({"x": x}).diagnostics["spikes"].float())


@pytest.mark.parametrize("duration", ["delay_ms", "refractory_ms"])
def test_a_duration_off_the_grid_is_refused_there_and_rounded_here(duration):
    with pytest.raises(ValueError, match=r"(?i)step|dt"):
        their_model(network(lang, **{duration: 2.3}))
    rounded, whole = (our_model(network(snn, **{duration: ms}))({"x": spike_trains()}) for ms in (2.3, 2))
    assert whole.recordings["spikes"].any() and torch.equal(rounded.recordings["spikes"], whole.recordings["spikes"])


def test_final_voltage_sees_earlier_spikes_only_here():
    ours, theirs = with_equal_weights(readout="FinalVoltage")
    x = torch.cat([spike_trains(), 0 * spike_trains()])
    there = theirs({"x": x})
    assert there.diagnostics["spikes"].any() and not there.outputs["y"].any()
    assert ours({"x": x}).outputs["y"].all()
