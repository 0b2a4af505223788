"""Users see cells in their declared shape, and the kernels see one row. These are views from one to the other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.graph.graph import Graph
from snn.graph.shapes import CellShape
from snn.kernels import Program, Stream
from snn.kernels.program import Tensors

Shapes = Mapping[Any, CellShape]


@dataclass(frozen=True)
class _StreamOfRows:
    stream: Stream

    @property
    def shape(self) -> tuple[int, int, int]:
        steps, batch, *cells = self.stream.shape
        return steps, batch, math.prod(cells)

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self.stream.read(start, stop, device).flatten(2)


def as_rows(x: Tensor | Stream) -> Tensor | Stream:
    """A (time, batch, *cells) input as (time, batch, width)."""
    return x.flatten(2) if isinstance(x, Tensor) else _StreamOfRows(x)


def state_as_rows(variables: Tensors, history: Tensors) -> tuple[Tensors, Tensors]:
    return {name: x.flatten(1) for name, x in variables.items()}, {name: x.flatten(2) for name, x in history.items()}


class ResultShapes(NamedTuple):
    """The shape of the cells of each result, by name. The fields are in the order of an `Evaluation`'s results."""

    outputs: Shapes
    recordings: Shapes
    counts: Shapes
    events: Shapes
    """Empty, since events number their cells."""
    variables: Shapes
    history: Shapes
    sampled_weights: Shapes
    """Empty, since weights keep the shape of their parameter."""

    @classmethod
    def of(
        cls, graph: Graph, program: Program, recorded: Mapping[str, str], copies: Mapping[str, str]
    ) -> "ResultShapes | None":
        """For a program that records and copies these signals, by name. None if every signal is a row already."""
        signals = {name: signal.cell_shape for name, signal in graph.signals.items()}
        if all(len(shape) <= 1 for shape in signals.values()):
            return None
        populations = {name: population.cell_shape for name, population in graph.populations.items()}
        return cls(
            {name: signal.cell_shape for name, signal in graph.outputs.items()},
            {name: signals[signal] for name, signal in recorded.items()},
            populations,
            {},
            {state: shape for name, shape in populations.items() for state in program.groups[name].states},
            signals | {name: signals[signal] for name, signal in copies.items()},
            {},
        )

    def restore(self, results: Sequence[Tensors]) -> list[Tensors]:
        """Results whose last axis is a row, in their declared shapes."""
        return [
            {name: x.unflatten(-1, shapes[name]) if len(shapes.get(name, ())) > 1 else x for name, x in part.items()}
            for part, shapes in zip(results, self, strict=True)
        ]
