"""How a run's outputs, recordings and counts are computed from what the scan records and sums."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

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
        if op.kind in ("reduce_sum", "reduce_mean", "select_final"):
            inner = self.tally(Tally(op.source, op.mask, last=op.kind == "select_final"))
        else:
            inner = self.value(op.source)

        if op.pooling:
            kind = op.pooling.link_kind(self.graph.signals[op.source].cell_shape)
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
        if op is None or (op.pooling and self.graph.is_stepwise(tally.signal)):
            rounds = not tally.last and self.graph.signals[tally.signal].signal_type != "spikes"
            self.tallies[replace(tally, compensated=rounds)] = None
            name = tally.name
            return lambda run: run.tallies[name]
        if op.kind == "linear":  # sum first, and project once
            inner = self.tally(Tally(op.source, tally.mask, tally.last))
            return self._stop(tally.signal, lambda run: inner(run) @ run.weights[str(op.weight)])
        whole = self.value(tally.signal)
        if tally.last:
            return lambda run: whole(run)[-1]
        if isinstance(mask := tally.mask, str):
            self.recorded[mask] = None
            return lambda run: (whole(run) * run.sequences[mask][..., None]).sum(0)
        return lambda run: whole(run).sum(0)
