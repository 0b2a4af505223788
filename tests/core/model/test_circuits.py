"""Sparse circuits through a model: shared synapses, backgrounds, spike times and gradients."""

import numpy as np
import pytest
import torch

import snn
from snn import Hz, ms, mV, nA


def circuit(exposed=(), synapse=snn.ExponentialCurrent(tau=3 * ms), size=60):  # noqa: B008
    net = snn.Network("circuit", dt=1 * ms)
    cell = snn.LIF(refractory=2 * ms, initial_voltage_mv=snn.Uniform(-65 * mV, -50 * mV))
    a, b = (net.population(name, size=size, neuron=cell) for name in "ab")
    for post in a, b:
        net.poisson(post.excitatory, name=f"to_{post.id}", sources=50, rate=20 * Hz, weight=0.25 * nA, synapse=synapse)
        for pre, port in (a, post.excitatory), (b, post.excitatory), (b, post.inhibitory):
            name = f"{pre.id}{post.id}_{port.name[0]}"
            weight, delay = snn.Uniform(0 * nA, 0.3 * nA), snn.Uniform(1 * ms, 6 * ms)
            options = {"connectivity": snn.FixedTotal(8 * size), "weight": weight, "delay": delay}
            projection = net.connect(pre.spikes, port, name=name, synapse=synapse, **options)
            if name in exposed:
                net.expose(projection.current, name=name)
    net.output("count", snn.readouts.SpikeCount(source=b.spikes, classes=2, name="out"))
    return snn.compile(net)


@pytest.mark.parametrize("synapse", [snn.ExponentialCurrent(tau=3 * ms), snn.DoubleExponentialCurrent()])
def test_a_shared_synapse_gives_what_separate_ones_do(synapse):
    shared, apart = (
        snn.Model(circuit(exposed, synapse)).double()({}, steps=100, seed=1, record=["a.spikes", "a.voltage"])
        for exposed in ((), ("aa_e", "ba_e", "ab_e", "bb_e"))
    )
    assert len(shared.state) < len(apart.state) and shared.recordings["a.spikes"].sum() > 100
    torch.testing.assert_close(shared.recordings, apart.recordings)


def test_recording_one_projection_of_a_shared_synapse_changes_no_bit():
    model, scale = snn.Model(circuit()), [snn.ScaleProjection("aa_e", 2)]
    plain, full = (model({}, steps=100, seed=1, record=what, interventions=scale) for what in ("a.voltage", "full"))
    assert torch.equal(plain.recordings["a.voltage"], full.recordings["a.voltage"])
    parts = sum(full.recordings[f"{name}.current"][-1] for name in ("to_a", "aa_e", "ba_e"))
    torch.testing.assert_close(parts, plain.state["to_a + aa_e + ba_e.current"])
    with pytest.raises(snn.SnnError, match="shared its synapse"):
        model({}, plain.state, steps=1, record="aa_e.current")
    model({}, full.state, steps=1, record="aa_e.current")


def test_a_state_whose_synapses_are_shared_otherwise_is_refused():
    shared, apart = (snn.Model(circuit(exposed), backend="reference") for exposed in ((), ("aa_e",)))
    for first, second in ((shared, apart), (apart, shared)):
        with pytest.raises(snn.SnnError, match=r"share their synapses otherwise.*to_a \+ aa_e \+ ba_e"):
            second({}, first({}, steps=1).state, steps=1)


def test_the_size_of_a_run_counts_its_ring_buffers(monkeypatch):
    net = snn.Network("net", dt=0.1 * ms)
    a, b = net.population("a", size=1, neuron=snn.LIF()), net.population("b", size=1000, neuron=snn.LIF())
    wiring = {"connectivity": snn.FixedIndegree(1), "delay": snn.Uniform(1 * ms, 100 * ms)}
    net.connect(a.spikes, b.excitatory, name="ab", synapse=snn.Delta(), **wiring)
    monkeypatch.setenv("SNN_MAX_GIB", "0.1")
    with torch.no_grad(), pytest.raises(snn.SnnError, match=r"'ab' has a delay of 1,000 steps.*64 samples"):
        snn.Model(snn.compile(net))({}, steps=1, batch=64)


def test_a_stored_state_continues_a_circuit_with_the_bits_of_the_whole_run(backend, device, tmp_path):
    model = snn.Model(circuit(), backend=backend).to(device)
    with torch.no_grad():
        whole = model({}, steps=24, batch=2, seed=3, spike_times="a", record="a.spikes")
        first = model({}, steps=11, batch=2, seed=3, spike_times="a")
        snn.save_runtime_state(tmp_path / "state.npz", first.state)
        second = model({}, snn.load_runtime_state(tmp_path / "state.npz", device), steps=13, batch=2, spike_times="a")
    torch.testing.assert_close(dict(second.state), dict(whole.state), rtol=0, atol=0)
    spikes = whole.spike_times["a"]
    assert torch.equal(torch.cat([run.spike_times["a"].times_ms for run in (first, second)]), spikes.times_ms)
    listed = torch.stack([spikes.steps, spikes.samples, spikes.cells], 1)
    assert len(listed) > 20 and torch.equal(listed.long(), whole.recordings["a.spikes"].nonzero().cpu())


def test_a_background_has_the_mean_and_variance_of_its_counts_and_follows_the_seed():
    net = snn.Network("background", dt=0.1 * ms)
    cells = net.population("cells", size=500, neuron=snn.LIF())
    net.poisson(cells.excitatory, name="noise", sources=1000, rate=35 * Hz, weight=0.5 * mV, synapse=snn.Delta())
    model = snn.Model(snn.compile(net))
    one, same, other = (model({}, steps=400, seed=s, record="noise.jump").recordings["noise.jump"] for s in (1, 1, 2))
    assert torch.equal(one, same) and not torch.equal(one, other)
    assert (2 * one).mean() == pytest.approx(3.5, rel=0.01) and (2 * one).var() == pytest.approx(3.5, rel=0.02)


def test_edges_with_repeats_and_mixed_delays_train_as_dense_projections_do(backend, device):
    rng = np.random.default_rng(0)
    sources, targets, steps = rng.integers(12, size=150), rng.integers(12, size=150), rng.integers(1, 4, size=150)
    values, drive = rng.integers(-64, 128, size=150) / 64, rng.integers(256, size=(5, 12)) / 32
    x = torch.tensor(rng.random((25, 2, 5)) < 0.3, device=device)

    def gradients(sparse):
        net = snn.Network("edges", dt=1 * ms)
        cells = net.population("h", size=12, neuron=snn.LIF())
        common = {"synapse": snn.Delta(), "allow_autapses": True}
        inputs = net.input("x", shape=("time", "batch", 5), signal_type="spikes")
        net.connect(inputs, cells.excitatory, name="in", weight=drive, **common)
        if sparse:
            edges = {"connectivity": snn.Edges(sources, targets), "weight": values, "delay": steps * ms}
            net.connect(cells.spikes, cells.excitatory, name="loop", **edges, **common)
        for delay in () if sparse else (1, 2, 3):
            matrix = np.zeros((12, 12))
            np.add.at(matrix, (sources, targets), values * (steps == delay))
            net.connect(cells.spikes, cells.excitatory, name=f"d{delay}", weight=matrix, delay=delay * ms, **common)
        model = snn.Model(snn.compile(net), backend=backend if sparse else "reference").to(device)
        spikes = model({"x": x}, record="h.spikes").recordings["h.spikes"]
        (spikes * torch.arange(12, device=device)).sum().backward()
        if sparse:
            return spikes, model.parameter("in.weight").grad, model.parameter("loop.weight").grad
        by_delay = torch.stack([model.parameter(f"d{delay}.weight").grad for delay in (1, 2, 3)])
        return spikes, model.parameter("in.weight").grad, by_delay[steps - 1, sources, targets]

    found, expected = gradients(True), gradients(False)
    assert found[0].sum() > 20 and torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-4, atol=1e-5)


def test_a_weight_that_is_not_finite_gives_no_ordinary_spike_times():
    model = snn.Model(circuit())
    model.parameter("aa_e.weight").data[0] = torch.nan
    with pytest.raises(snn.SnnError, match="not finite"):
        model({}, steps=5, spike_times=["a"])
    with pytest.raises(snn.SnnError, match=r"spike_times: expected one of the spiking populations \['a', 'b'\]"):
        model({}, steps=5, spike_times=["c"])
