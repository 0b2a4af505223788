"""The random numbers behind membrane noise and spike interventions."""

import pytest
import torch

from snn.model.draws import Draws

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
