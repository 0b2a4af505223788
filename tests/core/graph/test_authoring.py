import numpy as np
import pytest
import torch

import snn
from snn import SnnError, ms
from tests.core.networks import layer, reference, spikes, start


@pytest.fixture
def net():
    return layer()


def connect(net, **options):
    h = net.populations["h"]
    defaults = {"source": net.inputs["x"].signal, "target": h.excitatory, "name": "k", "synapse": snn.Delta()}
    return net.connect(**defaults | options)


def foreign():
    return layer().populations["h"]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda net: snn.Network("n", dt=0.1), "dt of network 'n'.*snn.ms"),
        (lambda net: snn.Network("n", dt=0 * ms), "positive"),
        (lambda net: net.population("x", size=2, neuron=snn.LIF()), "population 'x': duplicate name"),
        (lambda net: net.population("a b", size=2, neuron=snn.LIF()), "without whitespace"),
        (lambda net: net.population("g", size=0, neuron=snn.LIF()), "size of population 'g'"),
        (lambda net: net.population("g", size=2, neuron=snn.LIF), "population 'g': expected a neuron"),
        (lambda net: net.input("m", shape=("time", "batch", 1), signal_type="mask"), "input 'm': a mask input has"),
        (lambda net: net.input("u", shape=("batch", "time", 3), signal_type="spikes"), "input 'u'"),
        (lambda net: net.input("u", shape=("time", "batch", 3), signal_type="rates"), "signal_type.*'rates'"),
        (lambda net: net.output("y", net.populations["h"].spikes), "output 'y': duplicate name"),
        (lambda net: net.output("z", foreign().spikes), "output 'z': the signal h.spikes belongs to another network"),
        (lambda net: net.expose(net.populations["h"].spikes, foreign().voltage), "h.voltage belongs to another"),
        (lambda net: connect(net, name="x_h"), "projection 'x_h': duplicate name"),
        (lambda net: connect(net, dealy=1 * ms), r"connect\('k'\): unknown keyword 'dealy'; did you mean 'delay'"),
        (lambda net: connect(net, delay=1 * snn.mV), "delay of projection 'k': expected a time"),
        (lambda net: connect(net, delay=-1 * ms), "delay of projection 'k'.*non-negative"),
        (lambda net: connect(net, source=foreign().spikes), "projection 'k'.*another network"),
        (lambda net: connect(net, target=foreign().excitatory), "projection 'k'.*another network"),
        (lambda net: connect(net, source=net.populations["h"]), r"use its \.spikes"),
        (lambda net: connect(net, source=net.outputs["y"]), r"projection 'k': the source must be shaped"),
        (lambda net: connect(net, target=net.populations["h"]), r"\.excitatory or \.inhibitory"),
        (lambda net: connect(net, synapse=snn.AMPA()), "projection 'k': AMPA gives a conductance in uS"),
        (lambda net: connect(net, weight=np.ones((5, 6))), r"projection 'k': expected shape \(6, 5\).*transpose"),
        (lambda net: connect(net, weight=np.full((6, 5), np.inf)), "projection 'k'.*finite"),
        (lambda net: connect(net, delay=np.nan * snn.ms), "delay of projection 'k'.*finite"),
        (lambda net: connect(net, delay=np.full((6, 5), np.inf) * snn.ms), "delay of projection 'k'.*finite"),
        (lambda net: connect(net, delay=snn.Learnable(np.nan * snn.ms, high=5 * snn.ms)), "projection 'k'.*finite"),
        (lambda net: connect(net, weight=np.nan * snn.mV), "weight of projection 'k'.*finite"),
        (lambda net: connect(net, weight=np.full((6, 5), 1e300)), "projection 'k'.*finite float32"),
        (lambda net: connect(net, weight=[[1, 2], [3]]), "projection 'k'.*regular shape"),
        (lambda net: connect(net, weight=torch.ones(5, 6).to_sparse()), "projection 'k'.*transpose"),
        (lambda net: connect(net, enabled="no"), "enabled of projection 'k': expected True or False"),
        (lambda net: connect(net, p=0.5, seed=None), "seed of projection 'k'"),
        (lambda net: net.population("g", size=10**12, neuron=snn.LIF()), "population 'g'.*past the limit"),
        (lambda net: net.output("z", source=None), r"output\('z'\): unknown keyword 'source'"),
        (lambda net: connect(net, weight=0.5 * snn.nA), "weight of projection 'k': expected a voltage"),
        (lambda net: connect(net, weight=-np.ones((6, 5)), constraint=snn.NonNegative()), "outside its constraint"),
        (lambda net: connect(net, mask=np.full((6, 5), 0.5)), "mask of projection 'k'.*zeros and ones"),
        (lambda net: connect(net, mask=np.ones((6, 5)), p=0.5), "not both"),
        (lambda net: connect(net, p=1.5), "p of projection 'k'"),
        (lambda net: connect(net, synapse=snn.ExponentialCurrent(tau=[1, 2] * ms)), "tau has 2 values for 5 cells"),
        (lambda net: snn.ops.linear(net.outputs["y"], size=2, name="h"), "duplicate name"),
        (lambda net: snn.components.ping(net, name="c", n_e=4, n_i=0), "size of population 'c_I'"),
    ],
)
def test_a_bad_declaration_is_named_and_changes_nothing(net, declare, message):
    before = repr(net)
    with pytest.raises(SnnError, match=message):
        declare(net)
    assert repr(net) == before


def loop(first, second):
    net, x = start()
    a, b = (net.population(name, size=3, neuron=snn.LIF()) for name in "ab")
    net.connect(x, a.excitatory, name="x_a", synapse=snn.Delta())
    net.connect(a.spikes, b.excitatory, name="a_b", synapse=snn.Delta(), delay=first)
    net.connect(
        snn.ops.linear(b.spikes, size=2, name="mix"), a.inhibitory, name="b_a", synapse=snn.Delta(), delay=second
    )
    return net


def test_recurrence_is_inferred_and_delayed_unless_declared_instant():
    found = snn.compile(loop(0 * ms, None)).graph.projections
    assert {k.id: (k.connection, k.delay_steps) for k in found.values()} == {
        "x_a": ("feedforward", 0),
        "a_b": ("recurrent", 0),
        "b_a": ("recurrent", 1),
    }


def test_a_cycle_of_zero_delays_is_named():
    with pytest.raises(SnnError, match=r"zero delay.*'a_b'") as error:
        snn.compile(loop(0 * ms, 0 * ms))
    assert "'b_a'" in str(error.value)


def test_a_signal_from_after_the_run_cannot_be_a_source(net):
    connect(net, source=snn.ops.cumulative_sum(net.inputs["x"].signal, name="running"))
    with pytest.raises(SnnError, match=r"projection 'k': running\.value is computed after the run"):
        snn.compile(net)


def test_durations_round_to_the_nearest_step_and_the_report_lists_those_that_moved():
    net = layer(snn.LIF(refractory=0.34 * ms), dt=0.1, delay=0.26 * ms)
    connect(net, delay=0.0003 * snn.s)
    bundle = snn.compile(net)
    assert [k.delay_steps for k in bundle.graph.projections.values()] == [3, 2, 3]
    assert bundle.diagnostics == ("delay of x_h: 0.26 ms runs as 0.3 ms", "refractory of h: 0.34 ms runs as 0.3 ms")
    assert all(line in bundle.report() for line in bundle.diagnostics)


def test_printing_a_network_summarises_it(net):
    text = str(net)
    assert text.startswith("Network 'net': dt 1 ms, 5 cells, 65 parameters")
    assert all(part in text for part in ("h.excitatory", "ExponentialCurrent()", "2 ms", "(batch, 3)"))


def drawn(weight, synapse=None, neuron=None, **options):
    net = layer(neuron, synapse, width=200, size=100, recurrent=False, weight=weight, **options)
    return reference(net).parameter("x_h.weight").detach()


def test_initialisers_are_divided_by_the_fan_in_unless_direct():
    torch.testing.assert_close(drawn(snn.Constant(3.0)).sum(0), torch.full((100,), 3.0))
    torch.testing.assert_close(drawn(snn.Constant(3.0), p=0.3).sum(0), torch.full((100,), 3.0))
    assert drawn(snn.Constant(3.0, scaling="direct")).unique().tolist() == [3.0]
    uniform = drawn(snn.Uniform(-1, 2, scaling="direct"))
    assert -1 <= uniform.min() < -0.99 and 1.99 < uniform.max() < 2


def test_a_normal_is_clamped_only_for_conductances():
    normal = snn.Normal(0.5, 2, scaling="direct")
    assert (drawn(normal).mean().item(), drawn(normal).std().item()) == pytest.approx((0.5, 2), abs=0.05)
    assert torch.equal(drawn(normal, snn.AMPA(), snn.COBA_LIF()), drawn(normal).clamp(min=0))
    assert torch.equal(drawn(normal, snn.AMPA(), snn.COBA_LIF(), constraint=None), drawn(normal))


@pytest.mark.parametrize("zeroing", ["bernoulli", "exact_k"])
def test_initial_zeros_keep_the_mean(zeroing):
    weight = drawn(snn.LowerClampedNormal(2, 0.1, initial_zero_fraction=0.75, zeroing=zeroing))
    kept = (weight > 0).sum(0).float()
    assert (weight.sum(0).mean().item(), kept.mean().item()) == pytest.approx((2, 50), rel=0.04)
    assert (kept.std() == 0) == (zeroing == "exact_k")


def test_absent_connections_stay_absent():
    model = reference(layer(p=0.5, size=30, constraint=snn.Bounds(0.1, 5)))
    model({"x": spikes(density=0.3)}).outputs["y"].sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    model.constrain_()
    mask = torch.tensor(model.bundle.graph.connectivity("x_h.weight").mask)
    assert 0.35 < mask.float().mean() < 0.65
    assert torch.equal(model.parameter("x_h.weight") != 0, mask)
    assert not model.parameter("h_h.weight").diagonal().any() and model.parameter("h_h.weight").grad.any()


def test_self_connections_can_be_allowed(net):
    connect(net, source=net.populations["h"].spikes, allow_autapses=True)
    assert reference(net).parameter("k.weight").diagonal().all()


def test_a_given_array_is_copied_and_used_as_it_is():
    array = np.asfortranarray(np.arange(30.0).reshape(6, 5)).astype(">f4")
    net = layer(weight=array)
    array[:] = 0
    assert torch.equal(reference(net).parameter("x_h.weight"), torch.arange(30.0).view(6, 5))


def test_a_shared_parameter_is_one_tensor_of_a_checked_shape(net):
    shared = net.parameter("w", shape=(6, 5), initializer=snn.Normal(0, 1))
    assert connect(net, weight=shared).parameter_ids == connect(net, name="k2", weight=shared).parameter_ids == ("w",)
    with pytest.raises(SnnError, match=r"expected a weight of shape \(5, 2\); 'w' has shape \(6, 5\)"):
        snn.readouts.SpikeCount(source=net.populations["h"].spikes, classes=2, name="r", weight=shared)
    recordings = reference(net)({"x": spikes()}, record="full").recordings
    assert recordings["k.jump"].any() and torch.equal(recordings["k.jump"], recordings["k2.jump"])


def test_a_weight_depends_on_the_seed_and_its_own_name_only(net):
    before, alone = torch.get_rng_state(), reference(net).parameter("x_h.weight")
    connect(net, target=net.populations["h"].inhibitory, p=0.5)
    assert torch.equal(reference(net).parameter("x_h.weight"), alone)
    assert torch.equal(torch.get_rng_state(), before)
