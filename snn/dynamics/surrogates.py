"""Stand-ins for the derivative of a spike. `u` is the distance above threshold, in mV."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from snn.dynamics.base import Dynamics, Values
from snn.dynamics.constants import Value, constant
from snn.dynamics.neuron import Neuron
from snn.dynamics.unitless import Unitless
from snn.errors import SnnError
from snn.kernels.private.transforms import is_under_torch_func


class _Threshold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, derivative: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(u)
        ctx.save_for_forward(u)
        ctx.derivative = derivative
        return (u >= 0).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.derivative(ctx.saved_tensors[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent * ctx.derivative(ctx.saved_tensors[0])


class _ThresholdOfSlope(torch.autograd.Function):
    """The same for `torch.func`, which must see every tensor that a derivative reads, so the slope comes ready made."""

    generate_vmap_rule = True

    @staticmethod
    def forward(u: Tensor, slope: Tensor) -> Tensor:
        return (u >= 0).to(u.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent * ctx.saved_tensors[0]


class Surrogate(Dynamics):
    """The derivative that a spike is given in the backward pass."""

    role: ClassVar[str] = "surrogate"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.rules:
            if name in self.learnable or self.value(name).ndim:
                raise SnnError(f"{type(self).__name__}({name}=): a surrogate's constant is one fixed number")

    def derivative(self, u: Tensor, c: Values) -> Tensor:
        """The slope of the spike at `u`."""
        raise NotImplementedError

    def spike(self, u: Tensor, c: Values) -> Tensor:
        """1 where `u >= 0`, else 0, with this derivative."""
        if is_under_torch_func():
            return _ThresholdOfSlope.apply(u, self.derivative(u, c))
        return _Threshold.apply(u, lambda u: self.derivative(u, c))


class _Peaked(Surrogate):
    """Peaks at `gain * slope`, and is about `1 / slope` mV wide."""

    slope: Value = constant(1.0, sign="positive")
    gain: Value = constant(1.0, sign="positive")


class FastSigmoid(_Peaked, name="fast_sigmoid"):
    """`gain * slope / (1 + slope * |u|)^2`"""

    def derivative(self, u: Tensor, c: Values) -> Tensor:
        distance = u.abs() + 1 / c.slope
        return (c.gain / c.slope) / (distance * distance)


class ArcTan(_Peaked, name="arctan"):
    """`gain * slope / (1 + (pi * slope * u)^2)`"""

    def derivative(self, u: Tensor, c: Values) -> Tensor:
        scaled = u * (math.pi * c.slope)
        return (c.gain * c.slope) / (1 + scaled * scaled)


class Triangle(_Peaked, name="triangle"):
    """`gain * slope * max(0, 1 - slope * |u|)`"""

    def derivative(self, u: Tensor, c: Values) -> Tensor:
        return (c.gain * c.slope) * torch.relu(1 - c.slope * u.abs())


class Boxcar(_Peaked, name="boxcar"):
    """`gain * slope` where `slope * |u| < 1/2`, else 0."""

    def derivative(self, u: Tensor, c: Values) -> Tensor:
        return (c.gain * c.slope) * (u.abs() < 0.5 / c.slope).to(u.dtype)


def default_surrogate(neuron: Neuron, dt_ms: float) -> Surrogate:
    """A fast sigmoid, a fifth as wide as the cell's span from rest to threshold.

    Its height makes the gradient of a spike count about that of the true firing rate, whatever `dt` is. A higher
    one would multiply the gradient on each pass round a recurrent loop.

    A cell without units gets snnTorch's default instead, so that a model from there trains as it did.
    """
    if isinstance(neuron, Unitless):
        return ArcTan()
    cell = neuron.scale_at(dt_ms)
    width = cell.span_mv / 5 + cell.upswing_mv
    height = min(1.0, 10 * dt_ms / cell.tau_ms / (1 + cell.upswing_mv / cell.span_mv)) / cell.span_mv
    return FastSigmoid(slope=1 / width, gain=height * width)
