"""Refuses a run whose results or state would pass the size limit, before anything is allocated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from snn.errors import SnnError
from snn.graph.elements import Signal
from snn.graph.graph import Graph
from snn.inputs.checks import MAX_STEPS
from snn.model.synapses import synapse_uses
from snn.storage import check_size


@dataclass(frozen=True)
class _Floats:
    """How many floats something takes for each sample: once, and at each step."""

    what: str
    once: int
    each_step: int = 0

    @classmethod
    def of(cls, what: str, signals: list[Signal]) -> "_Floats":
        widths = [[s.width for s in signals if s.is_sequence == sequence] for sequence in (False, True)]
        return cls(what, *map(sum, widths))


class RunSize:
    """What a graph's runs allocate, when they record these signals by name."""

    def __init__(self, graph: Graph, recorded: Mapping[str, str]) -> None:
        projections = [k for k in graph.projections.values() if k.enabled]
        steps = {k.id: graph.delay_limits(k)[1] for k in projections}
        lags: dict[str, int] = {}
        for k in projections:
            if k.source:
                lags[k.source] = max(lags.get(k.source, 0), steps[k.id])
        cells = sum(part.size for table in (graph.populations, graph.projections) for part in table.values())
        cells += sum(math.prod(graph.parameters[k.weight].shape) for k in graph.plastic.values())
        history = sum(lag * graph.signals[source].width for source, lag in lags.items())
        # Connections with fixed delays of their own add to a ring buffer of future drive, one for each synapse.
        rings = sum(
            use.first.size * max((steps[k.id] - k.delay_steps for k in use.links.values() if k.delays), default=0)
            for use in synapse_uses(graph, (), ())
        )
        longest = max(steps, key=steps.__getitem__, default="")
        delays = f" (projection {longest!r} has a delay of {steps[longest]:,} steps)" if history else ""
        signals = [graph.signals[signal] for signal in recorded.values()]
        self._parts = [
            _Floats.of(f"the recordings {list(recorded)} (the recording 'none' keeps nothing)", signals),
            _Floats.of(f"the outputs {list(graph.outputs)}", list(graph.outputs.values())),
            _Floats(f"the state{delays}", cells + history + rings),
        ]
        # The backward pass holds each target's gradient for as many steps as its projection is delayed.
        self._backward = _Floats(f"the delayed gradients{delays}", sum(steps[k.id] * k.size for k in projections))

    def check(self, steps: int, samples: int, *, gradients: bool = False) -> None:
        if steps > MAX_STEPS:
            raise SnnError(f"a run of {steps:,} steps is past the limit of {MAX_STEPS:,}")
        parts = [*self._parts, self._backward] if gradients else self._parts
        floats, what = max((part.once + steps * part.each_step, part.what) for part in parts)
        check_size(f"{what}, for {steps:,} steps of {samples:,} samples,", 4 * floats * samples)
