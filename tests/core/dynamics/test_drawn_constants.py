import json

import numpy as np
import pytest
import torch
from scipy import stats

import snn
from snn import SnnError, ms, mV

START = snn.Normal(-68 * mV, 5 * mV)


def cells(neuron, size=2000, **keywords):
    net = snn.Network("net")
    for name in "ab":
        net.population(name, size=size, neuron=neuron, **keywords)
    return net


def test_each_cell_population_constant_and_seed_has_its_own_draw():
    neuron = snn.LIF(
        initial_voltage_mv=START, resting_mv=snn.Normal(-68, 5), tau_mem=snn.Uniform(10 * ms, 0.03 * snn.s)
    )
    model, reseeded = (snn.Model(snn.compile(cells(neuron, seed=seed))) for seed in (0, 1))
    rows = [model.constant(name) for name in ("a.initial_voltage_mv", "b.initial_voltage_mv", "a.resting_mv")]
    rows.append(reseeded.constant("a.initial_voltage_mv"))
    assert all(stats.kstest(row, "norm", (-68, 5)).pvalue > 1e-3 for row in rows)
    assert np.abs(np.corrcoef(rows) - np.eye(4)).max() < 0.1
    assert stats.kstest(model.constant("a.tau_mem"), "uniform", (10, 20)).pvalue > 1e-3
    assert torch.equal(snn.Model(model.bundle, seed=5).constant("a.resting_mv"), rows[2])


def test_a_run_starts_from_the_drawn_voltages_and_decays_with_the_drawn_times():
    neuron = snn.LIF(initial_voltage_mv=START, tau_mem=snn.Normal(5 * ms, 3 * ms, low=1 * ms), threshold_mv=0)
    model = snn.Model(snn.compile(cells(neuron, 50)), backend="reference")
    start, tau = model.constant("a.initial_voltage_mv"), model.constant("a.tau_mem")
    assert tau.min() == 1
    torch.testing.assert_close(model({}, steps=20).state["a.voltage"][0], -65 + (start + 65) * torch.exp(-2 / tau))


def test_a_bundle_stores_the_law_and_not_the_values():
    net = cells(snn.LIF(initial_voltage_mv=START), 400_000)
    a, synapse = net.populations["a"], snn.ExponentialCurrent(tau=snn.Uniform(1 * ms, 2 * ms))
    net.connect(a.spikes, a.excitatory, name="k", synapse=synapse, connectivity=snn.FixedIndegree(1))
    payload = snn.compile(net).to_payload()
    assert len(json.dumps(payload)) < 10_000
    first, second = (snn.Model(bundle) for bundle in (snn.compile(net), snn.Bundle.from_payload(payload)))
    for name in ("a.initial_voltage_mv", "k.tau"):
        assert first.constant(name).std() > 0.2 and torch.equal(first.constant(name), second.constant(name))


def test_a_learnable_constant_starts_from_a_draw_within_its_bounds():
    tau = snn.Learnable(snn.Normal(20 * ms, 10 * ms), low=5 * ms, high=30 * ms)
    bundle = snn.Bundle.from_payload(snn.compile(cells(snn.LIF(tau_mem=tau))).to_payload())
    values = snn.Model(bundle).constant("a.tau_mem")
    assert values.requires_grad and values.quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx(
        [5, 20, 30], 0.04
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: snn.LIF(tau_mem=snn.Normal(20 * ms, 5 * ms)), r"tau_mem=\): expected positive values.*low="),
        (lambda: snn.LIF(tau_mem=snn.Normal(20, 1)), r"tau_mem=\): expected values with their unit"),
        (lambda: snn.LIF(tau_mem=START), r"tau_mem=\): expected a time"),
        (lambda: snn.LIF(bias_na=snn.Normal(0, 1, scaling="fan_in")), "without options for weights"),
        (lambda: snn.FastSigmoid(slope=snn.Uniform(1, 2)), "cannot be drawn"),
        (lambda: cells(snn.LIF(threshold_mv=snn.Normal(-60, 5))), "population 'a', as drawn.*below threshold_mv"),
        (lambda: cells(snn.LIF(), seed=0.5), "seed of population 'a'"),
    ],
)
def test_a_law_that_does_not_fit_is_refused(make, message):
    with pytest.raises(SnnError, match=message):
        make()
