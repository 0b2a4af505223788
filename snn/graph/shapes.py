"""The shape of a population's cells, or of an input's channels. The kernels see them as one row, in C order."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from snn.errors import SnnError
from snn.settings import whole_number

CellShape = tuple[int, ...]
"""(width,), or several axes of which the first is the channel, such as (channels, height, width)."""

Array = TypeVar("Array", Tensor, np.ndarray)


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
    """`values` as (channels,) if there is one for each channel, and otherwise as a copy in the shape of the cells."""
    size, one_a_channel = math.prod(cells), (cells[:1], cells[:1] + (1,) * (len(cells) - 1))
    if values.shape in ((size,), cells):
        return values.reshape(cells).copy()
    if values.shape in one_a_channel:
        return values.reshape(-1).copy()
    if values.ndim:
        hint = f", of shape {cells}; give one value, {cells[0]} for the channels, or one a cell" * (len(cells) > 1)
        got = f"{values.size} values" if values.ndim == 1 else f"values of shape {values.shape}"
        raise SnnError(f"{what} has {got} for {size} cells{hint}")
    return np.full(cells, values)


def for_each_cell(values: Array, size: int) -> Array:
    """Values for each channel or each cell, as a row with one for each of `size` cells. A single number stays one."""
    if not values.ndim or values.shape == (size,):
        return values
    column = values.reshape(-1, 1)
    shape = len(column), size // len(column)
    return (column.expand(shape) if isinstance(column, Tensor) else np.broadcast_to(column, shape)).reshape(size)
