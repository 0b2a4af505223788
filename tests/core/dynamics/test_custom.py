from typing import ClassVar

import numpy as np
import pytest
import torch

import snn
from snn import SnnError, ms
from snn.dynamics.base import REGISTRY
from snn.kernels import KernelError
from snn.kernels.cpu.emit import compile_update
from tests.core.networks import assert_agree, layer, observed, reference, spikes


class MyLIF(snn.Neuron, name="test_lif"):
    tau_mem: snn.Quantity = snn.constant(20 * ms)
    capacitance_nf: float = snn.constant(1.0, "nF")
    resting_mv: float = snn.constant(-65 * snn.mV)
    threshold_mv: float = snn.constant(-50 * snn.mV)

    def initial(self, c):
        return {"voltage": c.resting_mv}

    def step(self, state, drive, c, spike):
        target = c.resting_mv + drive.current * (c.tau_mem / c.capacitance_nf)
        v = target + (state.voltage - target) * torch.exp(-c.dt / c.tau_mem) + drive.jump
        fired = spike(v - c.threshold_mv)
        return {"voltage": torch.where(fired > 0, c.resting_mv, v), "spikes": fired}


class MyCurrent(snn.Synapse, name="test_current"):
    output: ClassVar[str] = "current"
    tau: snn.Quantity = snn.constant(5 * ms)

    def initial(self, c):
        return {"current": 0.0}

    def step(self, state, arrived, voltage, c):
        return {"current": state.current * torch.exp(-c.dt / c.tau) + arrived}


class MySigmoid(snn.Surrogate, name="test_sigmoid"):
    slope: float = snn.constant(1.0)

    def derivative(self, u, c):
        return c.slope / (1 + c.slope * u.abs()) ** 2


def test_custom_models_match_the_built_in_ones(backend, device):
    tau = snn.Learnable(15 * ms)
    custom = snn.compile(layer(MyLIF(tau_mem=tau), MyCurrent()))
    model = snn.Model(custom, backend=backend, surrogate=MySigmoid(slope=0.5)).to(device)
    built_in = reference(layer(snn.LIF(tau_mem=tau)), surrogate=snn.FastSigmoid(slope=0.5))
    expected = observed(built_in, {"x": spikes()}, record=["h.spikes"])
    assert expected["h.spikes"].any() and expected["grad h.tau_mem"].any()
    assert_agree(observed(model, {"x": spikes().to(device)}, record=["h.spikes"]), expected)


def test_a_bundle_names_its_custom_models_and_needs_them_registered(tmp_path, monkeypatch):
    bundle = snn.compile(layer(MyLIF(tau_mem=7 * ms)))
    bundle.write(tmp_path / "b")
    assert snn.load_bundle(tmp_path / "b").graph.populations["h"].neuron == MyLIF(tau_mem=7 * ms)
    monkeypatch.delitem(REGISTRY, ("neuron", "test_lif"))
    for load in (lambda: snn.load_bundle(tmp_path / "b"), lambda: snn.Bundle.from_payload(bundle.to_payload())):
        with pytest.raises(SnnError, match=r"'h' needs the capability 'neuron:test_lif'.*--import"):
            load()


def test_an_unnamed_model_runs_but_cannot_be_stored(tmp_path):
    class Unnamed(MyLIF):
        pass

    model = reference(layer(Unnamed()))
    assert model({"x": spikes()}).outputs["y"].any()
    with pytest.raises(SnnError, match="Unnamed has no registered name"):
        model.bundle.write(tmp_path / "b")


def test_a_registered_name_cannot_be_taken_by_another_class():
    with pytest.raises(SnnError, match="'cuba_lif' is taken"):

        class Other(MyLIF, name="cuba_lif"):
            pass


def test_a_field_cannot_hide_a_method():
    with pytest.raises(SnnError, match="'scale' is reserved"):

        class Scaled(MyLIF):
            scale: float = snn.constant(1.0)


SPIKES = {
    "ternary": lambda v, spike: spike(v - 1) - spike(-v - 1),
    "graded": lambda v, spike: spike(v - 1) * v.detach(),
    "multiple": lambda v, spike: spike(v - 1) + spike(v - 2) + spike(v - 3),
}


@pytest.mark.parametrize("kind", SPIKES)
def test_spikes_other_than_0_and_1_are_carried(kind, backend, device):
    class Counting(snn.Neuron):
        def step(self, state, drive, c, spike):
            v = (0.5 * state.voltage + drive.jump).clamp(-4, 4)
            fired = SPIKES[kind](v, spike)
            return {"voltage": torch.where(fired != 0, 0.0, v), "spikes": fired}

    model = snn.Model(snn.compile(layer(Counting(), snn.Delta())), backend=backend)
    generator = torch.Generator().manual_seed(0)  # eighths and a halving leak keep the sums nearly exact
    model.load_weights(
        {k: torch.randint(-12, 13, w.shape, generator=generator) / 8 for k, w in model.weights().items()}
    )
    twin = snn.Model(model.bundle, backend="reference")
    twin.load_weights(model.weights())
    x, options = spikes(10, density=0.4), {"record": "h.spikes", "count": "h"}
    expected = observed(twin, {"x": x}, **options)
    assert len(expected["h.spikes"].unique()) > 2
    assert_agree(observed(model.to(device), {"x": x.to(device)}, **options), expected)


SETTINGS = {"leak": np.float32(0.9)}


def leaked(v):
    return v * SETTINGS["leak"]


class Scaled(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.factor


@pytest.mark.parametrize("backend", ["cpu"])
def test_a_step_follows_the_python_variables_that_it_reads(backend, monkeypatch):
    start, slope, hard, gain = 0.0, 1.0, True, torch.tensor(1.0)

    class Reading(snn.Neuron):
        def initial(self, c):
            return {"voltage": start}

        def step(self, state, drive, c, spike):
            v = leaked(state.voltage) + gain * Scaled.apply(drive.jump)
            fired = spike(v - 1)
            return {"voltage": torch.where(fired > 0, 0.0 if hard else v - 1, v), "spikes": fired}

    class Annealed(snn.Surrogate):
        def derivative(self, u, c):
            return 1 / (1 + slope * u.abs()).square()

    bundle, inputs, seen = snn.compile(layer(Reading(), snn.Delta())), {"x": spikes(density=0.4)}, []
    model = snn.Model(bundle, backend=backend, surrogate=Annealed())

    def compare():
        expected = observed(snn.Model(bundle, backend="reference", surrogate=Annealed()), inputs, record="h.voltage")
        for _ in range(4):  # far enough for the call to be captured
            assert_agree(observed(model, inputs, record="h.voltage"), expected)
        assert not any(torch.equal(expected["grad x_h.weight"], earlier) for earlier in seen)
        seen.append(expected["grad x_h.weight"])

    compare()
    slope = 25.0
    compare()
    start, compiled = 0.5, compile_update.cache_info().misses
    compare()
    monkeypatch.setitem(SETTINGS, "leak", np.float32(0.7))
    slope = 12.0
    compare()
    assert compile_update.cache_info().misses == compiled  # other numbers compile nothing
    gain.fill_(1.5)
    compare()
    monkeypatch.setattr(Scaled, "factor", 3.0)
    compare()
    hard = False
    compare()


def test_a_step_follows_whether_gradients_are_enabled(backend, device):
    class Moody(snn.Neuron):
        def step(self, state, drive, c, spike):
            return {"voltage": state.voltage + (2.0 if torch.is_grad_enabled() else 3.0)}

    net = snn.Network("moody", dt=1 * ms)
    net.output("v", snn.ops.select_final(net.population("h", size=1, neuron=Moody()).voltage, name="last"))
    model = snn.Model(snn.compile(net), backend=backend).to(device)
    for _ in range(4):  # far enough for the calls to be captured
        for mode, rise in ((torch.no_grad, 3), (torch.enable_grad, 2), (torch.inference_mode, 3)):
            with mode():
                assert model({}, steps=4).outputs["v"].item() == 4 * rise


def test_a_second_simulation_follows_a_changed_variable():
    class Driven(snn.Neuron, name="test_driven"):
        def step(self, state, drive, c, spike):
            return {"voltage": state.voltage + rise}

    net, rise = snn.Network("driven", dt=1 * ms), 0.0
    net.output("v", snn.ops.select_final(net.population("h", size=1, neuron=Driven()).voltage, name="last"))
    spec = snn.ExecutionSpec(bundle=snn.compile(net), options={"duration_ms": 4}, device="cpu")
    for rise in (2.0, 3.0):
        assert snn.simulate(spec).outputs["v"].item() == 4 * rise


def test_a_step_that_forgets_a_state_is_named():
    class Forgetful(MyLIF):
        def initial(self, c):
            return {"voltage": 0.0, "trace": 0.0}

    with pytest.raises(SnnError, match=r"Forgetful\.step returns no 'trace'"):
        layer(Forgetful())


def test_a_synapse_that_the_neuron_never_reads_is_refused():
    with pytest.raises(SnnError, match=r"'x_h': AMPA gives a conductance in uS.*MyLIF"):
        layer(MyLIF(), snn.AMPA())


def test_an_unsupported_operation_is_named():
    class Mixing(MyLIF):
        def step(self, state, drive, c, spike):
            new = super().step(state, drive, c, spike)
            return new | {"voltage": new["voltage"].cumsum(-1)}

    with pytest.raises(KernelError, match="cumsum"):
        snn.Model(snn.compile(layer(Mixing())), backend="cpu")({"x": spikes()})


def peaked(u, slope: float):
    return slope / (1 + slope * u.abs()) ** 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_variable_is_followed_into_torchscript_and_into_a_keyword():
    scripted, settings = torch.jit.script(peaked), {"slope": 1.0, "side": "min"}

    class Scripted(snn.Surrogate):
        def derivative(self, u, c):
            return scripted(u, settings["slope"]).clamp(**{settings["side"]: 0.02})

    bundle, inputs = snn.compile(layer()), {"x": spikes()}
    models = [snn.Model(bundle, backend=backend, surrogate=Scripted()) for backend in ("cpu", "reference")]
    for change in ({}, {"slope": 0.2}, {"side": "max"}):
        settings |= change
        with torch.no_grad():  # which does not look at the backward pass, and must not hide the change
            models[0](inputs)
        assert_agree(*(observed(model, inputs) for model in models))
