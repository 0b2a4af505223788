"""Spike times and network statistics against Brian2."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import snn
from snn.recipes import vogels_abbott
from tests.core.execution.support import spike_times_of

if find_spec("brian2") is None:
    pytest.skip("Brian2 is not installed", allow_module_level=True)

from benchmarks.brian_import import brian2 as b2

b2.prefs.codegen.target = "numpy"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CELL = """
dv/dt = (g_leak * (rest - v) + {drive}) / capacitance : volt (unless refractory)
dge/dt = -ge / (5 * ms) : {unit}
dgi/dt = -gi / (10 * ms) : {unit}
"""
CURRENT = CELL.format(drive="ge - gi", unit="amp")
CONDUCTANCE = CELL.format(drive="ge * (0 * mV - v) + gi * (-80 * mV - v)", unit="siemens")
CONSTANTS = {"g_leak": 10 * b2.nS, "capacitance": 200 * b2.pF, "rest": -60 * b2.mV}


def brian_spikes(equations, size, x, links, *, dt_ms, refractory_ms):
    """Runs cells fed by the spikes `x`. A link is (from the input?, variable, weights with their unit, delay in ms)."""
    dt = dt_ms * b2.ms
    cells = b2.NeuronGroup(
        size,
        equations,
        threshold="v >= -50 * mV",
        reset="v = rest",
        refractory=refractory_ms * b2.ms,
        method="exponential_euler",
        namespace=CONSTANTS,
        dt=dt,
    )
    cells.v = CONSTANTS["rest"]
    steps, channels = np.nonzero(x)
    source = b2.SpikeGeneratorGroup(x.shape[1], channels, steps * dt, dt=dt)
    monitor = b2.SpikeMonitor(cells)
    network = b2.Network(cells, source, monitor)
    for external, variable, weight, unit, delay_ms in links:
        pre = source if external else cells
        synapses = b2.Synapses(
            pre, cells, "w : 1", on_pre=f"{variable} += w * {unit}", delay=delay_ms * b2.ms, namespace={}, dt=dt
        )
        i, j = np.nonzero(weight)
        synapses.connect(i=i, j=j)
        synapses.w = weight[i, j]
        network.add(synapses)
    network.run(len(x) * dt, namespace={})
    spikes = np.zeros((len(x), size), dtype=bool)
    spikes[np.rint(monitor.t / dt).astype(int), monitor.i] = True
    return spikes


@pytest.mark.parametrize("dt_ms", [0.1, 0.5])
@pytest.mark.parametrize("conductance", [False, True], ids=["current", "conductance"])
def test_recurrent_cells_with_delays_and_refractoriness_agree_on_spike_times(conductance, dt_ms):
    rng, size, channels = np.random.default_rng(0), 20, 30
    x = rng.random((round(200 / dt_ms), channels)) < 40 * dt_ms / 1000
    scale, others = 0.002 if conductance else 0.1, 1 - np.eye(size)
    links = [
        (True, "ge", scale * rng.random((channels, size)), 1.0),
        (False, "ge", 0.3 * scale * rng.random((size, size)) * others, 2.5),
        (False, "gi", 0.4 * scale * rng.random((size, size)) * others, 1.5),
    ]

    net = snn.Network("cells", dt=dt_ms * snn.ms)
    source = net.input("x", shape=("time", "batch", channels), signal_type="spikes")
    model, synapse = (snn.COBA_LIF, snn.AMPA) if conductance else (snn.CUBA_LIF, snn.ExponentialCurrent)
    neuron = model(tau_mem=20 * snn.ms, capacitance_nf=0.2, resting_mv=-60, reset_mv=-60, refractory=3 * snn.ms)
    cells = net.population("cells", size=size, neuron=neuron)
    for i, (external, variable, weight, delay_ms) in enumerate(links):
        port, tau_ms = (cells.excitatory, 5) if variable == "ge" else (cells.inhibitory, 10)
        pre, delay = source if external else cells.spikes, delay_ms * snn.ms
        net.connect(pre, port, name=f"link{i}", synapse=synapse(tau=tau_ms * snn.ms), weight=weight, delay=delay)
    net.output("spikes", cells.spikes)
    bundle, inputs = snn.compile(net), {"x": torch.from_numpy(x)[:, None]}
    precise = snn.Model(bundle, backend="reference").double()
    with torch.no_grad():
        single, double = (model(inputs).outputs["spikes"][:, 0] for model in (snn.Model(bundle), precise))

    # Brian2 delivers a spike after the step's integration, and counts the step of the spike as refractory.
    unit = "usiemens" if conductance else "namp"
    links = [(external, variable, weight, unit, delay_ms - dt_ms) for external, variable, weight, delay_ms in links]
    theirs = brian_spikes(CONDUCTANCE if conductance else CURRENT, size, x, links, dt_ms=dt_ms, refractory_ms=3 + dt_ms)
    assert theirs.sum() > 100
    np.testing.assert_array_equal(double.numpy(), theirs)
    (cell, step), (their_cell, their_step) = np.nonzero(single.numpy().T), np.nonzero(theirs.T)
    np.testing.assert_array_equal(cell, their_cell)
    assert abs(step - their_step).max() <= 1


def vogels_abbott_in_both(seed, duration_ms):
    """The recipe's spikes, and Brian2's for the same connections, stimulus and nominal constants."""
    model = snn.Model(snn.compile(vogels_abbott.network(seed)), seed=seed, backend="cpu")
    x = vogels_abbott.stimulus(duration_ms, seed)
    with torch.no_grad():
        ours = model({"kick": x}, spike_times=["E", "I"]).spike_times
    sizes = {"kick": vogels_abbott.CHANNELS} | {name: spikes.size for name, spikes in ours.items()}

    def matrix(pre, post):
        edges, weight = model.connections(f"{pre}_{post}"), torch.zeros(sizes[pre], sizes[post])
        weight[edges.sources, edges.targets] = model.parameter(f"{pre}_{post}.weight").detach()
        return weight.numpy()

    kick, e, i = (np.hstack([matrix(pre, post) for post in "EI"]) for pre in sizes)
    links = [
        (True, "ge", kick, "usiemens", 0),
        (False, "ge", np.vstack([e, 0 * i]), "usiemens", vogels_abbott.DT_MS),
        (False, "gi", np.vstack([0 * e, i]), "usiemens", vogels_abbott.DT_MS),
    ]
    theirs = brian_spikes(
        CONDUCTANCE, kick.shape[1], x[:, 0].numpy(), links, dt_ms=vogels_abbott.DT_MS, refractory_ms=5
    )
    return list(ours.values()), [spike_times_of(theirs[:, None], vogels_abbott.DT_MS)]


def test_vogels_abbott_network_agrees_on_rate_and_interval_variability():
    ours, theirs = map(vogels_abbott.statistics, vogels_abbott_in_both(seed=0, duration_ms=1000))
    assert theirs.rate_hz > 5 and theirs.variability > 1
    assert ours.rate_hz == pytest.approx(theirs.rate_hz, rel=0.1)
    assert ours.variability == pytest.approx(theirs.variability, rel=0.1)
