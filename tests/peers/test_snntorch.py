"""Networks pass to and from snnTorch through NIR, and fire the same spikes on both sides."""

import numpy as np
import pytest
import torch

import snn

nir = pytest.importorskip("nir")
st = pytest.importorskip("snntorch")
pytest.importorskip("nirtorch")

from snntorch.export_nir import export_to_nir  # noqa: E402
from snntorch.import_nir import import_from_nir  # noqa: E402

STEPS, BATCH, INPUTS, HIDDEN, OUTPUTS = 200, 3, 12, 16, 5
THEIR_DT = 0.1 * snn.ms  # written into snnTorch's importer and exporter
HARD = {"reset_mechanism": "zero", "reset_delay": False}


def spike_trains():
    return (torch.rand(STEPS, BATCH, INPUTS, generator=torch.Generator().manual_seed(1)) < 0.3).float()


def their_network(kind, reset):
    """Two layers with biases, and a different decay in each cell."""
    with torch.random.fork_rng():
        torch.manual_seed(0)

        def cells(size):
            return {"beta": torch.linspace(0.6, 0.95, size), "threshold": torch.ones(size), "init_hidden": True}

        if kind == "Leaky":
            hidden = st.Leaky(**cells(HIDDEN), **reset)
        elif kind == "Synaptic":
            hidden = st.Synaptic(alpha=torch.linspace(0.8, 0.5, HIDDEN), **cells(HIDDEN), **reset)
        elif kind == "RLeaky":
            hidden = st.RLeaky(linear_features=HIDDEN, **cells(HIDDEN), **reset)
        else:
            hidden = st.RSynaptic(alpha=0.6, linear_features=HIDDEN, **cells(HIDDEN), **reset)
        first, second = torch.nn.Linear(INPUTS, HIDDEN), torch.nn.Linear(HIDDEN, OUTPUTS)
        first.weight.data += 0.04
        second.weight.data += 0.1
        return torch.nn.Sequential(first, hidden, second, st.Leaky(**cells(OUTPUTS), **reset))


def exported(kind, reset):
    return export_to_nir(their_network(kind, reset), torch.zeros(1, INPUTS), ignore_dims=[0])


def run_here(net, x):
    with torch.no_grad():
        return snn.Model(snn.compile(net), backend="reference")({"input": x}).outputs["output"]


def assert_same_spikes(ours, theirs):
    assert 30 < theirs.sum() < 0.8 * theirs.numel()
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("dt_ms", [0.1, 1.0])
@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [(kind, HARD, "hard") for kind in ("Leaky", "Synaptic", "RLeaky")]
    + [(kind, {}, "subtract_next_step") for kind in ("Leaky", "Synaptic", "RLeaky", "RSynaptic")],
)
def test_their_export_fires_the_same_spikes_here(kind, theirs, ours, dt_ms, tmp_path):
    nir.write(tmp_path / "model.nir", exported(kind, theirs))
    net = snn.nir.from_nir(tmp_path / "model.nir", dt=dt_ms * snn.ms, peer_dt=THEIR_DT, reset=ours)
    x, module = spike_trains(), their_network(kind, theirs)
    with torch.no_grad():
        assert_same_spikes(run_here(net, x), torch.stack([module(step) for step in x]))


@pytest.mark.parametrize("dt_ms", [0.05, 0.2])
def test_their_export_keeps_its_physical_time_constants_at_another_step(dt_ms):
    """Here the graph runs at a new dt. There the same equations are stepped by forward Euler at that dt."""
    module, ratio = their_network("Leaky", HARD), dt_ms / 0.1
    for linear, cells in (module[:2], module[2:]):
        cells.beta = 1 - ratio * (1 - cells.beta)
        linear.weight.data *= ratio
        linear.bias.data *= ratio
    x = spike_trains()
    ours = run_here(snn.nir.from_nir(exported("Leaky", HARD), dt=dt_ms * snn.ms), x)
    with torch.no_grad():
        assert_same_spikes(ours, torch.stack([module(step) for step in x]))


def our_model(dt_ms, synapse, recurrent):
    """Ordinary cells in mV, at rest at -65, with a bias current and an inhibitory projection."""
    rng = np.random.default_rng(0)
    net = snn.Network("ours", dt=dt_ms * snn.ms)
    x = net.input("x", shape=("time", "batch", INPUTS), signal_type="spikes")
    h = net.population("h", size=HIDDEN, neuron=snn.CUBA_LIF(tau_mem=np.linspace(5, 20, HIDDEN) * snn.ms))
    y = net.population("y", size=OUTPUTS, neuron=snn.CUBA_LIF(tau_mem=10 * snn.ms, bias_na=1.0))
    scale = 1.0 if synapse == snn.Delta() else 0.3 / dt_ms**0.5
    net.connect(x, h.excitatory, name="x_h", synapse=synapse, weight=scale * rng.normal(0.6, 1, (INPUTS, HIDDEN)))
    net.connect(h.spikes, y.excitatory, name="h_y", synapse=snn.Delta(), weight=rng.normal(2, 2, (HIDDEN, OUTPUTS)))
    if recurrent:
        weight = scale * rng.uniform(0, 0.5, (HIDDEN, HIDDEN)) * (1 - np.eye(HIDDEN))
        net.connect(h.spikes, h.inhibitory, name="h_h", synapse=synapse, weight=weight)
    net.output("out", y.spikes)
    return snn.Model(snn.compile(net), backend="reference")


@pytest.mark.parametrize("dt_ms", [0.1, 1.0])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("synapse", [snn.Delta(), snn.ExponentialCurrent(tau=4 * snn.ms)], ids=repr)
def test_our_export_fires_the_same_spikes_there(synapse, recurrent, dt_ms, tmp_path):
    model, x = our_model(dt_ms, synapse, recurrent), spike_trains()
    snn.nir.to_nir(model, tmp_path / "model.nir", peer_dt=THEIR_DT)
    module, state, theirs = import_from_nir(nir.read(tmp_path / "model.nir")), None, []
    with torch.no_grad():
        for step in x:
            spikes, state = module(step, state)
            theirs.append(spikes)
        assert_same_spikes(model({"x": x}).outputs["out"], torch.stack(theirs))
