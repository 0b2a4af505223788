"""The file in which a run folder keeps spike times."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.execution.sources import checked_run_file
from snn.model import SpikeTimes
from snn.storage import read_arrays

SPIKE_FILE = "spike_times.npz"

_COORDINATES = {"steps": "duration_steps", "samples": "batch", "cells": "size"}
"""The arrays with one entry for each spike, and the number that each must stay below."""
_NUMBERS = ("dt_ms", "size", "batch", "first_step", "duration_steps")


def spike_arrays(spike_times: Mapping[str, SpikeTimes]) -> dict[str, np.ndarray]:
    """What the file holds: each field of each population, under a key such as "e.steps"."""
    fields = (*_COORDINATES, *_NUMBERS)
    return {f"{name}.{key}": np.asarray(getattr(x, key)) for name, x in spike_times.items() for key in fields}


def load_spike_times(path: str | Path) -> dict[str, SpikeTimes]:
    """The spike times of a stored simulation, by population, as `result.spike_times` held them.

    `path` is a run folder, whose digest of them is checked, or the file spike_times.npz itself.
    """
    file = checked_run_file(Path(path), SPIKE_FILE, "kept no spike times; simulate with spike_times= or --spike-times")
    arrays = read_arrays(file)
    names = dict.fromkeys(key.rpartition(".")[0] for key in arrays)
    return {name: _population(file, name, arrays) for name in names}


def _population(file: Path, name: str, arrays: Mapping[str, np.ndarray]) -> SpikeTimes:
    def require(holds: Any, expected: str) -> None:
        if not holds:
            raise SnnError(f"{file} is altered, or does not hold spike times: expected {expected}")

    fields: dict[str, Any] = {}
    for key in _NUMBERS:
        x, kinds = arrays.get(f"{name}.{key}", np.empty(0)), "iuf" if key == "dt_ms" else "iu"
        require(x.ndim == 0 and x.dtype.kind in kinds, f"one number as '{name}.{key}'")
        require(x >= 0 if key == "first_step" else 0 < x < np.inf, f"a positive '{name}.{key}'")
        fields[key] = x.item()
    for key, bound in _COORDINATES.items():
        x = arrays.get(f"{name}.{key}", np.empty(0))
        require(x.dtype == np.int32 and x.ndim == 1, f"a list of int32 as '{name}.{key}'")
        require(len(x) == len(arrays[f"{name}.steps"]), f"one entry of '{name}.{key}' for each spike")
        require(x.min(initial=0) >= 0 and x.max(initial=0) < fields[bound], f"'{name}.{key}' below its {bound}")
        fields[key] = torch.from_numpy(x)
    require((fields["steps"].diff() >= 0).all(), f"'{name}.steps' in ascending order")
    return SpikeTimes(**fields)
