"""Checks the shape of a layer's input. Values are not scanned, so nothing here waits for a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from snn.errors import SnnError
from snn.storage import check_size

_SPACE = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_SLIDING = ("Conv", "MaxPool", "AvgPool")
_KINDS = (*_SLIDING, "ConvTranspose", "AdaptiveMaxPool", "AdaptiveAvgPool", "InstanceNorm")
_AXES = {getattr(nn, f"{kind}{n}d"): axes for kind in _KINDS for n, axes in _SPACE.items()}
"""The axes after the channels, for layers that would take an input without time as one without a batch."""
_AXES |= {nn.BatchNorm2d: _SPACE[2], nn.BatchNorm3d: _SPACE[3]}
_HAS_WINDOW = tuple(getattr(nn, f"{kind}{n}d") for kind in _SLIDING for n in _SPACE)


def check_sequence(x: Any, what: str, cells: tuple[int | str, ...] | None = None) -> None:
    """Refuses anything but a (time, batch, *cells) tensor. An axis given by name has any size; None allows any axes."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_complex():
        got = f"a {x.layout} tensor of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise SnnError(f"{what}: expected a dense tensor of real numbers, shaped (time, batch, ...), got {got}")
    _check_shape(tuple(x.shape), what, cells)
    if not torch.compiler.is_compiling() and 0 in x.stride():  # an expanded input can be far larger than its memory
        check_size(f"{what}: an input of shape {tuple(x.shape)}", 4 * x.numel())


def check_fit(module: Any, shape: tuple[int, ...]) -> None:
    """Refuses a (time, batch, ...) input that one of PyTorch's own layers cannot take."""
    kind = type_before_parametrizations(module)
    what = f"OverTime({kind.__name__})"
    if kind is nn.Linear:
        _check_shape(shape, what, (*shape[2:-1], module.in_features))
    if (axes := _AXES.get(kind)) is None:
        return
    _check_shape(shape, what, (getattr(module, "in_channels", getattr(module, "num_features", "channels")), *axes))
    if kind not in _HAS_WINDOW or module.padding == "same" or getattr(module, "ceil_mode", False):
        return
    sizes = module.kernel_size, getattr(module, "dilation", 1), 0 if module.padding == "valid" else module.padding
    each_axis = [[n] * len(axes) if isinstance(n, int) else [*n] * (len(axes) // len(n)) for n in sizes]
    least = tuple([max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(*each_axis, strict=True)])
    if any(n < smallest for n, smallest in zip(shape[3:], least, strict=True)):
        raise SnnError(f"{what}: its kernel needs maps of at least {least}, got an input of shape {shape}")


def _check_shape(shape: tuple[int, ...], what: str, cells: tuple[int | str, ...] | None) -> None:
    axes, is_empty = 3 if cells is None else 2 + len(cells), any(n == 0 for n in shape)
    has_axes = len(shape) >= axes if cells is None else len(shape) == axes
    if has_axes and not is_empty and all(isinstance(n, str) or n == shape[2 + i] for i, n in enumerate(cells or ())):
        return
    hint = ", which has an empty axis" if is_empty else ""
    if len(shape) == axes - 1:
        hint = "; the time axis seems to be missing. For the same input at every step, use x.expand(steps, *x.shape)"
    expected = ", ".join(map(str, cells or ["..."]))
    raise SnnError(f"{what}: expected an input of shape (time, batch, {expected}), got {shape}{hint}")
