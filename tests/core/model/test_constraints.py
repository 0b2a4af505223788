"""Bounds hold in every call, also where PyTorch's weight tools compute the weight."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import snn
from snn import Learnable, ms
from tests.core.networks import layer, spikes, start

KEY, NAME = "x_h:weight", "x_h.weight"
TOOLS = {
    "prune": lambda model: prune.l1_unstructured(model, KEY, 0.5),
    "parametrize": lambda model: parametrize.register_parametrization(model, KEY, nn.Hardtanh(-50, 50)),
    "weight_norm": lambda model: parametrizations.weight_norm(model, KEY),
    "old weight_norm": lambda model: nn.utils.weight_norm(model, KEY),
}
every_tool = pytest.mark.parametrize("tool", TOOLS)
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def conductance_model(**options):
    cell = snn.COBA_LIF(tau_mem=Learnable(20 * ms, low=19 * ms, high=21 * ms))
    return snn.Model(snn.compile(layer(cell, snn.AMPA(), recurrent=False, **options)))


def silence(model, after_step=lambda: None, updates=15):
    """Trains towards no spikes, which pushes excitatory weights below zero."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    for _ in range(updates):
        optimizer.zero_grad()
        model({"x": spikes()}, count="h").counts["h"].sum().backward()
        optimizer.step()
        after_step()
    return model


def conductances(model):
    return model({"x": spikes()}, record="x_h.conductance").recordings["x_h.conductance"]


def test_forgetting_to_constrain_changes_no_bit():
    forgotten, remembered = silence(conductance_model()), conductance_model()
    silence(remembered, remembered.constrain_)
    torch.testing.assert_close(forgotten.weights(), remembered.weights(), rtol=0, atol=0)
    assert forgotten.parameter(NAME).min() == 0
    assert (forgotten.constant("h.tau_mem") - 20).abs().max().item() == pytest.approx(1, abs=1e-4)


def test_a_change_through_data_is_clamped_and_two_calls_share_a_backward_pass():
    model = conductance_model()
    for _ in range(5):
        model.parameter(NAME).data -= 0.05
        first, second = conductances(model), conductances(model)
        (first.sum() + second.sum()).backward()
        assert first.min() >= 0


def test_absent_connections_stay_at_zero_under_bounds_that_exclude_it():
    model = conductance_model(p=0.5, constraint=snn.Bounds(0.01, 1))
    assert np.array_equal(silence(model).weights()[NAME] > 0, model.bundle.graph.connectivity(NAME).mask)


def test_tensors_given_in_place_of_parameters_are_clamped_but_not_changed():
    model = conductance_model()
    given = torch.full((6, 5), -1.0, requires_grad=True)
    run = torch.func.functional_call(model, {KEY: given}, {"x": spikes()}, {"record": "x_h.conductance"})
    total = run.recordings["x_h.conductance"].sum()
    assert total == 0 and (given == -1).all()
    inward, outward = (torch.autograd.grad(sign * total, given, retain_graph=True)[0] for sign in (-1, 1))
    assert (inward < 0).all() and not outward.any()


def test_a_model_made_in_inference_mode_runs_outside_it():
    with torch.inference_mode():
        model = conductance_model()
    with torch.no_grad():
        assert torch.equal(conductances(model), conductances(conductance_model()))


@every_tool
def test_a_constraint_holds_under_pytorchs_weight_tools(tool):
    model = conductance_model(weight=snn.Uniform(0.05, 0.3, scaling="direct"))
    TOOLS[tool](model)
    weights = silence(model).weights()
    assert weights[NAME].min() == 0 and conductances(model).min() >= 0
    plain = conductance_model()
    plain.load_weights(weights)
    assert torch.equal(conductances(plain), conductances(model))


def test_a_pruned_weight_stays_at_zero_under_bounds_that_exclude_it():
    model = conductance_model(constraint=snn.Bounds(0.01, 1))
    TOOLS["prune"](model)
    assert (silence(model).weights()[NAME] == 0).sum() == 15


@every_tool
def test_weights_load_under_pytorchs_weight_tools(tool):
    model, source = (snn.Model(snn.compile(layer()), seed=seed) for seed in (0, 1))
    TOOLS[tool](model)
    model.load_weights(source.weights())
    source.parameter(NAME).data *= getattr(model, f"{KEY}_mask", 1)
    torch.testing.assert_close(model.weights(), source.weights())
    torch.testing.assert_close(*(m({"x": spikes()}).outputs for m in (model, source)))


def test_weights_that_a_parametrisation_cannot_give_are_refused_and_nothing_changes():
    model, source = (snn.Model(snn.compile(layer()), seed=seed) for seed in (0, 1))
    parametrize.register_parametrization(model, "h_h:weight", nn.Softplus())
    before = model.weights()
    with pytest.raises(snn.SnnError, match=r"'h_h\.weight'.*right_inverse"):
        model.load_weights(source.weights())
    torch.testing.assert_close(model.weights(), before, rtol=0, atol=0)


@every_tool
def test_nir_export_has_the_weights_of_the_last_update(tool):
    pytest.importorskip("nir")
    model, plain = (snn.Model(snn.compile(layer(recurrent=False, constraint=snn.NonNegative()))) for _ in range(2))
    with torch.no_grad():
        model.parameter(NAME).add_(0.1)
    TOOLS[tool](model)
    silence(model, updates=10)
    exported = snn.nir.to_nir(model, outputs="h.spikes").nodes["x_h"].weight
    model({"x": spikes()})  # which is when PyTorch's hooks bring the attribute up to date
    plain.load_weights(model.weights() | {NAME: getattr(model, KEY).detach().clamp(min=0)})
    np.testing.assert_allclose(exported, snn.nir.to_nir(plain, outputs="h.spikes").nodes["x_h"].weight, rtol=1e-6)


@pytest.mark.parametrize(
    ("weight", "constrained"),
    [
        (None, True),
        (snn.Normal(2, 0.2), True),
        (snn.Uniform(0, 1), True),
        (snn.Zeros(), True),
        (snn.LowerClampedNormal(0, 1), True),
        (np.ones((6, 5)), True),
        (snn.Normal(1, 1), False),
        (snn.Uniform(-0.1, 1), False),
        (snn.Constant(-1), False),
        (np.eye(6, 5) - 0.5, False),
    ],
)
def test_inhibition_stays_inhibition_unless_it_starts_negative(weight, constrained):
    net, x = start()
    h = net.population("h", size=5, neuron=snn.LIF(bias_na=1.0))
    net.connect(x, h.inhibitory, name="x_h", synapse=snn.Delta(), weight=weight)
    model = snn.Model(snn.compile(net))
    model.parameter(NAME).data -= 100
    assert (model.weights()[NAME].min() == 0) == constrained


def test_a_weight_with_few_connections_is_clamped_and_checked_for_nan_too():
    model, inputs = conductance_model(width=60, size=50, p=0.03), {"x": spikes(width=60)}
    weight = model.parameter(NAME).data
    place = tuple(weight.nonzero()[3])
    for _ in range(4):  # far enough for the call to be captured
        weight[place] = -1
        assert model(inputs).outputs["y"].isfinite().all() and model.weights()[NAME].min() == 0
    weight[place] = -torch.inf
    assert model(inputs).outputs["y"].isnan().all()
    weight[place] = torch.nan
    assert model(inputs).outputs["y"].isnan().all()


def test_a_call_changes_no_parameter_so_a_perturbation_can_be_taken_back():
    model = conductance_model()
    weight, before = model.parameter(NAME).data, model.weights()[NAME]
    weight -= 0.25
    assert conductances(model).min() == 0
    weight += 0.25
    torch.testing.assert_close(weight, before)
    weight -= 0.25
    model.constrain_()
    assert weight.min() == 0


def test_a_copy_is_clamped_by_its_own_optimiser_and_other_parameters_are_not():
    model, other = copy.deepcopy(conductance_model()), nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([*model.parameters(), other], 1.0)
    (conductances(model).sum() + other.sum()).backward()
    optimizer.step()
    assert model.parameter(NAME).min() == 0 and (other == -1).all()


@every_tool
def test_absent_connections_stay_at_zero_under_pytorchs_weight_tools(tool):
    mask = np.arange(30).reshape(6, 5) > 6  # the first source has no connection, so its norm is zero
    model = snn.Model(snn.compile(layer(mask=mask)))
    expected = model({"x": spikes()}).outputs["y"]
    TOOLS[tool](model)
    assert model.weights()[NAME][torch.tensor(~mask)].eq(0).all()
    found = model({"x": spikes()}).outputs["y"]
    assert found.isfinite().all() and (tool == "prune" or torch.equal(found, expected))


def test_a_parametrised_model_can_be_copied_after_its_calls():
    model = conductance_model(weight=snn.Uniform(1, 2))
    TOOLS["weight_norm"](model)
    expected = [conductances(model) for _ in range(4)][-1]
    assert torch.equal(conductances(copy.deepcopy(model)), expected)
