"""A fly's connectome, loaded as a SciPy matrix, against Brian2, spike for spike."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import snn
from snn import ms, mV

if find_spec("brian2") is None:
    pytest.skip("Brian2 is not installed", allow_module_level=True)

from benchmarks.brian_import import brian2 as b2

b2.prefs.codegen.target = "numpy"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Weights are multiples of 1/4 mV, so their sums are exact in any order.
DT_MS, STEPS, SYNAPSE_MV, ODOUR_MV, THRESHOLD_MV, REFRACTORY_MS = 0.5, 400, 0.25, 8, 7.1, 2
SEED = 2  # of the input and the delays; it keeps every voltage clear of the threshold


@pytest.fixture(scope="module")
def circuit(real_data):
    """The signed [source, target] weights, each source's delay, the cells that take input, and that input."""
    data, rng = np.load(real_data / "mushroom_body.npz"), np.random.default_rng(SEED)
    size, driven = len(data["indptr"]) - 1, data["pn_idx"]
    weights = csr_array((SYNAPSE_MV * data["data"], data["indices"], data["indptr"]), shape=(size, size))
    odour = rng.random((STEPS, len(driven))) < 100 * DT_MS / 1000
    return weights, DT_MS * rng.integers(1, 9, size), driven, odour


@pytest.fixture(scope="module")
def brian(circuit):
    """Brian2's spikes as steps and cells, and the closest that any voltage came to the threshold, in mV."""
    weights, delays_ms, driven, odour = circuit
    dt, edges = DT_MS * b2.ms, weights.tocoo()
    cells = b2.NeuronGroup(
        weights.shape[0],
        "dv/dt = -v / (20 * ms) : 1 (unless refractory)",
        threshold=f"v >= {THRESHOLD_MV}",
        reset="v = 0",
        refractory=(REFRACTORY_MS + DT_MS) * b2.ms,  # Brian2 counts the step of the spike
        method="exact",
        dt=dt,
    )
    steps, channels = np.nonzero(odour)
    source = b2.SpikeGeneratorGroup(len(driven), channels, steps * dt, dt=dt)
    feed = b2.Synapses(source, cells, on_pre=f"v += {ODOUR_MV}", dt=dt)
    feed.connect(i=np.arange(len(driven)), j=driven)
    wiring = b2.Synapses(cells, cells, "w : 1", on_pre="v += w", dt=dt)
    wiring.connect(i=edges.row, j=edges.col)
    wiring.w, wiring.delay = edges.data, (delays_ms[edges.row] - DT_MS) * b2.ms
    spikes, voltages = b2.SpikeMonitor(cells), b2.StateMonitor(cells, "v", True, when="before_thresholds", dt=dt)
    network = b2.Network(cells, source, feed, wiring, spikes, voltages)
    # Jumps arrive before the threshold is tested, as they do here. That adds a step to each of Brian2's delays.
    network.schedule = ["start", "groups", "synapses", "thresholds", "resets", "end"]
    network.run(STEPS * dt, namespace={})
    return np.rint(spikes.t / dt).astype(int), np.array(spikes.i), abs(voltages.v - THRESHOLD_MV).min()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_mushroom_body_gives_brian2s_spikes(circuit, brian, backend):
    (weights, delays_ms, driven, odour), (steps, cells, margin_mv) = circuit, brian
    assert margin_mv > 1e-4, "float32 rounding could flip a spike"
    assert (~np.isin(cells, driven)).sum() > 500 and (weights[np.unique(cells)].data < 0).any()

    net = snn.Network("mushroom_body", dt=DT_MS * ms)
    x = net.input("odour", shape=("time", "batch", len(driven)), signal_type="spikes")
    cell = snn.LIF(tau_mem=20 * ms, resting_mv=0, reset_mv=0, threshold_mv=THRESHOLD_MV, refractory=REFRACTORY_MS * ms)
    body = net.population("body", size=weights.shape[0], neuron=cell)
    feed = {"connectivity": snn.Edges(np.arange(len(driven)), driven), "weight": ODOUR_MV * mV, "delay": DT_MS * ms}
    net.connect(x, body.excitatory, name="feed", synapse=snn.Delta(), **feed)
    wiring = {"weight": weights, "delay": delays_ms[:, None] * ms, "allow_autapses": True}
    net.connect(body.spikes, body.excitatory, name="wiring", synapse=snn.Delta(), **wiring)
    inputs = {"odour": torch.from_numpy(odour)[:, None]}
    spec = snn.ExecutionSpec(
        bundle=snn.compile(net), inputs=inputs, spike_times=["body"], backend=backend, device="cpu"
    )
    ours = snn.simulate(spec).spike_times["body"]
    np.testing.assert_array_equal(ours.steps, steps)
    np.testing.assert_array_equal(ours.cells, cells)
