"""The random numbers behind membrane noise and spike interventions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import snn
from snn.model.draws import Draws
from tests.core.networks import layer, spikes

CPU = torch.device("cpu")


def whole(shape, probability=None, key="a", device=CPU):
    return Draws(shape, 0, key, probability).read(0, shape[0], device).cpu()


@pytest.mark.parametrize("width", [1, 50, 51])
def test_noise_is_standard_normal(width, device):
    x = whole((20_000 // width, 20, width), device=device).flatten().double().sort().values
    share = torch.arange(len(x)) / len(x)
    assert (torch.special.ndtr(x) - share).abs().max() < 1.95 / len(x) ** 0.5  # Kolmogorov's test, at 0.1%
    assert float(x.pow(4).mean()) == pytest.approx(3, abs=0.08)


@pytest.mark.parametrize("probability", [None, 0.3])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_steps_samples_cells_and_keys_are_independent(axis, probability, device):
    shape = [150, 150, 150]
    shape[axis] = 21
    x = torch.cat([whole(shape, probability, key, device).float().movedim(axis, 0).flatten(1) for key in "ab"])
    for values in (x, x.abs()):
        assert (values.corrcoef() - torch.eye(42)).abs().max() < 5 / 150


@pytest.mark.parametrize("probability", [0.0, 1e-3, 0.5, 1.0])
def test_booleans_are_true_with_their_probability(probability, device):
    x = whole((100, 100, 100), probability, device=device)
    assert abs(x.double().mean() - probability) <= 4 * (probability * (1 - probability) / x.numel()) ** 0.5


@pytest.mark.parametrize("probability", [None, 0.3])
def test_a_window_has_the_values_of_the_whole_run(probability, device):
    expected = whole((300, 9, 301), probability, device=device)
    assert torch.equal(Draws((200, 9, 301), 100, "a", probability).read(13, 17, device).cpu(), expected[113:117])


def noisy_model():
    return snn.Model(snn.compile(layer(snn.LIF(noise_mv=3))))


@pytest.mark.parametrize("source", ["membrane", "intervention"])
def test_each_call_draws_afresh_from_the_global_generator(source):
    model = noisy_model() if source == "membrane" else snn.Model(snn.compile(layer()))
    changes = [snn.AddPoissonSpikes("h", 200)] if source == "intervention" else []

    def call():
        return model({"x": spikes()}, interventions=changes).state["h.voltage"]

    torch.manual_seed(1)
    found = [call() for _ in range(5)]
    assert len({tuple(x.flatten().tolist()) for x in found}) == 5
    torch.manual_seed(1)
    assert torch.equal(call(), found[0])


def test_a_continued_state_keeps_its_stream(tmp_path):
    model, x = noisy_model(), spikes()
    torch.manual_seed(2)
    expected = model({"x": x}).state["h.voltage"]
    torch.manual_seed(2)
    snn.save_runtime_state(tmp_path / "state.npz", model({"x": x[:11]}).state)
    state = snn.load_runtime_state(tmp_path / "state.npz")
    assert torch.equal(model({"x": x[11:]}, state).state["h.voltage"], expected)
    assert not torch.equal(model({"x": x[11:]}, state, seed=5).state["h.voltage"], expected)


def test_activation_checkpointing_draws_the_same_noise_again():
    model, found = noisy_model(), []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)):
        torch.manual_seed(3)
        loss = wrap(lambda x: model({"x": x}).outputs["y"].square().sum(), spikes())
        found.append(torch.autograd.grad(loss, model.parameters()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_seeded_and_quiet_calls_and_simulations_leave_the_global_generator_alone():
    model, quiet, before = noisy_model(), snn.Model(snn.compile(layer())), torch.get_rng_state()
    model({"x": spikes()}, seed=0), quiet({"x": spikes()})
    spec = snn.ExecutionSpec(bundle=model.bundle, inputs={"x": spikes()}, interventions=[snn.DropSpikes("h", 0.5)])
    assert torch.equal(*(snn.simulate(spec).outputs["y"] for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), before)
