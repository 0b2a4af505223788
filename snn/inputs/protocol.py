"""The execution protocol: a versioned JSON record of the data that a run was given.

Replay and resume compare a stored protocol with the present one. A key that is added later must therefore be left out,
or be None, while its setting is at its default.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snn.errors import SnnError
from snn.graph import Input
from snn.inputs.checks import json_copy, whole
from snn.storage import file_digest

PROTOCOL_SCHEMA = "tools/snnsim.execution-protocol/v1"
BINDING_SCHEMAS = {
    "dense_array": "tools/snnsim.dense-array-binding/v1",
    "event_stream": "tools/snnsim.event-stream-binding/v1",
    "mixed": "tools/snnsim.mixed-input-bindings/v1",
    "poisson": "tools/snnsim.poisson-input-binding/v1",
    "dataset_snapshot": "tools/snnsim.dataset-snapshot-binding/v1",
    "none": None,
}
RESERVED = frozenset(
    {"schema", "binding_schema", "representation", "inputs", "timing", "masks", "seeds", "resolution"}
    | {"dataset_binding", "targets", "training_iteration"}
)


def file_source(path: str | Path, kind: str = "file") -> dict[str, Any]:
    return {"kind": kind, "path": str(Path(path).resolve()), "digest": file_digest(path)}


def binding_source(what: str, source: Mapping[str, Any]) -> dict[str, Any]:
    """The record of where a binding's data came from. A binding that does not say was made in memory."""
    return json_copy(f"the source of {what}", source) or {"kind": "memory"}


def input_row(declared: Input, representation: str, shape: Sequence[int], **details: Any) -> dict[str, Any]:
    return {
        "input_id": declared.id,
        "representation": representation,
        "shape": list(shape),
        "dtype": "bool" if declared.signal_type == "mask" else "float32",
        "signal_type": declared.signal_type,
        "unit": declared.unit,
        **details,
    }


def make_protocol(
    dt_ms: float,
    representation: str,
    rows: Sequence[dict[str, Any]],
    axes: Sequence[int],
    seed: int,
    metadata: Mapping[str, Any] | None,
    dataset: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The fields of every route, with the caller's `metadata`. That must agree with a route's own `dataset` facts."""
    extra = json_copy("the protocol metadata", {} if metadata is None else metadata)
    if reserved := sorted(RESERVED & extra.keys()):
        raise SnnError(f"protocol metadata cannot override the reserved fields {reserved}")
    claimed = json_copy("the protocol's 'dataset'", extra.pop("dataset", {}))
    for key, fact in (dataset or {}).items():
        if claimed.get(key, fact) != fact:
            raise SnnError(f"protocol metadata gives the dataset {key} as {claimed[key]!r}; the binding has {fact!r}")
    steps, batch = axes
    defaults = {"identity": None, "split": None, "sample_cap": batch, "batch_size": batch, "shuffle": None}
    return {
        "schema": PROTOCOL_SCHEMA,
        "binding_schema": BINDING_SCHEMAS[representation],
        "representation": representation,
        "inputs": sorted(rows, key=lambda row: row["input_id"]),
        "dataset": {**defaults, **claimed, **(dataset or {})},
        "timing": {"dt_ms": dt_ms, "steps": steps, "duration_ms": round(steps * dt_ms, 9)},
        "masks": sorted(row["input_id"] for row in rows if row["signal_type"] == "mask"),
        "seeds": {"execution": whole("the execution seed", seed)},
        **extra,
    }
