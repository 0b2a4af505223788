from typing import ClassVar

import pytest
import torch

import snn
from snn import SnnError, ms
from snn.dynamics.base import REGISTRY
from snn.kernels import KernelError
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


def test_graded_spikes_are_refused():
    class Graded(MyLIF):
        def step(self, state, drive, c, spike):
            return super().step(state, drive, c, spike) | {"spikes": 0.5 * spike(state.voltage)}

    with pytest.raises(SnnError, match="'spikes' must be 0 or 1"):
        layer(Graded())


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
