"""The one validation path for dense, event and Poisson bindings, and the resolvers that return dense tensors."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph
from snn.inputs.binders import Bound, bind_dense, bind_events, bind_poisson
from snn.inputs.bindings import DenseArrayBinding, EventStreamBinding, PoissonInputBinding, ResolvedDenseInputs
from snn.inputs.checks import as_graph, exact_cover
from snn.inputs.protocol import make_protocol
from snn.inputs.streams import Value, whole_tensor
from snn.storage import check_size

_RESOLUTIONS = {
    "event_stream": {
        "coordinates": "zero_based_integer_steps",
        "ordering": "step,batch,channel",
        "duplicates": "reject",
        "materialization": "binary_dense",
    },
    "poisson": {
        "distribution": "independent Bernoulli trials with probability rate * dt",
        "rate_selection": "per_presentation",
    },
}


class BoundInputs(NamedTuple):
    """Checked inputs, in compact form, and their protocol."""

    inputs: dict[str, Value]
    protocol: dict[str, Any]

    def dense(self, device: torch.device | str) -> ResolvedDenseInputs:
        tensors = {}
        for name, value in self.inputs.items():
            check_dense_size(name, tuple(value.shape))
            tensor = whole_tensor(value, device)
            tensors[name] = tensor if name in self.protocol["masks"] else tensor.float()
        return ResolvedDenseInputs(tensors, self.protocol)


def check_dense_size(name: str, shape: tuple[int, ...]) -> None:
    check_size(f"input {name!r} as a dense tensor of shape {shape}, which snn.simulate avoids,", 4 * math.prod(shape))


def _listed(bindings: Iterable[Any], kind: type) -> list[Any]:
    items = list(bindings) if isinstance(bindings, Iterable) else [bindings]
    if wrong := [type(item).__name__ for item in items if not isinstance(item, kind)]:
        raise SnnError(f"expected a sequence of {kind.__name__}, got a {wrong[0]} in it")
    return items


def _check_common_axes(bound: Mapping[str, Bound]) -> None:
    (first, axes), *others = ((name, tuple(b.value.shape[:2])) for name, b in bound.items())
    for name, other in others:
        if other != axes:
            hint = "; the time and batch axes of one look swapped: time comes first" if other == axes[::-1] else ""
            raise SnnError(
                f"inputs must share their duration and batch size, but the (time, batch) axes are {other} "
                f"for input {name!r} and {axes} for input {first!r}{hint}"
            )


def bind_inputs(
    graph: Graph,
    *,
    dense_bindings: Iterable[DenseArrayBinding] = (),
    event_bindings: Iterable[EventStreamBinding] = (),
    poisson_bindings: Iterable[PoissonInputBinding] = (),
    inputs: Mapping[str, Tensor] | None = None,
    seed: int = 0,
    protocol: Mapping[str, Any] | None = None,
    first_step: int = 0,
) -> BoundInputs:
    """Validate a request without making anything dense. Poisson inputs start at `first_step` of their sequence."""
    graph = as_graph(graph)
    dense = _listed(dense_bindings, DenseArrayBinding)
    events, poisson = _listed(event_bindings, EventStreamBinding), _listed(poisson_bindings, PoissonInputBinding)
    if inputs is not None and not isinstance(inputs, Mapping):
        raise SnnError(f"inputs must map the input ids {sorted(graph.inputs)} to tensors, got {type(inputs).__name__}")
    if dense and inputs:
        raise SnnError("give dense arrays either as bindings or as inputs, not both")
    dense += [DenseArrayBinding(name, value) for name, value in (inputs or {}).items()]
    exact_cover("graph inputs", (binding.input_id for binding in (*dense, *events, *poisson)), graph.inputs)
    if not graph.inputs:
        raise SnnError(f"graph {graph.name!r} has no input to bind")
    bound = {binding.input_id: bind_dense(graph, binding) for binding in dense}
    bound |= {binding.input_id: bind_events(graph, binding) for binding in events}
    bound |= {binding.input_id: bind_poisson(graph, binding, first_step) for binding in poisson}
    _check_common_axes(bound)

    rows = [b.row for b in bound.values()]
    kinds = sorted({row["representation"] for row in rows})
    representation = kinds[0] if len(kinds) == 1 else "mixed"
    record = make_protocol(graph.dt_ms, representation, rows, rows[0]["shape"][:2], seed, protocol)
    if resolutions := {kind: dict(_RESOLUTIONS[kind]) for kind in kinds if kind in _RESOLUTIONS}:
        record["resolution"] = resolutions if len(kinds) > 1 else resolutions[kinds[0]]
    if poisson:
        record["seeds"]["poisson"] = {b.input_id: bound[b.input_id].row["seed"] for b in poisson}
    return BoundInputs({name: b.value for name, b in bound.items()}, record)


def resolve_input_bindings(
    graph: Graph,
    *,
    dense_bindings: Iterable[DenseArrayBinding] = (),
    event_bindings: Iterable[EventStreamBinding] = (),
    inputs: Mapping[str, Tensor] | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
    protocol: Mapping[str, Any] | None = None,
    poisson_bindings: Iterable[PoissonInputBinding] = (),
) -> ResolvedDenseInputs:
    """Check any mix of bindings against the graph, and return dense tensors with the protocol.

    `seed` is recorded as the execution seed. `protocol` is the caller's own metadata.
    """
    return bind_inputs(
        graph,
        dense_bindings=dense_bindings,
        event_bindings=event_bindings,
        poisson_bindings=poisson_bindings,
        inputs=inputs,
        seed=seed,
        protocol=protocol,
    ).dense(device)


def resolve_dense_array_bindings(
    graph: Graph,
    *,
    bindings: Iterable[DenseArrayBinding] = (),
    inputs: Mapping[str, Tensor] | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
    protocol: Mapping[str, Any] | None = None,
) -> ResolvedDenseInputs:
    """`resolve_input_bindings` for dense arrays alone."""
    return bind_inputs(graph, dense_bindings=bindings, inputs=inputs, seed=seed, protocol=protocol).dense(device)


def resolve_event_stream_bindings(
    graph: Graph,
    *,
    bindings: Iterable[EventStreamBinding],
    device: torch.device | str = "cpu",
    seed: int = 0,
    protocol: Mapping[str, Any] | None = None,
) -> ResolvedDenseInputs:
    """`resolve_input_bindings` for event streams alone."""
    return bind_inputs(graph, event_bindings=bindings, seed=seed, protocol=protocol).dense(device)


def resolve_poisson_input_bindings(
    graph: Graph,
    *,
    bindings: Iterable[PoissonInputBinding],
    device: torch.device | str = "cpu",
    seed: int = 0,
    protocol: Mapping[str, Any] | None = None,
) -> ResolvedDenseInputs:
    """`resolve_input_bindings` for Poisson inputs alone."""
    return bind_inputs(graph, poisson_bindings=bindings, seed=seed, protocol=protocol).dense(device)
