"""The checks that every input route shares. `what` names the input or array, and starts each refusal."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.graph import Graph, Input
from snn.settings import whole_number
from snn.units import Quantity, as_regular

MAX_STEPS = 10**8


def whole(what: str, value: Any, low: int = 0, high: int = 2**63 - 1) -> int:
    """`whole_number` for a binding, whose counts and seeds must fit an int64, and may be arrays of one element."""
    if isinstance(value, np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return whole_number(value, what, low, high)


def amount(what: str, value: Any) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        hint = "; leave out the unit, which its name gives" if isinstance(value, Quantity) else ""
        raise SnnError(f"{what} must be a finite, non-negative number, got {value!r}{hint}")
    return float(value)


def steps_in(what: str, duration_ms: Any, dt_ms: float) -> int:
    """The number of steps in a duration, which must be whole."""
    steps = amount(what, duration_ms) / dt_ms
    if steps > MAX_STEPS:
        raise SnnError(f"{what} of {duration_ms} ms is {steps:,.0f} steps, past the limit of {MAX_STEPS:,}")
    if round(steps) < 1 or not math.isclose(steps, round(steps), rel_tol=1e-9):
        raise SnnError(f"{what} must be a positive, whole number of timesteps of {dt_ms} ms, got {duration_ms} ms")
    return round(steps)


def step_chance(what: str, rate_hz: Any, dt_ms: float, remedy: str = "") -> float:
    """The probability of a spike in one step. `remedy` ends the error for one above 1."""
    chance = amount(what, rate_hz) * dt_ms / 1000
    if chance > 1 + 1e-12:
        raise SnnError(
            f"{what} of {rate_hz} Hz gives a spike probability of {chance:g} per step; "
            f"it must be at most 1, which is {1000 / dt_ms:g} Hz at dt {dt_ms} ms{remedy}"
        )
    return min(chance, 1.0)


def as_array(what: str, value: Any) -> np.ndarray:
    """Real numbers as a NumPy array that PyTorch can share."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = as_regular(value, what)
    if array.dtype.kind not in "biuf":
        raise SnnError(f"{what} must hold real numeric values, got dtype {array.dtype}")
    native = np.dtype(f"{array.dtype.kind}{min(array.dtype.itemsize, 8)}")
    return np.require(array, native, ["C", "W"]).view(native)


def _first(array: np.ndarray, bad: np.ndarray) -> str:
    index = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
    return f"{array[index]} at index {index}"


def finite(what: str, array: np.ndarray) -> np.ndarray:
    """The array as finite float32."""
    with np.errstate(over="ignore"):
        single = array.astype(np.float32, copy=False)
    if not (good := np.isfinite(single)).all():
        raise SnnError(f"{what} must hold finite float32 values, got {_first(array, ~good)}")
    return single


def binary(what: str, array: np.ndarray) -> np.ndarray:
    """An array of zeros and ones, as bool."""
    if array.dtype == bool:
        return array
    ones = array == 1
    if np.count_nonzero(ones) != np.count_nonzero(array):
        found = _first(array, ~ones & (array != 0))
        raise SnnError(f"{what} must be binary (boolean, or finite and zero or one), got {found}{pixel_hint(array)}")
    return ones


def pixel_hint(array: np.ndarray) -> str:
    if array.min() >= 0 and 16 < array.max() <= 255:
        return "; these look like pixels in 0-255: divide by 255.0 and encode them with rate_poisson"
    return ""


def coordinates(what: str, value: Any, size: int) -> np.ndarray:
    """One-dimensional integers in [0, size), as int64. An empty list may have any type."""
    array = as_array(what, value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise SnnError(f"{what} must be a one-dimensional integer array, got {array.dtype} of shape {array.shape}")
    if array.size and not 0 <= int(array.min()) <= int(array.max()) < size:
        found = _first(array, (array < 0) | (array >= size))
        raise SnnError(f"{what} is out of bounds: expected values in [0, {size}), got {found}")
    return array.astype(np.int64, copy=False)


def equal_lengths(what: str, arrays: Mapping[str, np.ndarray]) -> None:
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise SnnError(f"{what}: the event arrays must have equal lengths, got {lengths}")


def exact_cover(kind: str, bound: Iterable[str], expected: Collection[str]) -> None:
    """Each expected id must be bound once, and no other."""
    ids = list(bound)
    faults = {
        "duplicate": sorted({i for i in ids if ids.count(i) > 1}),
        "missing": sorted(set(expected) - set(ids)),
        "unexpected": sorted(set(ids) - set(expected), key=str),
    }
    if found := ", ".join(f"{fault} {names}" for fault, names in faults.items() if names):
        raise SnnError(f"the bindings must cover the {kind} {sorted(expected)} exactly: {found}")


def as_graph(graph: Any) -> Graph:
    """A graph, or a bundle's."""
    graph = getattr(graph, "graph", graph)
    if not isinstance(graph, Graph):
        raise SnnError(f"expected a compiled graph (snn.compile(net).graph), got {type(graph).__name__}")
    return graph


def spike_width(declared: Input, route: str) -> int:
    """The channel count of an input that `route` may feed."""
    if declared.signal_type != "spikes":
        raise SnnError(
            f"input {declared.id!r}: {route} needs signal type 'spikes' and shape (time, batch, channels), "
            f"but the graph declares {declared.signal_type!r} of shape {declared.shape}"
        )
    return declared.signal.width


def json_copy(what: str, record: Any) -> dict[str, Any]:
    """A mapping as it will read back from JSON."""
    try:
        return json.loads(json.dumps({**record}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise SnnError(f"{what} must be a JSON-serializable mapping ({error})") from None
