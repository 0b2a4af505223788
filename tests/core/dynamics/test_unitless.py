import pytest
import torch

import snn
from snn import Learnable, SnnError
from tests.core.networks import layer, reference, spikes, start


def run_one(cell, drive, dt=1.0, synapse=None):
    net, x = start(1, dt, "continuous")
    h = net.population("h", size=1, neuron=cell)
    net.connect(x, h.excitatory, name="x_h", synapse=synapse or snn.Delta(), weight=1.0)
    net.expose(h.spikes, h.voltage)
    found = reference(net)({"x": torch.tensor(drive)[:, None, None]}).recordings
    return found["h_spikes"].flatten().tolist(), found["h_voltage"].flatten().tolist()


@pytest.mark.parametrize("dt", [0.1, 10.0])
@pytest.mark.parametrize("synapse", [snn.Delta(), snn.Direct()], ids=repr)
@pytest.mark.parametrize(
    ("reset", "voltages"),
    [("subtract_next_step", [1, 1.5, -0.25]), ("subtract", [1, 0.5, 0.25]), ("hard", [1, 0, 0])],
)
def test_each_reset_by_hand_at_any_time_step(reset, voltages, synapse, dt):
    assert run_one(snn.Leaky(0.5, reset=reset), [1.0, 1.0, 0.0], dt, synapse) == ([0, 1, 0], voltages)


def test_without_a_leak_a_subtracting_cell_loses_no_charge():
    fired, voltages = run_one(snn.IF(threshold=2, reset="subtract"), [0.75] * 30)
    assert sum(fired) == 11 and 2 * sum(fired) + voltages[-1] == 0.75 * 30


@pytest.mark.parametrize("dt", [0.1, 1.0, 5.0])
@pytest.mark.parametrize("cell", [snn.Leaky(0.5), snn.Leaky(0.9), snn.Leaky(0.99, threshold=4), snn.IF()], ids=repr)
def test_default_weights_fire(cell, dt):
    model = reference(layer(cell, snn.Delta(), width=100, size=64, dt=dt))
    with torch.no_grad():
        counts = model({"x": spikes(round(100 / dt), 2, 100, 0.025 * dt)}, count=["h"]).counts["h"]
    assert 1 < counts.mean() < 0.4 * round(100 / dt)  # from 10 Hz to a spike in four steps of ten


def test_a_bundle_keeps_the_cells(tmp_path):
    cell = snn.Leaky(Learnable(torch.linspace(0.5, 1, 5)), threshold=0.5, reset="hard")
    snn.compile(layer(cell, snn.Delta())).write(tmp_path / "bundle")
    graph = snn.load_bundle(tmp_path / "bundle").graph
    assert graph.populations["h"].neuron == cell and graph.parameters["h.beta"].constraint.limits == (0, 1)


def test_beta_needs_no_keyword():
    assert snn.Leaky(0.8) == snn.Leaky(beta=0.8) and repr(snn.Leaky(0.9, reset="hard")) == (
        "Leaky(beta=0.9, reset='hard')"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: snn.Leaky(1.1), r"Leaky\(beta=\).*from 0 to 1, got 1.1"),
        (lambda: snn.Leaky(Learnable(-0.1)), "from 0 to 1"),
        (lambda: snn.Leaky(snn.Normal(0.9, 0.1)), "from 0 to 1, but Normal"),
        (lambda: snn.Leaky(20 * snn.ms), "plain number"),
        (lambda: snn.Leaky(0.9, 1.0), "keywords only, but for beta"),
        (lambda: snn.Leaky([[0.5], [0.5, 0.6]]), "regular shape"),
        (lambda: snn.IF(beta=0.9), "unknown keyword 'beta'"),
        (lambda: snn.IF(reset="zero"), "'hard'.*got 'zero'"),
    ],
)
def test_a_bad_keyword_is_named(make, message):
    with pytest.raises(SnnError, match=message):
        make()
