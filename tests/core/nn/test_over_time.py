import random

import pytest
import torch
from torch import nn

import snn
from snn.nn import Neurons, OverTime


@pytest.fixture(autouse=True)
def fixed_seed():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def assert_like_each_step(modules, x):
    """The modules give the same values and gradients over time as they do one step at a time."""
    plain = nn.Sequential(*modules)
    ours, theirs = OverTime(*modules)(x.requires_grad_()), torch.stack([plain(step) for step in x])
    weights, sources = torch.randn(theirs.shape), [x, *plain.parameters()]
    found = [(y, *torch.autograd.grad(y, sources, weights)) for y in (ours, theirs)]
    for own, other in zip(*found, strict=True):
        torch.testing.assert_close(own, other, rtol=0, atol=1e-5 * float(other.detach().abs().max()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(24))
def test_convolutions_and_pools_of_any_geometry_give_pytorchs_results(seed):
    pick = random.Random(seed)
    padding, groups = pick.choice([0, 1, (2, 1), "same", "valid"]), pick.choice([1, 1, 1, 2])
    convolution = nn.Conv2d(
        4,
        pick.choice([2, 8, 12, 34]),
        pick.choice([1, 2, 3, (3, 5)]),
        stride=1 if padding == "same" else pick.choice([1, 2, (1, 2)]),
        padding=padding,
        dilation=pick.choice([1, 2]),
        groups=groups,
        bias=pick.random() < 0.5,
        padding_mode=pick.choice(["zeros", "zeros", "reflect"]),
    )
    pools = [nn.MaxPool2d(2), nn.MaxPool2d(3, 2), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)]
    pools += [nn.AvgPool2d((2, 3)), nn.AvgPool2d(2, divisor_override=1), nn.AvgPool2d(2, divisor_override=3)]
    x = (torch.rand(3, pick.choice([1, 2]), 4, 31, 40) < pick.choice([0.03, 0.5])).float()
    if pick.random() < 0.3:
        x = x.permute(0, 1, 3, 4, 2).contiguous().permute(0, 1, 4, 2, 3)
    assert_like_each_step([pick.choice(pools), convolution], x)


def test_hooks_and_parametrisations_of_a_convolution_still_apply():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 8, 3))
    convolution.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_like_each_step([convolution, nn.Flatten(), nn.Linear(128, 3)], torch.rand(3, 2, 2, 6, 6))


def test_a_later_layer_may_work_in_place_on_a_large_result():
    assert_like_each_step([nn.Conv2d(1, 16, 1), nn.ReLU(inplace=True)], torch.rand(4, 4, 1, 64, 64))


def test_a_batch_norm_takes_its_statistics_over_time_and_batch():
    x = torch.randn(5, 3, 4, 6, 6) + torch.arange(5.0)[:, None, None, None, None]
    axes = {"dim": (0, 1, 3, 4), "keepdim": True}
    expected = (x - x.mean(**axes)) / x.std(**axes, correction=0)
    torch.testing.assert_close(OverTime(nn.BatchNorm2d(4))(x), expected, rtol=0, atol=1e-4)


def test_boolean_spikes_are_taken_as_floats():
    layers, x = OverTime(nn.MaxPool2d(2), nn.Conv2d(2, 8, 3)), torch.rand(3, 2, 2, 8, 8) < 0.1
    assert torch.equal(layers(x), layers(x.float()))


def test_a_nan_weight_shows_even_if_its_source_is_silent():
    layers = OverTime(nn.Conv2d(2, 8, 3))
    layers[0].weight.data[3, 1, 1, 1] = torch.nan
    assert layers(torch.zeros(2, 2, 2, 8, 8))[:, :, 3].isnan().all()


def test_without_acceleration_the_layers_can_be_differentiated_twice():
    layers, x = OverTime(nn.Conv2d(2, 8, 3), nn.AvgPool2d(2), accelerate=False), torch.rand(2, 2, 2, 6, 6)
    (d_x,) = torch.autograd.grad(layers[:2](x.requires_grad_()).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(d_x.square().sum(), layers[0].weight)[0].any()


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        # PyTorch would take this one as a single image with 2 channels.
        (nn.Conv2d(2, 8, 3), (1, 2, 9, 9), r"\(time, batch, 2, height, width\), got \(1, 2, 9, 9\); the time axis"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 8, 3)), (1, 2, 9, 9), "the time axis seems to be missing"),
        (nn.Conv2d(2, 8, 3, stride=0), (4, 2, 2, 9, 9), r"stride.*at least 1; got \(0, 0\)"),
        (nn.MaxPool2d(2), (4, 2, 8, 8), "the time axis seems to be missing"),
        (nn.Conv2d(2, 8, 3), (4, 2, 3, 9, 9), r"Conv2d.*\(time, batch, 2, height, width\), got \(4, 2, 3, 9, 9\)"),
        (nn.Conv2d(2, 8, 5, dilation=2), (4, 2, 2, 9, 8), r"at least \(9, 9\), got .*\(4, 2, 2, 9, 8\)"),
        (nn.AvgPool2d(4), (4, 2, 2, 3, 8), r"at least \(4, 4\)"),
        (nn.Linear(5, 3), (4, 5), "the time axis seems to be missing"),
        (nn.Linear(5, 3), (4, 2, 6), r"\(time, batch, 5\), got \(4, 2, 6\)"),
        (nn.Flatten(0), (4, 2, 6), r"a row for each of \(4, 2\).*\(48,\)"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(module, shape, message):
    with pytest.raises(snn.SnnError, match=message):
        OverTime(module)(torch.ones(shape))


def test_cells_cannot_go_inside():
    with pytest.raises(snn.SnnError, match="hides the time axis, which Neurons needs"):
        OverTime(nn.Sequential(nn.Linear(2, 2), Neurons(snn.IF())))
