"""What the fused kernels cannot differentiate is an error, or is left to PyTorch. It is never silently zero."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import snn
from snn.nn import Neurons, OverTime


def images():
    return torch.rand(3, 2, 2, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layer", [OverTime(nn.Conv2d(2, 8, 3)), Neurons(snn.Leaky(0.9))], ids=["conv", "cells"])
def test_a_gradient_penalty_is_refused_even_where_the_loss_is_linear(layer):
    y = layer(x := images().requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        (y.mean() + slope.square().sum()).backward()


def test_ordinary_layers_keep_their_tangents_and_transforms():
    layer, x = OverTime(nn.Conv2d(2, 8, 3, bias=False), nn.AvgPool2d(2)), images()
    with forward_ad.dual_level(), torch.no_grad():
        y, tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x)))
    torch.testing.assert_close(tangent, y)
    torch.testing.assert_close(torch.vmap(layer)(x[None])[0], layer(x))


def test_cells_refuse_a_tangent():
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(snn.SnnError, match="forward-mode"):
        Neurons(snn.Leaky(0.9))(forward_ad.make_dual(images(), images()))


def test_a_residual_may_be_added_in_place():
    gradients = []
    for backend in "cpu", "reference":
        h = 2 * (x := images().requires_grad_())
        h += Neurons(snn.Leaky(0.9), backend=backend)(h)
        gradients += torch.autograd.grad(h.square().sum(), x)
    torch.testing.assert_close(*gradients)


def test_a_layer_follows_the_models_float_type_from_booleans():
    assert nn.Sequential(Neurons(snn.Leaky(0.9)), nn.Linear(8, 4)).double()(images() < 0.5).dtype == torch.float64


def test_an_image_one_pixel_wide_has_gradients():
    convolution = nn.Conv2d(17, 4, (3, 1), (2, 4), (2, 3), (3, 3))
    OverTime(convolution)(torch.ones(3, 3, 17, 6, 1)).sum().backward()
    assert convolution.bias.grad.tolist() == [36.0] * 4


def test_a_parameter_is_not_taken_for_a_fixed_constant():
    with pytest.raises(snn.SnnError, match=r"snn\.Learnable"):
        snn.Leaky(nn.Parameter(torch.tensor(0.9)))
