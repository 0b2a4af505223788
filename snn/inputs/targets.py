"""Training targets, from a snapshot or bound directly."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.recipe import TrainSpec
from snn.inputs import checks
from snn.inputs.bindings import DatasetSnapshotBinding, TargetArrayBinding
from snn.inputs.encoders import check_time_major
from snn.inputs.files import read_by_id
from snn.inputs.protocol import binding_source


@dataclass(frozen=True, eq=False)
class Target:
    """One array of a snapshot. Batches hold it as float32 if it is floating point, and otherwise as int64."""

    key: str
    values: np.ndarray
    sample_axis: int
    """0 for one value a sample; 1 for one value a step."""

    @property
    def dtype(self) -> str:
        return _dtype(self.values)

    def shape(self, count: int) -> tuple[int, ...]:
        return tuple(count if axis == self.sample_axis else size for axis, size in enumerate(self.values.shape))

    def take(self, samples: np.ndarray) -> Tensor:
        return torch.from_numpy(self.values.take(samples, axis=self.sample_axis).astype(self.dtype, copy=False))


def _dtype(values: np.ndarray) -> str:
    return "float32" if values.dtype.kind == "f" else "int64"


def _finite(what: str, values: np.ndarray) -> np.ndarray:
    return checks.finite(what, values) if values.dtype.kind == "f" else values


def target_row(target_id: str, shape: tuple[int, ...], dtype: str, source: dict[str, Any]) -> dict[str, Any]:
    return {"target_id": target_id, "shape": list(shape), "dtype": dtype, "source": source}


def snapshot_targets(
    binding: DatasetSnapshotBinding, stored: Mapping[str, np.ndarray], axes: tuple[int, int], mask: np.ndarray | None
) -> dict[str, Target]:
    """Check a snapshot's targets against its (time, samples) axes. Masked steps may hold padding, such as NaN."""
    wanted = [(name, key, 0) for name, key in binding.sample_targets.items()]
    wanted += [(name, key, 1) for name, key in binding.step_targets.items()]
    if binding.target_id is not None:
        if binding.label_key is None:
            raise SnnError(f"target {binding.target_id!r} is made from the labels, but label_key is None")
        wanted.append((binding.target_id, binding.label_key, 0))
    targets: dict[str, Target] = {}
    for name, key, axis in wanted:
        what, values = f"target {name!r} (array {key!r} of snapshot {binding.path})", stored[key]
        if not name or name in targets:
            raise SnnError(f"{what} needs an id that is non-empty and unique")
        if axis == 1:
            check_time_major(what, values, axes)
            if mask is not None:
                values = np.where(mask.reshape(axes + (1,) * (values.ndim - 2)), values, values.dtype.type(0))
        elif values.shape[:1] != axes[1:]:
            raise SnnError(f"{what} must have one row for each of the {axes[1]} samples, got shape {values.shape}")
        targets[name] = Target(key, _finite(what, values), axis)
    return targets


def _plain_labels(values: np.ndarray, sample_count: int) -> np.ndarray:
    """Labels as a table gives them, in a column or as whole floats, become a row of integers."""
    if values.shape == (sample_count, 1):
        values = values[:, 0]
    if values.dtype.kind == "f" and ((values == np.rint(values)) & (np.abs(values) < np.float64(2**53))).all():
        return values.astype(np.int64)
    return values


def _target_ids(training: TrainSpec) -> list[str]:
    return sorted({objective.target for objective in training.objectives})


def load_target_array_bindings(path: str | Path, training: TrainSpec) -> tuple[TargetArrayBinding, ...]:
    """Bind an NPY file to a recipe's only target, or the arrays of an NPZ file to the targets of the same names."""
    return tuple(TargetArrayBinding(*row) for row in read_by_id(path, _target_ids(training), "target"))


def resolve_target_array_bindings(
    training: TrainSpec,
    *,
    bindings: Iterable[TargetArrayBinding] = (),
    targets: Mapping[str, Tensor] | None = None,
    sample_count: int,
    device: torch.device | str = "cpu",
) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
    """Checked tensors by target id, and their rows of the protocol.

    A target is (samples, ...) or (time, samples, ...). Cross-entropy's are integer labels, with no further axis.
    """
    bindings = list(bindings)
    if bindings and targets:
        raise SnnError("give targets either as bindings or as targets, not both")
    bindings += [TargetArrayBinding(name, value) for name, value in (targets or {}).items()]
    checks.exact_cover("recipe's targets", (binding.target_id for binding in bindings), _target_ids(training))
    labelled = {objective.target for objective in training.objectives if objective.classifies}
    tensors, rows = {}, []
    for binding in sorted(bindings, key=lambda binding: binding.target_id):
        name, what = binding.target_id, f"target {binding.target_id!r}"
        values = checks.as_array(what, binding.value)
        found = f"got {values.dtype} of shape {values.shape}"
        if name in labelled:
            values = _plain_labels(values, sample_count)
            if values.dtype.kind not in "iu" or values.shape[-1:] != (sample_count,):
                raise SnnError(
                    f"{what} must hold an integer label for each of the {sample_count} samples, {found}; "
                    "the inputs are read as (time, samples, channels)"
                )
        if sample_count not in values.shape[:2]:
            raise SnnError(f"{what} must be (samples, ...) or (time, samples, ...) for {sample_count} samples, {found}")
        tensors[name] = torch.from_numpy(_finite(what, values).astype(_dtype(values))).to(device)
        rows.append(target_row(name, values.shape, _dtype(values), binding_source(what, binding.source)))
    return tensors, rows
