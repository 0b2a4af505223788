"""How a run's outputs, recordings and counts are computed from what the scan records and sums."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from snn.graph.graph import Graph
from snn.kernels import LinkKind
from snn.model.names import Internal
from snn.model.steps import Tally


@dataclass(frozen=True)
class Results:
    """What operations are computed from, once the scan is done."""

    steps: int
    sequences: Mapping[str, Tensor]
    """Recorded signals and inputs."""
    tallies: Mapping[Internal, Tensor]
    weights: Mapping[str, Tensor]
    valid_steps: Mapping[str, Tensor]
    """(batch, 1), by mask."""
    computed: dict[str, Tensor] = field(default_factory=dict)


Formula = Callable[[Results], Tensor]

_TALLIES: dict[str, Any] = {"reduce_sum": "sum", "reduce_mean": "sum", "reduce_max": "max", "select_final": "last"}
"""The operation of the tally that each kind of reduction reads."""


def _for_each_row(kind: LinkKind, x: Tensor) -> Tensor:
    return kind.product(x.flatten(0, -2), None).unflatten(0, x.shape[:-1])


class Formulas:
    """Builds the formula for a signal, noting what the scan must record or tally for it."""

    def __init__(self, graph: Graph, stopped: frozenset[str]) -> None:
        self.graph, self.stopped = graph, stopped
        self.recorded: dict[str, None] = {}
        self.tallies: dict[Tally, None] = {}

    def value(self, signal: str) -> Formula:
        if self.graph.is_stepwise(signal):
            self.recorded[signal] = None
            return lambda run: run.sequences[signal]
        formula = self._stop(signal, self._operation(signal))

        def once(run: Results) -> Tensor:
            if signal not in run.computed:
                run.computed[signal] = formula(run)
            return run.computed[signal]

        return once

    def _stop(self, signal: str, formula: Formula) -> Formula:
        return (lambda run: formula(run).detach()) if signal in self.stopped else formula

    def _operation(self, signal: str) -> Formula:
        op, dt_s = self.graph.operations[self.graph.origin(signal)], self.graph.dt_ms / 1000
        if op.kind in _TALLIES:
            inner = self.tally(Tally(op.source, op.mask, _TALLIES[op.kind]))
        else:
            inner = self.value(op.source)

        if kind := op.link_kind(self.graph.signals[op.source]):
            return lambda run: _for_each_row(kind, inner(run))

        def steps(run: Results) -> Tensor | int:
            return run.valid_steps[op.mask] if op.mask else run.steps

        formulas: dict[str, Formula] = {
            "linear": lambda run: inner(run) @ run.weights[str(op.weight)],
            "reduce_mean": lambda run: inner(run) / steps(run),
            "duration_normalise": lambda run: inner(run) / (steps(run) * dt_s),
            "cumulative_sum": lambda run: inner(run).cumsum(0),
        }
        return formulas.get(op.kind, inner)

    def tally(self, tally: Tally) -> Formula:
        op = self.graph.operations.get(self.graph.origin(tally.signal))
        commutes = op is not None and op.kind == "linear" and tally.operation != "max"
        if op is None or (self.graph.is_stepwise(tally.signal) and not commutes):
            rounds = tally.operation == "sum" and self.graph.signals[tally.signal].signal_type != "spikes"
            self.tallies[replace(tally, compensated=rounds)] = None
            name = tally.name
            return lambda run: run.tallies[name]
        if commutes:  # sum first, and project once
            inner = self.tally(Tally(op.source, tally.mask, tally.operation))
            return self._stop(tally.signal, lambda run: inner(run) @ run.weights[str(op.weight)])
        whole = self.value(tally.signal)
        if tally.operation == "last":
            return lambda run: whole(run)[-1]
        if isinstance(mask := tally.mask, str):
            self.recorded[mask] = None

        def reduced(run: Results) -> Tensor:
            x, valid = whole(run), run.sequences[mask][..., None] if isinstance(mask, str) else None
            if tally.operation == "max":
                return (x if valid is None else x.masked_fill(valid == 0, -math.inf)).max(0).values
            return (x if valid is None else x * valid).sum(0)

        return reduced
