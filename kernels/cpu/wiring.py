"""Weights with few connections, packed row by row for the two products that skip the absent ones."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.connectivity import Connectivity
from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import VECTOR, internal
from snn.kernels.cpu.tiles import AHEAD_EVENTS
from snn.kernels.cpu.transposes import COLUMN

_structures: WeakKeyDictionary[Connectivity, dict[bool, Tensor]] = WeakKeyDictionary()
_SLACK = torch.zeros(AHEAD_EVENTS, dtype=torch.int64, device="cpu").view(torch.int32)


def packed(connectivity: Connectivity, weight: Tensor, turned: bool) -> Tensor:
    """Where each row ends, the columns, then the values.

    For `scatter`, the first two are int32 and follow a zero. For a `turned` product they are int64, and a column is
    an offset in bytes.
    """
    known = _structures.setdefault(connectivity, {})
    if turned not in known:
        mask = connectivity.mask.numpy()
        ends, columns = mask.sum(1).cumsum(), connectivity.places.numpy() % mask.shape[1]
        parts = (ends, columns * COLUMN) if turned else ([0], ends, columns)
        with torch.inference_mode(False):
            known[turned] = torch.from_numpy(
                np.concatenate(parts, dtype=np.int64 if turned else np.int32).view(np.int32)
            )
    return torch.cat([known[turned], weight.take(connectivity.places).view(torch.int32), _SLACK])


@internal
def scatter(target: int, width: int, wiring: int, sources: int, index: Any, values: int, events: int) -> None:
    """One row's product with weights that are `packed`."""
    for j in range(0, width, VECTOR):
        simd.store(target + j, simd.splat(0.0))
    columns = wiring + 4 * (sources + 1)
    weights = columns + 4 * simd.read_int(columns - 4)
    for e in range(events):
        value = simd.read_float(values + 4 * e) if values else np.float32(1)
        for s in range(simd.read_int(wiring + 4 * index[e]), simd.read_int(wiring + 4 * index[e] + 4)):
            out = target + 4 * simd.read_int(columns + 4 * s)
            simd.write_float(out, simd.fma_float(value, simd.read_float(weights + 4 * s), simd.read_float(out)))
