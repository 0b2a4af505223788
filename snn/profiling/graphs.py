"""Counts for a `Model`, which is run a window of steps at a time, recording what its projections read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.graph.elements import Operation, Projection
from snn.graph.graph import Graph
from snn.graph.slices import Slice
from snn.graph.sparse import Background
from snn.inputs.masks import counted_steps
from snn.model import Model, State
from snn.model.arguments import checked_inputs
from snn.model.draws import noise_seed
from snn.profiling.activity import WINDOW_VALUES, Activity, Zeros
from snn.profiling.backgrounds import BackgroundCounter
from snn.profiling.operations import Counts, projection_counts


class Source(NamedTuple):
    """What a weight reads: a signal, or some of its cells."""

    signal: str
    cells: Slice | None = None

    @classmethod
    def of(cls, element: Projection | Operation) -> "Source":
        return cls(str(element.source), element.source_cells if isinstance(element, Projection) else None)

    def values_in(self, signals: Mapping[str, Tensor]) -> Tensor:
        """Its (time, batch, ...) part of these signals."""
        return self.cells.select.pick(signals[self.signal].flatten(2)) if self.cells else signals[self.signal]


class GraphCounter:
    """Adds up the activity of a model over any number of calls."""

    def __init__(self, model: Model) -> None:
        self.model, graph = model, model.bundle.graph
        self.rows = 0
        """The steps that were counted, summed over the samples."""
        linear = {op.id: op for op in graph.operations.values() if op.weight}
        self._weighted: dict[str, Projection | Operation] = {**graph.projections, **linear}
        self._spikes = {name: p.spikes.id for name, p in graph.populations.items() if p.spiking}
        delays: dict[Source, list[int]] = {Source(signal): [] for signal in self._spikes.values()}
        self._backgrounds: dict[str, BackgroundCounter] = {}
        for name, element in self._weighted.items():
            if isinstance(background := graph.connectivity(str(element.weight)), Background):
                self._backgrounds[name] = BackgroundCounter(background)
            else:
                limits = graph.delay_limits(element) if isinstance(element, Projection) else (0,)
                delays.setdefault(Source.of(element), []).extend(limits)
        self._activity: dict[Source, Activity] = {}
        for source, steps in delays.items():
            width = len(source.cells) if source.cells else graph.signals[source.signal].width
            every_delay = range(min(steps, default=0), max(steps, default=0) + 1)
            self._activity[source] = Activity(source.signal, width, every_delay)
        signals = dict.fromkeys(source.signal for source in delays)
        self._stepwise = [signal for signal in signals if graph.is_stepwise(signal)]
        self._after_the_loop = [signal for signal in signals if not graph.is_stepwise(signal)]
        # Stand-ins leave the model's plans and captured calls alone. Calling their `forward` runs none of its hooks.
        self._loop = model._stand_in(replace(model.bundle, graph=_time_loop_of(graph), training=None), training=False)
        self._whole = model._stand_in(model.bundle, training=False)

    def add(self, inputs: Any, valid: Tensor | None, state: State | None = None, **options: Any) -> int:
        """Counts one call with these arguments of the model, and returns its batch size.

        Only the `valid` steps count, which are by default those that any mask input keeps.
        """
        graph, like = self.model.bundle.graph, self.model._working()
        _, steps, batch = checked_inputs(graph, inputs, like, options.get("steps"), options.get("batch"))
        if valid is None:
            valid = counted_steps(inputs[name] for name, x in graph.inputs.items() if x.signal_type == "mask")
        seed = noise_seed(options.get("seed"), state)
        shared = {"seed": seed, "batch": batch, "interventions": options.get("interventions", ())}
        self.rows += steps * batch if valid is None else int(valid.sum())

        if self._after_the_loop:  # a weight that reads a sum over time, which only a whole run has
            run = self._whole.forward(inputs, state, record=self._after_the_loop, steps=steps, **shared)
            for signal, x in run.recordings.items():
                self._activity[Source(signal)].add(*((x, valid) if graph.signals[signal].is_sequence else (x[None],)))

        history, first = ({}, 0) if state is None else (state.history, state.completed_steps)
        past = {source: source.values_in(history) for source in self._activity if source.signal in history}
        width = sum(graph.signals[signal].width for signal in self._stepwise)
        width += sum(counter.background.targets for counter in self._backgrounds.values())
        length = max(1, WINDOW_VALUES // (batch * max(width, 1)))
        for start in range(0, steps if width else 0, length):
            stop = min(start + length, steps)
            window = {name: _steps_of(x, start, stop, like.device) for name, x in inputs.items()}
            run = self._loop.forward(window, state, record=self._stepwise, steps=stop - start, **shared)
            state, counted = run.state, None if valid is None else valid[start:stop]
            for source, activity in self._activity.items():
                if source.signal in run.recordings:
                    past[source] = activity.add(source.values_in(run.recordings), counted, past.get(source))
            for background in self._backgrounds.values():
                background.add(first + start, stop - start, batch, counted)
        return batch

    def projections(self) -> dict[str, Counts]:
        graph, values = self.model.bundle.graph, self._parameters()
        return {
            name: self._backgrounds[name].counts(values[str(element.weight)])
            if name in self._backgrounds
            else projection_counts(graph, element, values, self._activity[Source.of(element)])
            for name, element in self._weighted.items()
        }

    def populations(self) -> dict[str, Zeros]:
        return {name: self._activity[Source(signal)] for name, signal in self._spikes.items()}

    def parameter_bytes(self) -> int:
        return sum(x.nbytes for x in self._parameters().values())

    def _parameters(self) -> Mapping[str, Tensor]:
        """As `Model.weights`, but without a copy."""
        return {name: self.model._bounded(name).detach() for name in self.model.bundle.graph.parameters}


def _steps_of(x: Any, start: int, stop: int, device: torch.device) -> Tensor:
    if not isinstance(x, Tensor):
        return x.read(start, stop, device)
    return x[start:stop] if x.layout == torch.strided else x.narrow_copy(0, start, stop - start)


def _time_loop_of(graph: Graph) -> Graph:
    """The graph without what is computed from a whole run, such as a rate, which would refuse a part of one."""
    loop = replace(
        graph,
        operations={name: op for name, op in graph.operations.items() if graph.is_stepwise(op.signal.id)},
        outputs={},
        observables={
            name: x for name, x in (*graph.outputs.items(), *graph.observables.items()) if graph.is_stepwise(x.id)
        },
    )
    vars(loop)["_links"] = graph._links  # so that delays are not drawn again
    return loop
