import numpy as np
import pytest
import torch

import snn
from snn import Learnable, SnnError, ms
from tests.core.networks import layer, reference, spikes, start


def test_units_convert():
    assert snn.LIF(tau_mem=0.03 * snn.s) == snn.LIF(tau_mem=30 * ms)
    assert snn.COBA_LIF(leak_us=50 * snn.nS) == snn.COBA_LIF(leak_us=0.05)
    assert snn.LIF(threshold_mv=-40 * snn.mV, capacitance_nf=200 * snn.pF) == snn.LIF(
        threshold_mv=-40, capacitance_nf=0.2
    )
    assert (np.array([1, 2]) * snn.s).to("ms") == (torch.tensor([1000, 2000]) * ms).to("ms") == (1000, 2000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: snn.LIF(tau_men=20 * ms), "CUBA_LIF: unknown keyword 'tau_men'; did you mean 'tau_mem'"),
        (lambda: snn.COBA_LIF(refractory_steps=3), "refractory_steps"),
        (lambda: snn.Delta(tau=2 * ms), "Delta: unknown keyword 'tau'"),
        (lambda: snn.AMPA(2 * ms), "keywords only"),
        (lambda: snn.LIF(tau_mem=20 * snn.mV), "tau_mem.*expected a time.*20 mV"),
        (lambda: snn.LIF(tau_mem=20), r"tau_mem.*snn\.ms"),
        (lambda: snn.LIF(threshold_mv=5 * ms), "threshold_mv.*expected a voltage"),
        (lambda: snn.GABA(tau=0 * ms), "GABA.tau.*positive"),
        (lambda: snn.LIF(refractory=-1 * ms), "refractory.*non-negative"),
        (lambda: snn.LIF(resting_mv=float("nan")), "resting_mv.*finite"),
        (lambda: snn.LIF(reset_mv=-40), "reset_mv.*below threshold_mv"),
        (lambda: snn.LIF(reset="soft"), "'hard' or 'subtract'"),
        (lambda: snn.LIF(refractory=Learnable(2 * ms)), "refractory.*cannot be learnable"),
        (lambda: snn.LIF(tau_mem=Learnable(20 * ms, high=10 * ms)), "tau_mem.*outside its bounds"),
        (lambda: snn.COBA_LIF(tau_mem=Learnable(20 * ms), leak_us=0.1), "leak_us sets the time constant"),
        (lambda: snn.FastSigmoid(slope=Learnable(1.0)), "slope.*one fixed number"),
        (lambda: layer(snn.LIF(tau_mem=np.ones(4) * ms)), "population 'h': tau_mem has 4 values for 5 cells"),
    ],
)
def test_a_bad_constant_is_named(make, message):
    with pytest.raises(SnnError, match=message):
        make()


def test_conductance_cells_take_their_defaults_from_their_speed():
    slow, fast = snn.COBA_LIF(tau_mem=20 * ms), snn.COBA_LIF(tau_mem=5 * ms)
    assert (slow.capacitance_nf, slow.refractory, slow.voltage_grad_dampen) == (1.0, 3 * ms, 1.0)
    assert (fast.capacitance_nf, fast.refractory) == (0.5, 1.5 * ms)


def test_learnable_constants_stay_valid_under_any_update():
    neuron = snn.LIF(tau_mem=Learnable(20 * ms, low=5 * ms, high=50 * ms), noise_mv=Learnable(0.1))
    model = reference(layer(neuron, snn.ExponentialCurrent(tau=Learnable(5 * ms))))
    torch.testing.assert_close(model.constant("h.tau_mem"), torch.full((5,), 20.0))
    assert model.constant("h.threshold_mv") == -50
    assert [w.id for w in model.bundle.graph.parameters.values() if w.is_constant] == [
        "h.tau_mem",
        "h.noise_mv",
        "x_h.tau",
        "h_h.tau",
    ]
    with torch.no_grad():
        for name in ("h.tau_mem", "h.noise_mv", "x_h.tau"):
            model.parameter(name).add_(torch.tensor([-9.0, 9, 0, 0, 0]))
    model.constrain_()
    assert model.constant("h.tau_mem")[:2].tolist() == pytest.approx([5, 50])
    assert model.constant("h.noise_mv")[0] == 0
    assert (model.constant("x_h.tau") > 0).all()


def test_gradients_of_constants_match_finite_differences():
    neuron = snn.COBA_LIF(tau_mem=Learnable(20 * ms), resting_mv=Learnable(-65), capacitance_nf=Learnable(1.0))
    net, x = start()
    h = net.population("h", size=2, neuron=neuron, spiking=False)
    net.connect(x, h.excitatory, name="k", synapse=snn.NMDA(tau_decay=Learnable(30 * ms)))
    net.output("y", snn.ops.reduce(h.voltage, operation="mean", over="time", name="mean"))
    model, inputs = reference(net).double(), {"x": spikes(8)}
    names, values = zip(*model.named_parameters(), strict=True)

    def output(*values):
        return torch.func.functional_call(model, dict(zip(names, values, strict=True)), (inputs,)).outputs["y"]

    assert torch.autograd.gradcheck(output, values)


def test_quantities_of_one_kind_add_and_subtract():
    assert (5 * ms + 1 * snn.s - [1, 2] * ms).to("ms") == (1004, 1003)
    with pytest.raises(SnnError, match=r"a sum with 5 ms: expected a time.*1 mV"):
        5 * ms + snn.mV
