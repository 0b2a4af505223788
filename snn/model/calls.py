"""The parts of a model's call that need no parameter: its options, the inputs that it makes, and its results."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from snn.graph.graph import Graph
from snn.kernels.links.poisson import KEY_BYTES
from snn.model import transforms
from snn.model.arguments import ids, listed
from snn.model.draws import Keys, noise_seed, random_inputs
from snn.model.dropout import dropout_inputs
from snn.model.interventions import (
    AddPoissonSpikes,
    FreezeWeights,
    ScaleProjection,
    SpikeEdit,
    check_intervention,
)
from snn.model.names import CLOCK, KEYS
from snn.model.plan import Plan
from snn.model.spike_times import SpikeTimes
from snn.model.state import State
from snn.model.stimuli import stimulus_inputs
from snn.model.wishes import Edit, Wishes
from snn.settings import checked_seed


class Call(NamedTuple):
    """The arguments of `Model.forward`, as they were given."""

    inputs: Any
    state: State | None
    record: Any
    count: Any
    count_mask: Tensor | None
    seed: int | None
    interventions: Any
    steps: Any
    batch: int | None
    spike_times: Any
    weights_every: Any
    progress: Callable[[int], None] | None


class Changes(NamedTuple):
    """A call's interventions, checked and sorted by kind."""

    edits: tuple[SpikeEdit, ...] = ()
    frozen: tuple[str, ...] = ()
    scales: tuple[ScaleProjection, ...] = ()

    @classmethod
    def of(cls, graph: Graph, interventions: Any) -> "Changes":
        if not (changes := listed(interventions)):
            return cls()
        for change in changes:
            check_intervention(graph, change)
        return cls(
            tuple(change for change in changes if isinstance(change, SpikeEdit)),
            tuple(change.projection_id for change in changes if isinstance(change, FreezeWeights)),
            tuple(change for change in changes if isinstance(change, ScaleProjection)),
        )


class Span(NamedTuple):
    """The steps and samples that a call covers."""

    first: int
    """How many steps were done before it."""
    steps: int
    batch: int


def wishes_of(call: Call, changes: Changes, no_grad: bool, dropout: bool, annealed_slope: bool) -> Wishes:
    """The kind of call that this is. The three flags come from the model."""
    count, timed = ids(call.count, "count"), tuple(dict.fromkeys(ids(call.spike_times, "spike_times")))
    record = call.record if isinstance(call.record, str) else ids(call.record, "record")
    edits = tuple([Edit(edit.population_id, isinstance(edit, AddPoissonSpikes), edit.cells) for edit in changes.edits])
    masked_count = bool(count) and call.count_mask is not None
    return Wishes(record, count, masked_count, edits, no_grad, timed, dropout, annealed_slope, changes.frozen)


def add_made_inputs(
    sources: dict[Any, Any], plan: Plan, call: Call, edits: Sequence[SpikeEdit], span: Span, like: Tensor
) -> int | None:
    """Adds noise, stimuli and dropout to the user's inputs. Returns the seed of the noise, for the state to keep."""
    graph, state, (first, steps, batch) = plan.graph, call.state, span
    seed = None if call.seed is None else checked_seed(call.seed, "seed")
    stream = None if state is None else state.noise_seed
    if plan.noisy or plan.counted or KEYS in plan.program.inputs or any(edit.seed is None for edit in edits):
        stream = noise_seed(seed, state)
    sources |= random_inputs(graph, plan.noisy, edits, stream, *span)
    if plan.currents or plan.counted:
        transforms.check_stimuli_can_be_exported(state)
        sources |= stimulus_inputs(graph, plan.currents, plan.counted, stream, *span, like.dtype)
    if KEYS in plan.program.inputs:
        sources[KEYS] = Keys((steps, batch, KEY_BYTES), first, f"background {stream}")
    if plan.dropouts:
        sources |= dropout_inputs(graph, plan.dropouts, sources, seed, *span)
    if CLOCK in plan.program.inputs:
        sources[CLOCK] = like.expand(steps, batch, 1)
    return stream


def as_spike_times(graph: Graph, populations: Iterable[str], events: Any, span: Span) -> dict[str, SpikeTimes]:
    """The scan's lists of events, by population."""
    found = {}
    for name in populations:
        at, samples, cells = events[f"{name}.spikes"]
        size = graph.populations[name].size
        found[name] = SpikeTimes(at, samples, cells, graph.dt_ms, size, span.batch, span.first, span.steps)
    return found
