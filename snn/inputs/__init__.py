"""Bind data to a graph's inputs: dense arrays, event streams, Poisson spikes and dataset snapshots."""

from snn.inputs.bindings import (
    DatasetEncoder,
    DatasetSnapshotBinding,
    DenseArrayBinding,
    EventStreamBinding,
    PoissonInputBinding,
    ResolvedDenseInputs,
    TargetArrayBinding,
)
from snn.inputs.files import load_dense_array_bindings, load_event_stream_bindings
from snn.inputs.resolve import (
    bind_inputs,
    resolve_dense_array_bindings,
    resolve_event_stream_bindings,
    resolve_input_bindings,
    resolve_poisson_input_bindings,
)
from snn.inputs.snapshot import Batch, Snapshot, open_snapshot, resolve_dataset_snapshot_binding, write_snapshot
from snn.inputs.targets import load_target_array_bindings, resolve_target_array_bindings

__all__ = [
    "Batch",
    "DatasetEncoder",
    "DatasetSnapshotBinding",
    "DenseArrayBinding",
    "EventStreamBinding",
    "PoissonInputBinding",
    "ResolvedDenseInputs",
    "Snapshot",
    "TargetArrayBinding",
    "bind_inputs",
    "load_dense_array_bindings",
    "load_event_stream_bindings",
    "load_target_array_bindings",
    "open_snapshot",
    "resolve_dataset_snapshot_binding",
    "resolve_dense_array_bindings",
    "resolve_event_stream_bindings",
    "resolve_input_bindings",
    "resolve_poisson_input_bindings",
    "resolve_target_array_bindings",
    "write_snapshot",
]
