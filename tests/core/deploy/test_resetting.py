"""A sample that is reset goes on as a new stream would, and the others as if nothing had happened."""

import pytest
import torch
from torch.testing import assert_close

import snn
from snn.nn import Neurons, Recurrent
from tests.core.deploy.cases import mixed, mixed_inputs


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("samples", [[1], torch.tensor([False, True, False]), -2])
def test_a_model_resets_one_sample(backend, samples):
    model, inputs = mixed(backend=backend), mixed_inputs(1, steps=12)
    state = model(mixed_inputs(steps=12)).state
    assert all(history[:, 1].any() for history in state.history.values())
    reset, fresh, continued = (model(inputs, s) for s in (model.reset_state(state, samples), None, state))
    for name, found in reset.outputs.items():
        assert_close(found[1], fresh.outputs[name][1])
        assert_close(found[::2], continued.outputs[name][::2])
        assert not torch.equal(fresh.outputs[name][1], continued.outputs[name][1])


def test_no_gradient_and_no_nan_crosses_a_reset():
    model, first = mixed(backend="reference"), mixed_inputs()
    state = model(first | {"x": (x := first["x"].requires_grad_())}).state
    later = model(mixed_inputs(1), model.reset_state(state, [1])).outputs["last"]
    assert torch.autograd.grad(later.sum(), x)[0].any(dim=(0, 2)).tolist() == [True, False, True]
    state["a.voltage"].detach()[1] = torch.nan
    assert_close(model(mixed_inputs(1), model.reset_state(state, [1])).outputs["last"], later)


@pytest.mark.parametrize("kind", ["maps", "loop"])
def test_a_layer_resets_one_sample(kind):
    torch.manual_seed(0)
    cell = snn.LIF(resting_mv=snn.Learnable(snn.Uniform(-70.0, -60.0)))
    if kind == "maps":
        layer, x = Neurons(cell, 4, output="voltage"), 9 * torch.rand(2, 8, 3, 5, 2, 4).movedim(-1, 3)
    else:
        layer, x = Recurrent(6, cell, output="voltage", delay=3 * snn.ms), 9 * torch.rand(2, 8, 3, 6)
    _, state = layer(x[0], return_state=True)
    found = layer(x[1], layer.reset_state(state, [1]))
    assert_close(found[:, 1], layer(x[1])[:, 1])
    assert_close(found[:, ::2], layer(x[1], state)[:, ::2])


@pytest.mark.parametrize("samples", [[3], [0, 1, 0], torch.tensor([0.0, 1, 0]), [True], "all"])
def test_samples_that_are_unclear_are_refused(samples):
    model = mixed(backend="reference")
    with pytest.raises(snn.SnnError, match="reset_state"):
        model.reset_state(model(mixed_inputs(steps=2)).state, samples)
