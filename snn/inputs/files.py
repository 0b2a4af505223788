"""Bindings from NPY and NPZ files."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph
from snn.inputs.bindings import DenseArrayBinding, EventStreamBinding
from snn.inputs.checks import MAX_STEPS, as_array, as_graph, whole
from snn.inputs.protocol import file_source
from snn.storage import array_names, read_array, read_arrays

_EVENT_FIELDS = ("steps", "batches", "channels", "steps_count", "batch_size")


def _tensor(path: str | Path, key: str | None, array: Any) -> Tensor:
    return torch.from_numpy(as_array(f"array {key!r} of {path}" if key else str(path), array))


def read_by_id(
    path: str | Path, ids: Collection[str], kind: str, alias: str | None = None
) -> list[tuple[str, Tensor, dict[str, Any]]]:
    """(id, tensor, source) for each array. An NPY file, or an NPZ that holds only `alias`, stands for the one id."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise SnnError(f"{path}: expected an .npy or .npz file")
    source = file_source(path)
    if suffix == ".npy":
        if len(ids) != 1:
            raise SnnError(f"{path}: NPY binds only to exactly one {kind}; for {sorted(ids)}, use an NPZ keyed by id")
        return [(next(iter(ids)), _tensor(path, None, read_array(path)), {**source, "array": None})]
    keys = array_names(path)
    owners = {keys[0]: next(iter(ids))} if keys == (alias,) and len(ids) == 1 else {key: key for key in keys}
    if not keys or not set(owners.values()) <= set(ids):
        raise SnnError(f"{path}: expected arrays named for the {kind}s {sorted(ids)}, found {sorted(keys)}")
    arrays = read_arrays(path)
    return [(owners[key], _tensor(path, key, arrays[key]), {**source, "array": key}) for key in sorted(keys)]


def load_dense_array_bindings(path: str | Path, graph: Graph) -> tuple[DenseArrayBinding, ...]:
    """Bind an NPY file to a graph's only input, or the arrays of an NPZ file to the inputs of the same names."""
    rows = read_by_id(path, as_graph(graph).inputs, "graph input", alias="input_spikes")
    return tuple(DenseArrayBinding(*row) for row in rows)


def load_event_stream_bindings(path: str | Path, graph: Graph) -> tuple[EventStreamBinding, ...]:
    """Bind an NPZ of `steps`, `batches`, `channels`, `steps_count` and `batch_size`, or of `<input id>.steps`, ...

    Keys without a prefix bind to the graph's only spike input.
    """
    inputs, keys = as_graph(graph).inputs, set(array_names(path))
    prefixes = {name: f"{name}." for name in sorted(inputs) if any(f"{name}.{f}" in keys for f in _EVENT_FIELDS)}
    if not prefixes:
        candidates = [name for name in inputs if inputs[name].signal_type == "spikes" or len(inputs) == 1]
        if len(candidates) != 1:
            raise SnnError(
                f"{path}: the graph has the inputs {sorted(inputs)}, so each key needs an input id and a period "
                f"as its prefix; found {sorted(keys)}"
            )
        prefixes = {candidates[0]: ""}
    expected = {prefix + field for prefix in prefixes.values() for field in _EVENT_FIELDS}
    if keys != expected:
        raise SnnError(
            f"{path} is not an event file for the inputs {sorted(prefixes)}: "
            f"missing keys {sorted(expected - keys)}, unexpected keys {sorted(keys - expected)}"
        )
    arrays, source = read_arrays(path), file_source(path)
    bindings = []
    for name, prefix in prefixes.items():
        key = {field: prefix + field for field in _EVENT_FIELDS}
        steps, batches, channels = (_tensor(path, key[field], arrays[key[field]]) for field in _EVENT_FIELDS[:3])
        count = whole(f"{key['steps_count']!r} of {path}", arrays[key["steps_count"]], 1, MAX_STEPS)
        batch = whole(f"{key['batch_size']!r} of {path}", arrays[key["batch_size"]], 1)
        bindings.append(EventStreamBinding(name, steps, batches, channels, count, batch, {**source, "arrays": key}))
    return tuple(bindings)
