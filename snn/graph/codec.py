"""A graph as JSON data and arrays, and back. Only the classes listed here, and registered models, are ever built."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from snn.dynamics import Neuron, Synapse
from snn.errors import SnnError
from snn.graph.elements import Graph, Input, Operation, Parameter, Population, Projection, Signal
from snn.graph.weights import Bounds, Constant, Given, LowerClampedNormal, NonNegative, Normal, Uniform, Zeros

Arrays = dict[str, np.ndarray]

# The names of these classes and of their fields are the stored format.
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Graph, Input, Population, Projection, Operation, Parameter, Signal),
        *(Normal, LowerClampedNormal, Uniform, Constant, Zeros, Given, Bounds, NonNegative),
    )
}
_MODELS: dict[str, Any] = {"neuron": Neuron, "synapse": Synapse}


def digest(data: Any) -> str:
    """The SHA-256 of JSON data, whatever its layout in a file."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":")) + "\n"
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def _array_key(array: np.ndarray) -> str:
    """An array is stored under the digest of its contents, so the graph's digest covers it."""
    content = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    content.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return content.hexdigest()


def encode(graph: Graph) -> tuple[dict[str, Any], Arrays]:
    """The graph as JSON data, and the arrays that the data names."""
    arrays: Arrays = {}

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, Mapping):  # pairs, because the order of declaration is the order of summation
            return {"type": "mapping", "items": [[key, plain(item)] for key, item in value.items()]}
        if isinstance(value, np.ndarray):
            key = _array_key(value)
            arrays[key] = value
            return {"type": "array", "key": key}
        if isinstance(value, Neuron | Synapse):
            return {"type": value.role, **value.to_json()}
        if _RECORDS.get(type(value).__name__) is not type(value):
            raise SnnError(f"a bundle cannot store a {type(value).__name__}; pass the weights as an array")
        stored = [f.name for f in fields(value) if f.init and f.name != "network"]
        return {"type": type(value).__name__, **{name: plain(getattr(value, name)) for name in stored}}

    return plain(graph), arrays


def decode(data: dict[str, Any], arrays: Arrays) -> Graph:
    """The graph that `encode` described."""

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(built, value))
        if not isinstance(value, dict):
            return value
        kind = value["type"]
        if kind == "mapping":
            return {key: built(item) for key, item in value["items"]}
        if kind == "array":
            if value["key"] not in arrays or _array_key(arrays[value["key"]]) != value["key"]:
                raise SnnError("arrays.npz is truncated or altered: an array does not match its digest")
            return arrays[value["key"]]
        if kind in _MODELS:
            return _MODELS[kind].from_json(value)
        return _RECORDS[kind](**{name: built(item) for name, item in value.items() if name != "type"})

    graph = built(data)
    for element in (*graph.projections.values(), *graph.operations.values()):
        shape = (graph.signals[element.source].width, element.signal.width)
        if element.weight and graph.parameters[element.weight].shape != shape:
            raise SnnError(f"{element.id!r} needs a weight of shape {shape}, which {element.weight!r} does not have")
    return graph
