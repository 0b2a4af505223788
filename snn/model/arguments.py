"""Checks what a model is called with. Values are not scanned, so nothing here waits for a GPU, but a float mask."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.graph import Graph
from snn.kernels import Program, Stream
from snn.model.names import is_internal
from snn.model.shapes import ResultShapes, as_rows
from snn.model.state import State
from snn.model.transforms import hides_values
from snn.settings import whole_number
from snn.units import Quantity, nearest_steps, scalar


def checked_inputs(
    graph: Graph, inputs: Any, like: Tensor, steps: Any, batch: int | None
) -> tuple[dict[Any, Tensor | Stream], int, int]:
    """The inputs by signal id, as rows, with masks as (time, batch, 1) booleans; then the steps and the batch size."""
    if not isinstance(inputs, (dict, Mapping)):  # the first test is far quicker
        raise SnnError(f"expected a dict with the inputs {list(graph.inputs)}, got {type(inputs).__name__}")
    if inputs.keys() != graph.inputs.keys():
        raise SnnError(f"expected the inputs {list(graph.inputs)}, got {list(inputs)}")
    checked: dict[str, Tensor | Stream] = {}
    steps = None if steps is None else checked_steps(steps, graph.dt_ms)
    batch = None if batch is None else whole_number(batch, "batch")
    for name, declared in graph.inputs.items():
        x = inputs[name]
        if not isinstance(x, Tensor) and not (hasattr(x, "read") and hasattr(x, "shape")):
            raise SnnError(f"input {name!r}: expected a torch tensor, got {type(x).__name__}")
        shape = tuple(x.shape)
        if len(shape) != len(declared.shape) or shape[2:] != declared.shape[2:] or 0 in shape:
            raise SnnError(f"input {name!r}: expected shape {declared.shape} with no empty axis, got {shape}")
        steps, batch = shape[0] if steps is None else steps, shape[1] if batch is None else batch
        if shape[:2] != (steps, batch):
            hint = "; time comes first" if shape[:2] == (batch, steps) else ""
            raise SnnError(f"input {name!r}: expected {steps} steps and a batch of {batch}, got shape {shape}{hint}")
        if isinstance(x, Tensor):
            if x.device != like.device:
                raise SnnError(f"input {name!r} is on {x.device}, but the model is on {like.device}")
            x = x if x.layout == torch.strided else x.to_dense()
            if declared.signal_type == "mask":
                x = checked_mask(f"input {name!r}", x, (steps, batch), like)
            elif x.dtype not in (torch.bool, torch.uint8, like.dtype):
                if x.dtype == torch.float64 or x.is_complex():
                    raise SnnError(
                        f"input {name!r} is {x.dtype}, but the model runs in {like.dtype}; "
                        "convert it with .float(), or the model with .double()"
                    )
                x = x.to(like.dtype)
        checked[f"{name}.value"] = x if len(shape) <= 3 else as_rows(x)
    if steps is None:
        raise SnnError(f"network {graph.name!r} has no input to take the length of a run from; pass steps=")
    if graph.samples and batch not in (None, graph.samples):
        names = [name for name, (x, unit) in graph.stimuli.items() if x.samples(graph.dt_ms, unit) > 1]
        raise SnnError(f"stimulus {names[0]!r} has values for {graph.samples} samples, but the batch has {batch}")
    return checked, steps, batch or graph.samples or 1


def checked_steps(steps: Any, dt_ms: float) -> int:
    """The length of a run, given as a number of steps or as a time, which rounds to the nearest step."""
    if not isinstance(steps, Quantity):
        return whole_number(steps, "steps")
    if (count := int(nearest_steps(scalar(steps, "ms", "steps"), dt_ms))) < 1:
        raise SnnError(f"steps: expected at least one step of {dt_ms:g} ms, got {steps!r}")
    return count


def checked_mask(what: str, mask: Any, shape: tuple[int, int], like: Tensor) -> Tensor:
    """A (time, batch) mask of any number type, as (time, batch, 1) booleans."""
    if not isinstance(mask, Tensor) or mask.shape != shape or mask.device != like.device:
        got = f"shape {tuple(mask.shape)} on {mask.device}" if isinstance(mask, Tensor) else type(mask).__name__
        raise SnnError(f"{what}: expected a (time, batch) tensor of shape {shape} on {like.device}, got {got}")
    if mask.is_floating_point() and not hides_values() and mask.isnan().any():
        raise SnnError(f"{what}: a mask is true or false at each step, but this one holds NaN")
    return mask.bool()[..., None]


def valid_steps(graph: Graph, inputs: Mapping[str, Any], steps: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """How many steps each mask keeps, shaped (batch, 1). Refuses a duration that the run lacks.

    On the CPU it refuses an empty window too. On a GPU that check would wait for the device, so a mean is NaN instead.
    """
    counts: dict[str, Tensor] = {}
    for op in graph.operations.values():
        if op.duration_s is not None and abs(op.duration_s * 1000 / graph.dt_ms - steps) > 0.5 + 1e-6:
            raise SnnError(
                f"readout {op.id!r} has a duration of {op.duration_s:g} s, but the run lasts "
                f"{steps * graph.dt_ms / 1000:g} s ({steps} steps); for runs of varying length, give it a mask"
            )
        if op.mask and op.mask not in counts:
            counts[op.mask] = kept = inputs[op.mask].sum(0, dtype=dtype)
            if kept.is_cpu and not hides_values() and not kept.all():
                empty = (kept[:, 0] == 0).nonzero()[:10, 0].tolist()
                mask = graph.origin(op.mask)
                raise SnnError(f"{op.id!r} has an empty window: mask {mask!r} has no valid step in samples {empty}")
    return counts


def listed(items: Any) -> tuple[Any, ...]:
    """Several things, or one, as a tuple."""
    return tuple(items) if isinstance(items, (tuple, Iterable)) and not isinstance(items, str) else (items,)


def ids(items: Any, what: str) -> tuple[str, ...]:
    """The ids of one or several elements, each passed as itself or as its id."""
    if type(items) is tuple and not items:  # the usual case, for which the rest would take microseconds
        return ()
    names = tuple([getattr(item, "id", item) for item in listed(items)])
    if not all(isinstance(name, str) for name in names):
        raise SnnError(f"{what}: expected a name or a list of names, got {items!r}")
    return names


def recorded_signals(graph: Graph, record: str | Iterable[str]) -> dict[str, str]:
    """The signal id behind each name in `run.recordings`."""
    exposed = {name: signal.id for name, signal in graph.observables.items()}
    if record == "none":
        return {}
    if record == "observables":
        return exposed
    if record == "full":
        cells = [
            f"{p.id}.{name}"
            for p in graph.populations.values()
            for name in ("spikes", "voltage")
            if name in p.signal_names
        ]
        return {signal: signal for signal in (*cells, *(k.signal.id for k in graph.projections.values()))} | exposed
    known = {signal: signal for signal in graph.signals} | exposed
    known |= {op.id: op.signal.id for op in graph.operations.values() if op.cells}
    names = [record] if isinstance(record, str) else list(record)
    if unknown := [name for name in names if name not in known]:
        hint = "; a slice must be declared first, with net.expose" if "]." in unknown[0] else ""
        if unknown[0] in (k.weight for k in graph.plastic.values()):
            hint = "; to follow plastic weights over time, pass weights_every="
        raise SnnError(
            f"record: expected 'none', 'observables', 'full' or names from {list(known)}, got {unknown}{hint}"
        )
    return {name: known[name] for name in names}


def check_state(
    state: Any, signature: str, program: Program, shapes: ResultShapes | None, batch: int, like: Tensor
) -> None:
    """Refuses a state that this run cannot continue."""
    if not isinstance(state, State):
        raise SnnError(f"state: expected an earlier run's .state, got {type(state).__name__}")
    if state.signature != signature:
        raise SnnError("the state belongs to another network: its dt, neurons, synapses, sizes or delays differ")
    values: dict[Any, tuple[int, ...]]
    history: dict[Any, tuple[int, ...]]
    values = {k: (batch, g.size) for g in program.groups.values() for k in g.states if not is_internal(k)}
    history = {signal: (lag, batch, program.widths[signal]) for signal, lag in program.lags.items() if lag}
    if shapes:
        values = {name: (batch, *shapes.variables.get(name, shape[1:])) for name, shape in values.items()}
        history = {signal: (*shape[:2], *shapes.history.get(signal, shape[2:])) for signal, shape in history.items()}
    values |= {f"{name}.weight": (batch, *kind.connections.shape) for name, kind in program.plastic.items()}
    if (now := _shared_synapses(values)) != (before := _shared_synapses(state.variables)):
        raise SnnError(
            f"the projections share their synapses otherwise: {before or 'none'} then, and {now or 'none'} now. "
            "Sparse projections onto one port share a synapse only while its constants are equal and none is exposed, "
            "so keep both of those as they were in the earlier run"
        )
    parts: list[tuple[Any, Any]] = [(values, state.variables), (history, state.history)]
    for expected, found in parts:
        for name, shape in expected.items():
            x = found.get(name)
            if x is None and any(name.rpartition(".")[0] in shared.split(" + ") for shared in now):
                raise SnnError(
                    f"state {name!r} is missing, since that projection shared its synapse with others; to record it "
                    "in a run that continues, record it in the earlier run too, or expose it in the network"
                )
            if x is None or x.shape != shape:
                got = "nothing" if x is None else tuple(x.shape)
                raise SnnError(f"state {name!r}: expected shape {shape} for a batch of {batch}, got {got}")
            if x.device != like.device or x.dtype != like.dtype:
                raise SnnError(f"state {name!r} is {x.dtype} on {x.device}; the model is {like.dtype} on {like.device}")


def _shared_synapses(variables: Iterable[str]) -> list[str]:
    """Each synapse that projections share, as "a + b", going by the names of state variables."""
    return sorted({name.rpartition(".")[0] for name in variables if " + " in name})
