import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import snn
from snn import ms
from tests.core.networks import reference, start


def alone(neuron, size=1, dt=1.0, **population):
    net = snn.Network("alone", dt=dt * ms)
    return net, net.population("h", size=size, neuron=neuron, **population)


@torch.no_grad()
def trace(net, steps, signal="h.voltage", inputs=None, backend="reference", device="cpu", batch=None):
    model = snn.Model(snn.compile(net), backend=backend).to(device)
    return model(inputs or {}, steps=steps, batch=batch, record=[signal]).recordings[signal].cpu().squeeze(1).numpy()


def one_spike(synapse, neuron=None, port="excitatory", steps=60, dt=0.5, weight=0.01, signal=None, **connect):
    net, x = start(1, dt)
    h = net.population("h", size=1, neuron=neuron or snn.COBA_LIF())
    k = net.connect(x, getattr(h, port), name="k", synapse=synapse, weight=[[weight]], **connect)
    return trace(net, steps, signal or k.signal.id, {"x": (torch.arange(steps) == 0).view(-1, 1, 1)})[:, 0]


@pytest.mark.parametrize("dt", [0.25, 1.0])
@pytest.mark.parametrize("model", [snn.CUBA_LIF, snn.COBA_LIF])
def test_passive_decay_is_exponential(model, dt, backend, device):
    taus = np.array([5.0, 20.0, 33.0])
    net, _ = alone(model(tau_mem=taus * ms, resting_mv=-70, initial_voltage_mv=-55), 3, dt)
    time = dt * np.arange(1, 31)[:, None]
    np.testing.assert_allclose(
        trace(net, 30, backend=backend, device=device), -70 + 15 * np.exp(-time / taus), atol=5e-4
    )


@pytest.mark.parametrize("dt", [0.25, 1.0])
def test_the_lif_fires_at_its_closed_form_rate(dt, backend, device):
    currents = np.array([0.7, 1.3, 2.1, 4.4, 9.0])
    net, x = start(1, dt, "continuous")
    h = net.population("h", size=5, neuron=snn.LIF(refractory=2 * ms))
    net.connect(x, h.excitatory, name="k", synapse=snn.Direct(), weight=currents[None])
    steps = round(40 / dt)
    fired = trace(net, steps, "h.spikes", {"x": torch.ones(steps, 1, 1, device=device)}, backend, device)
    assert not fired[:, 0].any()  # below the rheobase of 0.75 nA
    for cell, current in enumerate(currents[1:], 1):
        interval = 2 + 20 * math.log(20 * current / (20 * current - 15))
        assert set(np.diff(fired[:, cell].nonzero()[0])) == {math.ceil(interval / dt)}


def test_conductances_pull_towards_their_weighted_reversal():
    net, x = start(1, 1.0, "continuous")
    neuron = snn.COBA_LIF(excitatory_reversal_mv=10, inhibitory_reversal_mv=-90, leak_us=100 * snn.nS, bias_na=0.5)
    h = net.population("h", size=1, neuron=neuron, spiking=False)
    share = 1 - math.exp(-1 / 2)
    net.connect(x, h.excitatory, name="e", synapse=snn.AMPA(), weight=[[0.3 * share]])
    net.connect(x, h.inhibitory, name="i", synapse=snn.AMPA(), weight=[[0.1 * share]])
    final = trace(net, 60, inputs={"x": torch.ones(60, 1, 1)})[-1, 0]
    assert final == pytest.approx((0.1 * -65 + 0.3 * 10 + 0.1 * -90 + 0.5) / 0.5, abs=1e-3)


@pytest.mark.parametrize(
    "neuron",
    [snn.LIF(), snn.COBA_LIF(), snn.LeakyIntegrator(), snn.ALIF(), snn.AdLIF(), snn.AdEx(), snn.Izhikevich()],
    ids=repr,
)
@pytest.mark.parametrize("synapse", [snn.Delta(), snn.ExponentialCurrent()], ids=repr)
def test_every_neuron_obeys_both_ports(neuron, synapse):
    up, down, rest = (
        one_spike(synapse, neuron, port, 2, weight=weight, signal="h.voltage")[0]
        for port, weight in (("excitatory", 2.0), ("inhibitory", 2.0), ("excitatory", 0.0))
    )
    assert up - rest == pytest.approx(rest - down, abs=1e-4)
    assert up - rest == pytest.approx(2.0, abs=1e-4) if isinstance(synapse, snn.Delta) else up > rest


def test_a_spike_arrives_whole_after_its_delay_and_decays():
    g = one_spike(snn.GABA(tau=7 * ms), delay=1.5 * ms)
    assert not g[:3].any()
    np.testing.assert_allclose(g[3:], 0.01 * np.exp(-0.5 * np.arange(57) / 7), rtol=1e-5)


def test_the_double_exponential_has_its_shape_and_area():
    g = one_spike(snn.DoubleExponential(tau_rise=1 * ms, tau_decay=4 * ms), steps=120)
    shape = np.exp(-0.5 * np.arange(1, 121) / 4) - np.exp(-0.5 * np.arange(1, 121))
    np.testing.assert_allclose(g / g.max(), shape / shape.max(), atol=1e-5)
    assert g.sum() == pytest.approx(one_spike(snn.AMPA(tau=4 * ms), steps=120).sum(), rel=1e-4)


def test_equal_time_constants_give_an_alpha_function():
    g = one_spike(snn.DoubleExponential(tau_rise=3 * ms, tau_decay=3 * ms))
    alpha = np.arange(1, 61) * np.exp(-0.5 * np.arange(60) / 3)
    np.testing.assert_allclose(g / g.max(), alpha / alpha.max(), atol=1e-5)


@pytest.mark.parametrize("voltage", [-80, -20])
def test_depolarisation_lifts_the_nmda_block(voltage):
    neuron = snn.COBA_LIF(initial_voltage_mv=voltage, threshold_mv=0)
    blocked, free = (one_spike(snn.NMDA(magnesium_mm=mg), neuron, steps=1)[0] for mg in (1.2, 0))
    assert blocked / free == pytest.approx(1 / (1 + 1.2 / 3.57 * math.exp(-0.062 * voltage)), rel=1e-5)


def test_a_subtractive_reset_keeps_the_overshoot_through_the_refractory_period():
    v = one_spike(snn.Delta(), snn.LIF(reset="subtract", refractory=1 * ms), weight=19.0, signal="h.voltage")
    np.testing.assert_allclose(v[:4], [-61, -61, -61, -65 + 4 * math.exp(-0.5 / 20)], atol=1e-4)


def test_an_adaptive_threshold_jumps_and_relaxes():
    a = one_spike(snn.Delta(), snn.ALIF(tau_adapt=30 * ms, adaptation_mv=2), weight=20.0, signal="h.adaptation")
    np.testing.assert_allclose(a, 2 * np.exp(-0.5 * np.arange(60) / 30), rtol=1e-5)
    fired = trace(alone(snn.ALIF(bias_na=2.0))[0], 120, "h.spikes")[:, 0].nonzero()[0]
    assert np.diff(fired)[-1] > np.diff(fired)[0]


def _adex(_, y):
    v, w = y
    return [
        (-0.03 * (v + 70.6) + 0.06 * math.exp(min((v + 50.4) / 2, 20)) - w + 1.5) / 0.281,
        (0.004 * (v + 70.6) - w) / 144,
    ]


@pytest.mark.parametrize(
    ("neuron", "slope", "first", "peak", "reset"),
    [
        (snn.AdEx(bias_na=1.5), _adex, [-70.6, 0], -40.4, lambda w: [-70.6, w + 0.0805]),
        (
            snn.AdLIF(bias_na=3.0),
            lambda _, y: [-(y[0] + 65) / 20 + 3 - y[1], (0.05 * (y[0] + 65) - y[1]) / 100],
            [-65, 0],
            -50,
            lambda w: [-65, w + 0.1],
        ),
        (
            snn.Izhikevich(bias_na=25.0),
            lambda _, y: [0.04 * y[0] ** 2 + 5 * y[0] + 165 - y[1], 0.02 * (0.2 * y[0] - y[1])],
            [-65, -13],
            30,
            lambda u: [-65, u + 8],
        ),
    ],
    ids=["adex", "adlif", "izhikevich"],
)
def test_spike_times_match_an_ode_solver(neuron, slope, first, peak, reset):
    def crossing(_, y):
        return y[0] - peak

    crossing.terminal = True
    times, y = [0.0], first
    for _ in range(3):
        solution = solve_ivp(slope, (times[-1], 100), y, events=crossing, rtol=1e-8, atol=1e-8)
        times.append(solution.t[-1])
        y = reset(solution.y[1, -1])
    fired = trace(alone(neuron, dt=0.02)[0], round(times[-1] / 0.02) + 20, "h.spikes")[:, 0].nonzero()[0]
    np.testing.assert_allclose(0.02 * (fired + 1), times[1:], atol=0.2)


@pytest.mark.parametrize("dt", [0.5, 2.0])
@pytest.mark.parametrize("model", [snn.LIF, snn.COBA_LIF])
def test_noise_has_the_stated_deviation_at_any_dt(model, dt):
    v = trace(alone(model(tau_mem=5 * ms, noise_mv=2.0), 100, dt)[0], round(40 / dt), batch=50)[-1]
    assert v.std() == pytest.approx(2.0, rel=0.04)
    assert v.mean() == pytest.approx(-65, abs=0.1)


@pytest.mark.parametrize(
    ("surrogate", "formula"),
    [
        (snn.FastSigmoid(slope=2), lambda u: 2 / (1 + 2 * abs(u)) ** 2),
        (snn.ArcTan(slope=2, gain=0.5), lambda u: 1 / (1 + (2 * math.pi * u) ** 2)),
        (snn.Triangle(slope=0.5), lambda u: 0.5 * np.maximum(0, 1 - 0.5 * abs(u))),
        (snn.Boxcar(slope=0.5), lambda u: 0.5 * (abs(u) < 1)),
    ],
    ids=["fast_sigmoid", "arctan", "triangle", "boxcar"],
)
def test_a_spike_has_the_derivative_of_its_surrogate(surrogate, formula):
    distance = np.array([-3.0, -0.75, 0.0, 0.25, 1.5])
    net, x = start(1)
    h = net.population("h", size=5, neuron=snn.LIF(resting_mv=0, reset_mv=0, threshold_mv=4))
    net.connect(x, h.excitatory, name="k", synapse=snn.Delta(), weight=4 + distance[None])
    model = reference(net, surrogate=surrogate)
    count = model({"x": torch.ones(1, 1, 1)}, count=["h"]).counts["h"]
    count.sum().backward()
    assert count.tolist() == [[0, 0, 1, 1, 1]]
    np.testing.assert_allclose(model.parameter("k.weight").grad[0], formula(distance), rtol=1e-5)
    assert snn.Surrogate.from_json(surrogate.to_json()) == surrogate


LONG = 1e9 * ms
AT_ZERO = {"resting_mv": 0, "reset_mv": 0, "threshold_mv": 100}
SLOW_CELLS = {
    # The cell, the signal, and its value after 16 ms of 0.5 nA when nothing leaks.
    "cuba": (snn.CUBA_LIF(tau_mem=LONG, **AT_ZERO), "voltage", 8),
    "cuba bias": (snn.CUBA_LIF(tau_mem=1e7 * ms, bias_na=0.25, **AT_ZERO), "voltage", 12),
    "coba": (snn.COBA_LIF(tau_mem=LONG, **AT_ZERO), "voltage", 8),
    "integrator": (snn.LeakyIntegrator(tau=LONG, bias_na=0.25), "voltage", 12e-9),
    "recovery": (snn.AdLIF(tau_mem=LONG, tau_adapt=LONG, coupling_us=1, **AT_ZERO), "recovery", 68e-9),
}


@pytest.mark.parametrize("case", SLOW_CELLS)
def test_a_very_long_time_constant_keeps_its_input(case, backend, device):
    (neuron, signal, expected), (net, x) = SLOW_CELLS[case], start(1, 1.0, "continuous")
    h = net.population("h", size=1, neuron=neuron)
    net.connect(x, h.excitatory, name="k", synapse=snn.Direct(), weight=[[0.5]])
    found = trace(net, 16, f"h.{signal}", {"x": torch.ones(16, 1, 1, device=device)}, backend, device)
    assert found[-1, 0] == pytest.approx(expected, rel=1e-5, abs=0)


def test_a_very_slow_rise_and_noise_are_not_lost():
    opened = one_spike(snn.DoubleExponential(tau_rise=LONG, tau_decay=LONG), steps=4, dt=1.0, weight=1.0)
    np.testing.assert_allclose(opened, 1e-9 * np.arange(1, 5), rtol=1e-5)
    for model in (snn.CUBA_LIF, snn.COBA_LIF):
        torch.manual_seed(0)
        net, _ = alone(model(tau_mem=LONG, noise_mv=1e4, **AT_ZERO), 4000)
        assert trace(net, 1).std() == pytest.approx(1e4 * math.sqrt(2e-9), rel=0.05)
