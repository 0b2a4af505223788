"""The inputs and the starting state that a simulation was given in memory. Its folder stores them for a replay.

They are copied before the run, because the caller may change its own tensors before it writes the result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from snn.inputs.streams import EventStream, Value
from snn.model import State, save_runtime_state
from snn.storage import write_arrays

INPUT_FILES = {"dense_array": "given_inputs.npz", "event_stream": "given_events.npz"}
"""By the representation of an input. They have the formats of `--input-file` and `--event-file`."""
STATE_FILE = "given_state.npz"
GIVEN_FILES = (*INPUT_FILES.values(), STATE_FILE)


def is_file_source(source: Mapping[str, Any]) -> bool:
    """Whether snnfuse read this source from a file. A binding made in memory may carry any notes of the user's."""
    return source.get("kind") == "file" and source.keys() >= {"path", "digest"}


@dataclass(frozen=True)
class _Bits:
    """A boolean array, at one bit for each value."""

    packed: np.ndarray
    shape: tuple[int, ...]

    def unpack(self) -> np.ndarray:
        return np.unpackbits(self.packed, count=math.prod(self.shape)).view(bool).reshape(self.shape)


@dataclass(frozen=True)
class Given:
    """What no file holds: dense inputs and event streams by input id, and the starting state."""

    dense: Mapping[str, np.ndarray | _Bits] = field(default_factory=dict)
    events: Mapping[str, EventStream] = field(default_factory=dict)
    state: State | None = None

    @classmethod
    def of_inputs(cls, inputs: Mapping[str, Value], protocol: Mapping[str, Any]) -> Self:
        dense: dict[str, np.ndarray | _Bits] = {}
        events = {}
        for row in protocol["inputs"]:
            name = row["input_id"]
            if row["representation"] not in INPUT_FILES or is_file_source(row["source"]):
                continue
            if isinstance(value := inputs[name], Tensor):
                array = value.numpy()
                dense[name] = _Bits(np.packbits(array), array.shape) if array.dtype == bool else array.copy()
            elif isinstance(value, EventStream):
                events[name] = replace(value)  # Binding made these events anew. This leaves out the stream's cache.
        return cls(dense, events)

    def with_state(self, state: State) -> Self:
        variables, history = (
            {name: x.detach().to("cpu", copy=True) for name, x in part.items()} for part in (state, state.history)
        )
        return replace(self, state=replace(state, variables=variables, history=history))

    @property
    def files(self) -> list[str]:
        """The names of the files that `write` leaves."""
        held = self.dense, self.events, self.state is not None
        return [name for name, is_held in zip(GIVEN_FILES, held, strict=True) if is_held]

    def write(self, folder: Path) -> None:
        if self.dense:
            arrays = {name: x.unpack() if isinstance(x, _Bits) else x for name, x in self.dense.items()}
            write_arrays(folder / INPUT_FILES["dense_array"], arrays, compress=True)
        if self.events:
            arrays = {f"{name}.{key}": x for name, stream in self.events.items() for key, x in _fields(stream).items()}
            write_arrays(folder / INPUT_FILES["event_stream"], arrays, compress=True)
        if self.state is not None:
            save_runtime_state(folder / STATE_FILE, self.state)


def _fields(stream: EventStream) -> dict[str, Any]:
    """An event stream as the arrays of an event file."""
    count, batch, *cells = stream.shape
    steps, batches, channels = np.unravel_index(stream.events, (count, batch, math.prod(cells)))
    return {"steps": steps, "batches": batches, "channels": channels, "steps_count": count, "batch_size": batch}
