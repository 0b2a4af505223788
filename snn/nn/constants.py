"""The constants of a layer's cell and synapse. Unlike a population, a layer learns its shape only from its input."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from snn.dynamics import Neuron, Synapse
from snn.dynamics.constants import aligned
from snn.errors import SnnError
from snn.nn.lowering import CELLS, PROJECTION
from snn.nn.rows import Rows
from snn.settings import derive_seed

M = TypeVar("M", Neuron, Synapse)


def public(name: object) -> str:
    """The id of a constant or a state variable as a user sees it: "voltage", or "synapse.current"."""
    owner, _, keyword = str(name).partition(".")
    return keyword if owner == CELLS else f"synapse.{keyword}"


class Constants:
    """A cell and a synapse whose drawn constants are drawn, and whose single learnable values have this `shape`."""

    def __init__(self, cell: Neuron, synapse: Synapse, shape: tuple[int, ...], seed: int, what: str) -> None:
        self.cell = _with_shape(cell, shape, derive_seed(seed, CELLS), what)
        self.synapse = _with_shape(synapse, shape, derive_seed(seed, PROJECTION), what)
        self._what = what
        self.values = {f"{owner}.{k}": model.value(k) for owner, model in self._models.items() for k in model.rules}
        """By id. For a learnable constant, its starting value."""
        self._arrays = {name: values for name, values in self.values.items() if values.ndim}

    @property
    def _models(self) -> Mapping[str, Any]:
        return {CELLS: self.cell, PROJECTION: self.synapse}

    def aligned(self, cells: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shape in which each constant that is an array broadcasts over cells of this shape."""
        try:
            return {k: aligned(x.shape, cells, f"{self._what}: {public(k)}") for k, x in self._arrays.items()}
        except SnnError as error:
            raise SnnError(f"{error}. The cells are the axes of the input after (time, batch)") from None

    def for_one_cell(self) -> tuple[Neuron, Synapse]:
        """The models, with the first value of each array."""
        return self._with_arrays(lambda name, values: values.flat[0])

    def for_row(self, rows: Rows) -> tuple[Neuron, Synapse]:
        """The models, with each array spread over the cells of a row."""
        shapes = self.aligned(rows.shape)
        return self._with_arrays(lambda name, x: rows.spread(torch.from_numpy(x.reshape(shapes[name]))).numpy())

    def _with_arrays(self, change: Callable[[str, np.ndarray], Any]) -> tuple[Neuron, Synapse]:
        numbers: dict[str, dict[str, Any]] = {CELLS: {}, PROJECTION: {}}
        for name, values in self._arrays.items():
            owner, _, keyword = name.partition(".")
            numbers[owner][keyword] = change(name, values)
        return self.cell.with_numbers(numbers[CELLS]), self.synapse.with_numbers(numbers[PROJECTION])


def _with_shape(model: M, shape: tuple[int, ...], seed: int, what: str) -> M:
    if model.drawn and not shape:
        raise SnnError(f"{what}: {model.drawn[0]} is drawn, so give shape=, the shape of the values to draw")
    drawn = model.drawn_for(math.prod(shape), seed, what)
    single = (name for name in model.learnable if not model.value(name).ndim)
    numbers = {name: np.broadcast_to(model.value(name), shape) for name in single}
    return drawn.with_numbers(numbers | {name: drawn.value(name).reshape(shape) for name in model.drawn})
