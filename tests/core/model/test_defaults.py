import pytest
import torch
import torch.nn.functional as F

import snn
from tests.core.networks import layer, reference, spikes, start

PAIRS = [
    (snn.LIF(), snn.ExponentialCurrent()),
    (snn.LIF(resting_mv=0, reset_mv=0, threshold_mv=1), snn.Delta()),
    (snn.COBA_LIF(), snn.AMPA()),
    (snn.ALIF(), snn.ExponentialCurrent()),
    (snn.AdLIF(), snn.Delta()),
    (snn.AdEx(), snn.ExponentialCurrent()),
    (snn.Izhikevich(), snn.ExponentialCurrent()),
]


@pytest.mark.parametrize(("neuron", "synapse"), PAIRS, ids=lambda model: type(model).__name__)
def test_a_default_recurrent_network_fires_and_its_gradient_fades_with_time(neuron, synapse):
    model = reference(layer(neuron, synapse, width=100, size=64, dt=0.5))
    x = spikes(400, 2, 100, density=0.025 * 0.5).float().requires_grad_()
    fired = model({"x": x}, record=["h.spikes"]).recordings["h.spikes"]
    fired[-50:].sum().backward()
    assert 10 < fired.mean() * 2000 < 100
    assert 0 < x.grad[:50].norm() < x.grad[-100:].norm()


@pytest.mark.parametrize("width", [1, 10, 1000])
@pytest.mark.parametrize("signal_type", ["spikes", "continuous"])
def test_default_weights_fire_at_any_fan_in(width, signal_type):
    synapse = snn.Direct() if signal_type == "continuous" else None
    model = reference(layer(None, synapse, width=width, size=40, recurrent=False, signal_type=signal_type))
    x = spikes(150, 8, width, 0.025) if signal_type == "spikes" else spikes(1, 8, width, 0.5).expand(150, -1, -1)
    with torch.no_grad():
        assert 5 < model({"x": x}, count=["h"]).counts["h"].mean() / 0.15 < 200


@pytest.mark.parametrize("kind", ["MeanVoltage", "FinalVoltage", "SpikeCount", "SpikeRate"])
def test_a_first_network_learns_with_every_default(kind):
    net, x = start(20)
    h = net.population("h", size=32, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.ExponentialCurrent())
    window = {"duration": 0.04} if kind == "SpikeRate" else {}
    net.output("y", getattr(snn.readouts, kind)(source=h.spikes, classes=2, name="out", **window))
    model, labels = reference(net), torch.arange(32) % 2
    preferred = torch.arange(20) % 2 == labels[:, None]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for update in range(15):
        scores = model({"x": spikes(40, 32, 20, 0.1, seed=update) & preferred}).outputs["y"]
        optimizer.zero_grad()
        F.cross_entropy(scores, labels).backward()
        optimizer.step()
        model.constrain_()
    assert (scores.argmax(1) == labels).float().mean() >= 0.9


@pytest.mark.parametrize(("feeds", "low", "high"), [(None, 0.03, 0.3), ("cells", 0.5, 3), ("a map", 0.5, 3)])
def test_a_leaky_integrator_starts_quiet_unless_it_drives_other_cells(feeds, low, high):
    net, x = start(200)
    filters = net.population("filters", size=20, neuron=snn.LeakyIntegrator())
    net.connect(x, filters.excitatory, name="x_filters", synapse=snn.Delta())
    net.output("y", filters.voltage)
    if feeds:
        h = net.population("h", size=3, neuron=snn.LIF())
        source = filters.voltage if feeds == "cells" else snn.ops.linear(filters.voltage, size=4, name="map")
        net.connect(source, h.excitatory, name="filters_h", synapse=snn.Direct())
        net.expose(h.spikes)
    with torch.no_grad():
        voltage = reference(net)({"x": spikes(100, 4, 200, 0.025)}).outputs["y"][50:]
    assert low < voltage.square().mean().sqrt() < high


def test_ping_fires_in_a_gamma_rhythm_at_its_defaults():
    net, x = start(400, dt=0.25)
    cell = snn.components.ping(net, name="cell", n_e=80, n_i=20, source=x)
    net.expose(cell.E.spikes, name="E")
    with torch.no_grad():
        activity = reference(net)({"x": spikes(1000, 8, 400, 0.025 * 0.25)}).recordings["E"].mean(2)
    windowed = (activity - activity.mean(0)) * torch.hann_window(1000)[:, None]
    power = torch.fft.rfft(windowed, n=4000, dim=0).abs().square().mean(1)[:200]  # 1 Hz a bin
    assert 30 <= power.argmax() <= 80
    assert power.max() > 10 * power.median()
