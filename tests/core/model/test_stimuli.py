"""Injected currents and Poisson rates that change, against closed forms."""

import io

import numpy as np
import pytest
import torch
from scipy import stats

import snn
from snn import Hz, ms, mV, nA, pA


class Ammeter(snn.Neuron, name="test_ammeter"):
    """Its voltage is the current of the present step."""

    def step(self, state, drive, c, spike):
        return {"voltage": drive.current + drive.jump}


def meters(size=3, dt=0.5 * ms):
    net = snn.Network("meters", dt=dt)
    cells = net.population("cells", size=size, neuron=Ammeter())
    net.expose(cells.voltage, name="current")
    return net, cells


def test_each_shape_follows_its_formula_in_whole_and_split_runs(backend, tmp_path):
    net, cells = meters(5)
    t, grid, trace = 0.5 * np.arange(20)[:, None, None], np.array([[1.0, 2], [3, 4]]), np.arange(6.0).reshape(3, 2)
    net.inject(cells, 100 * pA, name="constant")
    net.inject(cells, snn.Step(np.arange(5) * nA, start=2 * ms, stop=[[4], [7]] * ms), name="step")
    net.inject(cells[[4, 1]], snn.Ramp(-1 * nA, grid * nA, start=1 * ms, stop=9 * ms), name="ramp")
    net.inject(cells[0], snn.Sinusoid([[1], [2]] * nA, 100 * Hz, offset=1 * nA, phase=0.5, start=3 * ms), name="wave")
    net.inject(
        cells[2:4], snn.Sampled(1000 * trace * pA, interval=1.5 * ms, start=1 * ms, scale=[[1], [-1]]), name="trace"
    )
    expected = 0.1 + np.arange(5) * ((t >= 2) & (t < np.array([[4], [7]])))
    expected[..., [4, 1]] += (-1 + (grid + 1) * (t - 1) / 8) * ((t >= 1) & (t < 9))
    expected[..., :1] += (1 + np.array([[1], [2]]) * np.sin(0.2 * np.pi * (t - 3) + 0.5)) * (t >= 3)
    expected[2:11, :, 2:4] += trace.repeat(3, 0)[:, None] * np.array([[1], [-1]])

    bundle = snn.load_bundle(snn.compile(net).write(tmp_path / "bundle"))
    assert bundle.graph == snn.compile(net).graph
    model = snn.Model(bundle, backend=backend)
    whole = model({}, steps=20).recordings["current"]
    np.testing.assert_allclose(whole, expected, atol=2e-6)
    state, parts = None, []
    for _ in range(5):  # the later calls are captured
        run = model({}, state, steps=4)
        state, parts = run.state, [*parts, run.recordings["current"]]
    assert torch.equal(torch.cat(parts), whole)


def test_an_f_i_curve_is_one_call_and_matches_the_closed_form():
    currents = np.linspace(0.5, 3, 6)
    net = snn.Network("curve", dt=0.05 * ms)
    cell = net.population("cell", size=1, neuron=snn.LIF(refractory=2 * ms))
    net.inject(cell, currents[:, None] * nA, name="bias")
    rates = snn.Model(snn.compile(net))({}, steps=20_000, count=["cell"]).counts["cell"][:, 0]
    above = 20 * currents[1:]
    np.testing.assert_allclose(rates, [0, *1000 / (2 + 20 * np.log(above / (above - 15)))], atol=1.01)


@pytest.mark.parametrize("highest", [4, 200])
def test_each_cell_has_poisson_counts_of_its_own_rate(highest):
    net, cells = meters(3, dt=1 * ms)
    means = np.array([0, 0.3, highest])
    net.poisson(cells.excitatory, name="each", sources=1000, rate=means * Hz, weight=1 * mV, synapse=snn.Delta())
    counts, values = snn.Model(snn.compile(net))({}, steps=10_000, seed=0).recordings["current"].numpy(), np.arange(300)
    drawn = (counts <= values[:, None]).mean(0)
    assert abs(drawn - stats.poisson.cdf(values[:, None], means)).max() < 1.95 / np.sqrt(10_000)


def test_a_changing_rate_gives_poisson_counts_on_every_backend(backend):
    net, cells = meters(600, dt=1 * ms)
    rate = snn.Ramp(0 * Hz, [[40], [4000]] * Hz, start=1 * ms, stop=5 * ms)
    net.poisson(cells[100:].excitatory, name="ramp", sources=100, rate=rate, weight=1 * mV, synapse=snn.Delta())
    model = snn.Model(snn.compile(net), backend=backend)
    counts = model({}, steps=6, seed=1).recordings["current"]
    assert not counts[..., :100].any() and not counts[[0, 1, 5]].any()
    for step, sample in np.ndindex(3, 2):
        law = stats.poisson((step + 1) * (1, 100)[sample])
        values = np.arange(500)
        drawn = (counts[2 + step, sample, 100:].numpy()[:, None] <= values).mean(0)
        assert abs(drawn - law.cdf(values)).max() < 1.95 / np.sqrt(500)  # Kolmogorov's bound for a chance of 0.001
    first = snn.Model(model.bundle, backend="reference")({}, steps=3, seed=1)
    assert torch.equal(model({}, first.state, steps=3).recordings["current"], counts[3:])
    assert not torch.equal(model({}, first.state, steps=1, seed=2).recordings["current"], counts[3:4])


@pytest.mark.parametrize(
    ("stimulus", "cause"),
    [
        (snn.Step(1 * mV), "expected a current"),
        (snn.Step([0, np.nan, 0] * nA), "finite"),
        (snn.Step(1.0), "expected a current"),
        (0.5, "expected a quantity or a stimulus"),
        (snn.Step(1 * nA, start=5), "expected a time"),
        (snn.Step(1 * nA, start=-1 * ms), "non-negative"),
        (snn.Step(1 * nA, start=5 * ms, stop=2 * ms), "must stop at least one step"),
        (snn.Step(1 * nA, start=5 * ms, stop=5.1 * ms), "must stop at least one step"),
        (snn.Step([1, 2] * nA), r"2 values for 3 cells.*\(samples, 1\)"),
        (snn.Step(np.ones((2, 2, 3)) * nA), "expected one value"),
        (snn.Ramp(0 * nA, 1 * nA), "needs stop="),
        (snn.Ramp(np.ones((2, 1)) * nA, np.ones((4, 1)) * nA, stop=5 * ms), "different numbers of samples"),
        (snn.Sinusoid(1 * nA, 1000 * Hz), "below 1000 Hz"),
        (snn.Sampled(1 * nA), "expected the shape"),
        (snn.Sampled(np.ones(4)), "expected a current"),
        (snn.Sampled(np.ones(4) * nA, interval=0.1 * ms), "would skip values"),
    ],
)
def test_a_bad_stimulus_is_refused_by_name(stimulus, cause):
    net, cells = meters()
    with pytest.raises(snn.SnnError, match=f"stimulus 'pulse'.*{cause}"):
        net.inject(cells, stimulus, name="pulse")
    assert not net.injections


def test_negative_rates_and_other_batch_sizes_are_refused_by_name():
    net, cells = meters()
    with pytest.raises(snn.SnnError, match=r"background 'wave'.*non-negative"):
        net.poisson(cells.excitatory, name="wave", sources=1, rate=snn.Sinusoid(5 * Hz, 2 * Hz), synapse=snn.Delta())
    net.inject(cells, np.ones((4, 1)) * nA, name="sweep")
    with pytest.raises(snn.SnnError, match="'sweep' has values for 4 samples, but the batch has 2"):
        snn.Model(snn.compile(net))({}, steps=1, batch=2)
    net.inject(cells, np.ones((5, 1)) * nA, name="other")
    with pytest.raises(snn.SnnError, match=r"different numbers of samples.*'sweep': 4, 'other': 5"):
        snn.compile(net)


def test_reports_diagrams_and_nir_know_a_stimulus():
    net = snn.Network("shown", dt=1 * ms)
    cells = net.population("cells", size=9, neuron=snn.LIF())
    net.inject(cells[:4], snn.Step(1 * nA, start=2.3 * ms), name="pulse")
    model, text = snn.Model(snn.compile(net)), io.StringIO()
    assert "| `pulse` | `cells[0:4]` | `Step(amplitude=1 nA, start=2.3 ms)` |" in model.bundle.report()
    assert model.bundle.diagnostics == ("start of pulse: 2.3 ms runs as 2 ms",)
    model.explain(file=text)
    assert "pulse: Step(" in text.getvalue()
    assert {"pulse", "to [0:4]"} <= {label.get_text() for label in snn.plot.circuit(net).texts}
    with pytest.raises(snn.SnnError, match="cannot export stimulus 'pulse'"):
        snn.nir.to_nir(model, outputs=["cells.spikes"])


def circuit():
    net = snn.Network("circuit", dt=0.5 * ms)
    p = net.population("p", size=2000, neuron=snn.LIF(refractory=2 * ms))
    wiring = {"synapse": snn.Delta(), "delay": 2 * ms, "connectivity": snn.FixedIndegree(20)}
    net.connect(p[:1600].spikes, p.excitatory, name="e", weight=0.25 * mV, **wiring)
    net.connect(p[1600:].spikes, p.inhibitory, name="i", weight=0.5 * mV, **wiring)
    net.inject(p[::3], snn.Ramp(1 * nA, np.linspace(1, 4, 667) * nA, stop=30 * ms), name="ramp")
    net.inject(p, snn.Sampled([0.5, 1, 0] * nA, interval=10 * ms), name="trace")
    rate = snn.Sinusoid(20 * Hz, 50 * Hz, offset=20 * Hz)
    net.poisson(p[900:1500].excitatory, name="wave", sources=100, rate=rate, weight=0.5 * mV, synapse=snn.Delta())
    net.expose(p[990:1030].spikes, p[[1999, 3]].voltage)
    return snn.compile(net)


def test_a_stimulated_circuit_is_the_same_on_any_threads_and_in_a_simulation():
    model, before = snn.Model(circuit()), torch.get_num_threads()
    expected = snn.Model(model.bundle, backend="reference")({}, steps=80, seed=0).recordings
    assert expected["p[990:1030]_spikes"].sum() > 20
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            result = snn.simulate(snn.ExecutionSpec(bundle=model.bundle, options={"duration_ms": 40}))
            torch.testing.assert_close(result.recordings, expected)
    finally:
        torch.set_num_threads(before)
