"""The file in which a run folder keeps plastic weights over time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.execution.sources import checked_run_file
from snn.model import WeightSamples
from snn.storage import read_arrays

WEIGHT_FILE = "weights.npz"


def weight_arrays(weights: Mapping[str, WeightSamples]) -> dict[str, np.ndarray]:
    """What the file holds: each field of each parameter's samples, under a key such as "k.weight.values"."""
    arrays: dict[str, np.ndarray] = {}
    for name, samples in weights.items():
        tensors = {"times_ms": samples.times_ms, "values": samples.values, "connected": samples.connected}
        arrays |= {f"{name}.{key}": x.cpu().numpy() for key, x in tensors.items() if x is not None}
        arrays[f"{name}.unit"] = np.array(samples.unit)
    return arrays


def load_weight_samples(path: str | Path) -> dict[str, WeightSamples]:
    """The plastic weights of a stored simulation over time, by parameter id, as `result.weights` held them.

    `path` is a run folder, whose digest of them is checked, or the file weights.npz itself.
    """
    absent = "kept no weights; simulate with weights_every= or --weights-every-ms"
    file = checked_run_file(Path(path), WEIGHT_FILE, absent)
    arrays = read_arrays(file)
    return {name: _samples(file, name, arrays) for name in dict.fromkeys(key.rpartition(".")[0] for key in arrays)}


def _samples(file: Path, name: str, arrays: Mapping[str, np.ndarray]) -> WeightSamples:
    def require(holds: Any, expected: str) -> None:
        if not holds:
            raise SnnError(f"{file} is altered, or does not hold weights over time: expected {expected}")

    times, values, unit = (arrays.get(f"{name}.{key}", np.empty(0, int)) for key in ("times_ms", "values", "unit"))
    require(times.ndim == 1 and times.dtype == np.float64, f"a list of float64 as '{name}.times_ms'")
    is_table = values.ndim >= 3 and values.dtype in (np.float32, np.float64) and len(values) == len(times)
    require(is_table and np.isfinite(values).all(), f"finite (times, batch, ...) numbers as '{name}.values'")
    require(unit.ndim == 0 and unit.dtype.kind == "U", f"a word as '{name}.unit'")
    if (connected := arrays.get(f"{name}.connected")) is not None:
        fits = connected.dtype == bool and connected.shape == values.shape[2:]
        require(fits, f"a boolean for each weight as '{name}.connected'")
    mask = None if connected is None else torch.from_numpy(connected)
    return WeightSamples(torch.from_numpy(times), torch.from_numpy(values), unit.item(), mask)
