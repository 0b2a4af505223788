import random

import pytest
import torch

import snn
from snn import Learnable, ms
from tests.core.networks import assert_agree, layer, observed, spikes, start

CASES = {
    "lif": (
        snn.LIF(tau_mem=Learnable(15 * ms), resting_mv=Learnable(-65), bias_na=Learnable(0.1), reset="subtract"),
        snn.DoubleExponentialCurrent(tau_rise=Learnable(1 * ms)),
        snn.Triangle(slope=0.1),
    ),
    "coba": (
        snn.COBA_LIF(capacitance_nf=Learnable(1.0), threshold_mv=Learnable(-52), noise_mv=Learnable(1.0)),
        snn.NMDA(tau_decay=Learnable(20 * ms), magnesium_mm=Learnable(1.0)),
        snn.ArcTan(slope=0.2),
    ),
    "alif": (
        snn.ALIF(tau_adapt=Learnable(50 * ms), adaptation_mv=Learnable(2.0), refractory=[0, 1, 2, 1, 3] * ms),
        snn.Delta(),
        snn.Boxcar(slope=0.1),
    ),
    "adlif": (snn.AdLIF(coupling_us=Learnable(0.05), increment_na=Learnable(0.1)), snn.Impulse(), None),
    "adex": (
        snn.AdEx(sharpness_mv=Learnable(2.0), tau_adapt=Learnable(90 * ms)),
        snn.AMPA(tau=Learnable(2 * ms)),
        None,
    ),
    "izhikevich": (snn.Izhikevich(a=Learnable(0.02), b=Learnable(0.2), d=Learnable(8), noise=0.3), snn.AMPA(), None),
}


def on_both(bundle, inputs, backend, device, surrogate=None, **options):
    """What the backend gives, and what the reference does. The reference is itself compared with float64."""
    inputs, options = {name: x.to(device) for name, x in inputs.items()}, options | {"seed": 0}
    model = snn.Model(bundle, backend=backend, surrogate=surrogate).to(device)
    judge = snn.Model(bundle, backend="reference", surrogate=surrogate).to(device)
    actual = observed(model, inputs, **options)
    return actual, observed(judge.double() if backend == "reference" else judge, inputs, **options)


@pytest.mark.parametrize("case", CASES)
def test_every_neuron_agrees_with_the_gradients_of_its_constants(case, backend, device):
    neuron, synapse, surrogate = CASES[case]
    bundle = snn.compile(layer(neuron, synapse, dt=0.5))
    inputs = {"x": spikes(32, density=0.12)}
    actual, expected = on_both(bundle, inputs, backend, device, surrogate, record=["h.spikes", "h.voltage"])
    assert all(value.any() for value in expected.values())
    assert_agree(actual, expected)


def random_network(seed):
    pick = random.Random(seed)
    net, x = start(pick.choice([1, 7, 19]))
    analog = net.input("analog", shape=("time", "batch", 3), signal_type="continuous")
    mask = net.input("mask", shape=("time", "batch"), signal_type="mask")
    kinds = [snn.LIF(), snn.LIF(refractory=2 * ms, voltage_grad_dampen=4), snn.COBA_LIF(), snn.ALIF(), snn.AdLIF()]
    cells = [net.population(f"p{i}", size=pick.choice([1, 5, 17, 33]), neuron=pick.choice(kinds)) for i in range(3)]

    def join(name, source, target, port="excitatory", least=0):
        synapses = [snn.AMPA(), snn.GABA()] if isinstance(target.neuron, snn.COBA_LIF) else [snn.ExponentialCurrent()]
        synapse, delay = pick.choice([*synapses, snn.Delta()]), pick.randint(least, 4) * ms
        p = pick.choice([None, 0.8]) if least else None
        net.connect(source, getattr(target, port), name=name, synapse=synapse, delay=delay, p=p)

    for i, target in enumerate(cells):
        join(f"onward{i}", cells[i - 1].spikes if i else x, target)
    for i in range(3):
        late, early = sorted(pick.choices(range(3), k=2), reverse=True)
        join(f"back{i}", cells[late].spikes, cells[early], pick.choice(["excitatory", "inhibitory"]), least=1)
    mixed = snn.ops.linear(analog, size=4, name="mixed")
    net.connect(mixed, pick.choice(cells).excitatory, name="drive", synapse=snn.Direct(), delay=pick.randint(0, 2) * ms)
    r = snn.readouts
    net.output("mean", r.MeanVoltage(source=cells[2].spikes, classes=3, name="mean"))
    net.output("rate", r.SpikeRate(source=pick.choice(cells).spikes, classes=2, name="rate", mask=mask))
    net.output("final", r.FinalVoltage(source=pick.choice(cells).voltage, classes=2, name="final"))
    net.output("running", r.CumulativePotential(source=pick.choice(cells).spikes, classes=2, name="running"))
    net.expose(*(population.spikes for population in cells))
    batch = pick.choice([1, 3, 5])
    valid = spikes(23, batch, 1, 0.7, seed)[..., 0]
    analog_values = torch.rand(23, batch, 3, generator=torch.Generator().manual_seed(seed))
    return net, {"x": spikes(23, batch, x.width, 0.3, seed), "analog": analog_values, "mask": valid}


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_agree(seed, backend, device):
    net, inputs = random_network(seed)
    actual, expected = on_both(snn.compile(net), inputs, backend, device, count=["p1"])
    assert all(expected[f"p{i}_spikes"].any() and expected[f"grad onward{i}.weight"].any() for i in range(3))
    assert_agree(actual, expected)


def test_a_run_split_in_two_equals_the_whole_run(backend, device):
    net = layer(snn.LIF(noise_mv=2.0, refractory=2 * ms), delay=5 * ms)
    model, x = snn.Model(snn.compile(net), backend=backend).to(device), spikes(20).to(device)
    changes = [snn.DropSpikes("h", 0.3, seed=1), snn.AddPoissonSpikes("h", 50, seed=2)]
    options = {"record": ["h.spikes", "h.voltage"], "interventions": changes}
    whole = model({"x": x}, seed=0, **options)
    first = model({"x": x[:3]}, seed=0, **options)  # shorter than the delay
    second = model({"x": x[3:]}, first.state, **options)

    assert second.state.completed_steps == 20
    for name, recording in whole.recordings.items():
        assert torch.equal(torch.cat([first.recordings[name], second.recordings[name]]), recording)
    for name, value in whole.state.variables.items():
        assert torch.equal(second.state[name], value)
    split = first.outputs["y"] + second.outputs["y"]
    torch.testing.assert_close(split, whole.outputs["y"])
    for pair in zip(
        *(torch.autograd.grad(y.sum(), model.parameters()) for y in (split, whole.outputs["y"])), strict=True
    ):
        torch.testing.assert_close(*pair)


def test_exposing_a_signal_changes_no_output_or_gradient(backend, device):
    model, found = snn.Model(snn.compile(layer()), backend=backend).to(device), []
    for record in ("none", ["h.spikes", "h.voltage", "x_h.current", "out_projection.value"]):
        y = model({"x": spikes().to(device)}, record=record).outputs["y"]
        found.append([y, *torch.autograd.grad(y.square().sum(), model.parameters())])
    for hidden, exposed in zip(*found, strict=True):
        assert hidden.any() and torch.equal(hidden, exposed)


def test_new_constants_compile_nothing(monkeypatch, tmp_path):
    def sweep(tau, slope, dt, refractory):
        bundle = snn.compile(
            layer(snn.LIF(tau_mem=tau * ms, refractory=refractory * ms, voltage_grad_dampen=tau), dt=dt)
        )
        observed(snn.Model(bundle, backend="cpu", surrogate=snn.FastSigmoid(slope=slope)), {"x": spikes()})
        return set(tmp_path.rglob("*"))

    monkeypatch.setenv("SNN_CACHE_DIR", str(tmp_path))
    compiled = sweep(20, 1.0, 1.0, 2)
    assert compiled and sweep(7, 3.0, 0.5, 4) == compiled
