"""Dataclasses as JSON data and arrays, and back, in the format that `stored_keys.py` writes down.

Only subclasses of `Stored` that name a type of record, and registered models, are ever built from a file.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, fields
from typing import Any, ClassVar, Self

import numpy as np

from snn.dynamics import Neuron, Plasticity, Synapse, TsodyksMarkram
from snn.dynamics.base import Dynamics, is_built_in
from snn.errors import SnnError
from snn.graph.stored_keys import MODEL_KEYWORDS, RECORD_KEYS
from snn.units import Quantity

Arrays = dict[str, np.ndarray]

NOT_STORED = {"stored": False}
"""The metadata of a dataclass field that its record leaves out."""

_CLASSES: dict[str, type["Stored"]] = {}
_MODELS: dict[str, Any] = {model.role: model for model in (Neuron, Synapse, Plasticity, TsodyksMarkram)}
_UPGRADE = "which this release does not know; upgrade snnfuse"


class Stored:
    """A dataclass that is stored as a record.

    `class Signal(Stored, stored_as="Signal", keys={"variable": "port"})` ties a class to a row of `RECORD_KEYS`.
    `keys` gives the key of each field whose name differs from it.
    """

    stored_as: ClassVar[str]
    _keys: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, stored_as: str | None = None, keys: Mapping[str, str] | None = None) -> None:
        super().__init_subclass__()
        cls._keys = {**cls._keys, **(keys or {})}
        if stored_as is not None:
            if stored_as not in RECORD_KEYS:
                raise TypeError(f"{cls.__name__}: {stored_as!r} has no row in RECORD_KEYS (snn/graph/stored_keys.py)")
            if (earlier := _CLASSES.get(stored_as, cls)).__name__ != cls.__name__:
                raise TypeError(f"{cls.__name__}: the record type {stored_as!r} is taken by {earlier.__name__}")
            cls.stored_as, _CLASSES[stored_as] = stored_as, cls

    def to_record(self) -> dict[str, Any]:
        """The values to store, by key. They are not encoded yet."""
        return stored_fields(self, self.stored_as, self._keys)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """The object that `to_record` described. A field that the record lacks takes its default."""
        names = {cls._keys.get(field.name, field.name): field.name for field in _storable(cls)}
        if unknown := sorted(record.keys() - names.keys()):
            raise SnnError(f"a stored {cls.stored_as} has the field {unknown[0]!r}, {_UPGRADE}")
        return cls(**{names[key]: value for key, value in record.items()})


def record_type(value: Any) -> str:
    """The type of record that holds `value`. A user's subclass has none, since a file cannot hold its code."""
    if not isinstance(value, Stored) or "stored_as" not in vars(type(value)):
        raise SnnError(f"a bundle cannot store a {type(value).__name__}; use a built-in class, or an array of weights")
    return value.stored_as


def stored_fields(value: Any, stored_as: str, keys: Mapping[str, str] | None = None) -> dict[str, Any]:
    """A dataclass's fields by key: those that its record always has, and later ones that are not at their default."""
    record = {}
    for field in _storable(value):
        key = (keys or {}).get(field.name, field.name)
        if key in RECORD_KEYS[stored_as] or not _at_default(value, field):
            record[key] = getattr(value, field.name)
    return record


def _storable(dataclass: Any) -> list[Field[Any]]:
    return [field for field in fields(dataclass) if field.init and field.metadata.get("stored", True)]


def _at_default(owner: Any, field: Field[Any]) -> bool:
    value = getattr(owner, field.name)
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if default is MISSING or isinstance(value, np.ndarray):
        return False
    if "rule" in field.metadata and default is not None:  # a model holds its constants converted to their units
        default = field.metadata["rule"].check(default, field.name, field.name)
    return bool(value == default)


def encode_model(model: Dynamics, *, fresh: bool = False) -> dict[str, Any]:
    """A neuron, synapse or surrogate as JSON data.

    Keywords that a built-in model gained after version 1 are left out at their defaults. The history of a user's own
    keywords is unknown, so all are written, unless the model was read from a file that lacked them.

    Args:
        fresh: Encode the model as if it had just been declared, whatever file it came from.
    """
    data = model.to_json()
    built_in = next(base for base in type(model).__mro__ if is_built_in(base))
    listed = MODEL_KEYWORDS[model.role].get(getattr(built_in, "kind", ""), ())
    later = {field.name for field in fields(built_in)}.difference(listed)
    omitted = {field.name for field in fields(model) if field.name in later and _at_default(model, field)}
    if not fresh:
        omitted |= model.unstored_keywords
    return data | {"values": {name: value for name, value in data["values"].items() if name not in omitted}}


def encode(root: Stored | Mapping[str, Any], *, fresh: bool = False) -> tuple[dict[str, Any], Arrays]:
    """A graph, or a part of one, as JSON data, and the arrays that the data names. `fresh` is as in `encode_model`."""
    arrays: Arrays = {}

    def plain(value: Any) -> Any:
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, Mapping):  # pairs, because the order of declaration is the order of summation
            return {"type": "mapping", "items": [[key, plain(item)] for key, item in value.items()]}
        if isinstance(value, np.ndarray):
            key = _array_key(value)
            arrays[key] = value
            return {"type": "array", "key": key}
        if isinstance(value, Quantity):
            return {"type": "quantity", "value": plain(value.value), "unit": value.unit}
        if isinstance(value, Dynamics) and value.role in _MODELS:
            return {"type": value.role, **encode_model(value, fresh=fresh)}
        return {"type": record_type(value), **{key: plain(item) for key, item in value.to_record().items()}}

    return plain(root), arrays


def decode(data: Any, arrays: Arrays) -> Any:
    """What `encode` described."""
    if isinstance(data, list):
        return tuple(decode(item, arrays) for item in data)
    if not isinstance(data, dict):
        return data
    kind = data["type"]
    if kind == "mapping":
        return {key: decode(item, arrays) for key, item in data["items"]}
    if kind == "array":
        if data["key"] not in arrays or _array_key(arrays[data["key"]]) != data["key"]:
            raise SnnError("arrays.npz is truncated or altered: an array does not match its digest")
        return arrays[data["key"]]
    if kind == "quantity":
        return Quantity(decode(data["value"], arrays), data["unit"])
    if kind in _MODELS:
        return _MODELS[kind].from_json(data)
    if kind not in _CLASSES:
        raise SnnError(f"the graph holds a {kind!r}, {_UPGRADE}")
    return _CLASSES[kind].from_record({key: decode(item, arrays) for key, item in data.items() if key != "type"})


def digest(data: Any) -> str:
    """The SHA-256 of JSON data, whatever its layout in a file."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":")) + "\n"
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def _array_key(array: np.ndarray) -> str:
    """An array is stored under the digest of its contents, so the graph's digest covers it."""
    content = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    content.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return content.hexdigest()


def first_difference(stored: Any, present: Any, path: str, ignored: Collection[str] = ()) -> str | None:
    """Describes the first field in which two pieces of JSON data differ. An absent key equals a null one.

    Args:
        path: The name of the data, which starts the name of each of its fields.
        ignored: The endings of the names of fields that may differ.
    """
    if stored == present or path.endswith(tuple(ignored)):
        return None
    if isinstance(stored, Mapping) and isinstance(present, Mapping):
        parts = [(stored.get(key), present.get(key), f"{path}.{key}") for key in {**stored, **present}]
    elif isinstance(stored, list | tuple) and isinstance(present, list | tuple) and len(stored) == len(present):
        parts = [(old, new, f"{path}[{index}]") for index, (old, new) in enumerate(zip(stored, present, strict=True))]
    else:
        return f"{path} was {stored!r:.80} and is now {present!r:.80}"
    return next(filter(None, (first_difference(*part, ignored) for part in parts)), None)
