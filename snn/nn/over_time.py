"""Ordinary layers, applied to every step at once."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.nn.checks import check_sequence
from snn.nn.neurons import Neurons

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SPACE = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_KINDS = ("Conv", "ConvTranspose", "MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool", "InstanceNorm")
_AXES = {getattr(nn, f"{kind}{n}d"): axes for kind in _KINDS for n, axes in _SPACE.items()}
"""The axes after the channels, for layers that would otherwise take an input without time as one without a batch."""
_AXES |= {nn.BatchNorm2d: _SPACE[2], nn.BatchNorm3d: _SPACE[3]}


class OverTime(nn.Sequential):
    """Runs layers that know no time, such as convolutions, on a (time, batch, ...) input.

    They see one batch of `time * batch` samples, so a batch norm takes its statistics over both axes.

    >>> OverTime(nn.Conv2d(2, 12, 5), nn.BatchNorm2d(12))(torch.rand(20, 8, 2, 34, 34)).shape
    torch.Size([20, 8, 12, 30, 30])

    Args:
        channels_last: Give each `Conv2d` its input with the channels innermost in memory, where that is faster.
    """

    def __init__(self, *modules: Any, channels_last: bool = True) -> None:
        super().__init__(*modules)
        self.channels_last = channels_last
        for module in self.modules():
            if module is not self and isinstance(module, Neurons | OverTime):
                raise SnnError(
                    f"OverTime hides the time axis, which {type(module).__name__} needs; put that outside it"
                )

    def forward(self, x: Tensor) -> Tensor:
        check_sequence(x, "OverTime")
        leading, y = x.shape[:2], x.flatten(0, 1)
        for module in self:
            if isinstance(y, Tensor):
                _check_fit(module, y.unflatten(0, leading) if len(y) == leading.numel() else y[None])
                y = self._prepared(module, y)
            y = module(y)
        if not isinstance(y, Tensor) or y.shape[:1] != (leading.numel(),):
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise SnnError(f"OverTime: its layers must return {leading.numel()} rows, for time x batch; got {got}")
        return y.unflatten(0, leading)

    def _prepared(self, module: nn.Module, x: Tensor) -> Tensor:
        """Booleans and counts as floats, in the memory order that suits the module."""
        dtype = x.dtype
        if not x.is_floating_point() and not isinstance(module, nn.Embedding):
            dtype = next((weight.dtype for weight in self.parameters()), torch.get_default_dtype())
        if self.channels_last and isinstance(module, nn.Conv2d):
            return x.to(dtype, memory_format=torch.channels_last)
        return x.to(dtype)


def _check_fit(module: Any, x: Tensor) -> None:
    """Refuses a (time, batch, ...) input that one of PyTorch's own layers cannot take."""
    if type(module) is nn.Linear and x.shape[-1] != module.in_features:
        check_sequence(x, f"OverTime({module})", (module.in_features,))
    if (axes := _AXES.get(type(module))) is None:
        return
    what = f"OverTime({type(module).__name__})"
    check_sequence(x, what, (getattr(module, "in_channels", getattr(module, "num_features", "channels")), *axes))
    if isinstance(module, _CONVOLUTIONS) and module.padding != "same":
        padding: Any = (0,) * len(axes) if module.padding == "valid" else module.padding
        least = tuple(
            d * (k - 1) + 1 - 2 * p for k, d, p in zip(module.kernel_size, module.dilation, padding, strict=True)
        )
        if any(n < smallest for n, smallest in zip(x.shape[3:], least, strict=True)):
            raise SnnError(f"{what}: its kernel needs maps of at least {least}, got an input of shape {tuple(x.shape)}")
