"""The shape of a population's cells, or of an input's channels. The kernels see them as one row, in C order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.dynamics.constants import aligned
from snn.errors import SnnError
from snn.settings import whole_number

CellShape = tuple[int, ...]
"""(width,), or several axes of which the first is the channel, such as (channels, height, width)."""


def population_shape(size: Any, shape: Any, what: str) -> CellShape:
    """What `size=` or `shape=` asks for."""
    if shape is None:
        if size is None:
            raise SnnError(f"{what}: give size=, or shape= as (channels, height, width)")
        return (whole_number(size, f"the size of {what}"),)
    if not isinstance(shape, Sequence) or isinstance(shape, str) or not shape:
        raise SnnError(f"the shape of {what}: expected sizes such as (channels, height, width), got {shape!r}")
    cells = tuple(whole_number(axis, f"the shape of {what}") for axis in shape)
    if size is not None and size != math.prod(cells):
        raise SnnError(f"{what}: the shape {cells} has {math.prod(cells):,} cells, but size is {size!r}")
    return cells


def by_channel_or_cell(values: np.ndarray, cells: CellShape, what: str) -> np.ndarray:
    """A copy of `values`: as (channels,) if there is one for each channel, and otherwise in the shape of the cells."""
    if len(cells) == values.ndim == 1 and values.shape != cells:
        raise SnnError(f"{what} has {values.size} values for {cells[0]} cells")
    shape = aligned(values.shape, cells, what)
    if values.ndim and shape[0] == values.size == cells[0]:
        return values.flatten()
    return np.broadcast_to(values.reshape(shape), cells).copy()


def for_each_cell(values: Tensor, size: int) -> Tensor:
    """What `by_channel_or_cell` gave, as a row with a value for each of `size` cells. A single number stays one."""
    if not values.dim() or values.shape == (size,):
        return values
    return values.reshape(-1, 1).expand(-1, size // values.numel()).reshape(size)


def as_row(constant: Tensor, cells: CellShape, name: object) -> Tensor:
    """A fixed constant as one number, or with a value for each cell."""
    if constant.shape in ((), (math.prod(cells),)):
        return constant
    values = by_channel_or_cell(constant.numpy(), cells, f"the constant {name}")
    return for_each_cell(torch.from_numpy(values), math.prod(cells))
