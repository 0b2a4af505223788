"""Checks the shape of a layer's input. Values are not scanned, so nothing here waits for a GPU."""

from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError


def check_sequence(x: Any, what: str, cells: tuple[int | str, ...] | None = None) -> None:
    """Refuses anything but a (time, batch, *cells) tensor. An axis given by name has any size; None allows any axes."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_complex():
        got = f"a {x.layout} tensor of {x.dtype}" if isinstance(x, Tensor) else type(x).__name__
        raise SnnError(f"{what}: expected a dense tensor of real numbers, shaped (time, batch, ...), got {got}")
    axes = 3 if cells is None else 2 + len(cells)
    has_axes = x.ndim >= axes if cells is None else x.ndim == axes
    if has_axes and x.numel() and all(isinstance(n, str) or n == x.shape[2 + i] for i, n in enumerate(cells or ())):
        return
    expected = f"(time, batch, {', '.join(map(str, cells or ['...']))})"
    hint = " with an empty axis" if not x.numel() else ""
    if x.ndim == axes - 1:
        hint = (
            "; the time axis seems to be missing. To give the same input at every step, use x.expand(steps, *x.shape)"
        )
    raise SnnError(f"{what}: expected an input of shape {expected}, got {tuple(x.shape)}{hint}")
