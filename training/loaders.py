"""Reads the batches of a user's own `DataLoader`: names their tensors, puts time first, and checks them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph, Input
from snn.graph.recipe import Objective, TrainSpec
from snn.inputs import Batch
from snn.inputs.protocol import PROTOCOL_SCHEMA
from snn.training.batches import Share
from snn.training.losses import check_target_shape, check_target_values, is_per_step

_SOURCE = "the loader's batch"


class LoaderReader:
    """Takes `(inputs, targets)`, each a tensor or a mapping by name, or one mapping of both.

    Values are checked only while they are on the CPU, since an update must not wait for a GPU.
    """

    def __init__(self, graph: Graph, recipe: TrainSpec, batch_first: bool) -> None:
        self.graph, self.recipe, self.batch_first = graph, recipe, batch_first
        self._masks = [name for name, declared in graph.inputs.items() if declared.signal_type == "mask"]
        self._data = [name for name in graph.inputs if name not in self._masks]
        self._targets = list(dict.fromkeys(objective.target for objective in recipe.objectives))
        axes = "(batch, time, ...)" if batch_first else "(time, batch, ...)"
        self._hint = f"; sequences are read as {axes}, because SpikingModule has batch_first={batch_first}"

    def protocol(self, seed: int) -> dict[str, Any]:
        """What is known of such a run. A loader says nothing about its data, so a resumed run cannot compare them."""
        timing, seeds = {"dt_ms": self.graph.dt_ms}, {"execution": seed}
        record = {"schema": PROTOCOL_SCHEMA, "representation": "data_loader", "timing": timing, "seeds": seeds}
        return record | {"batch_first": self.batch_first}

    def share(self, batch: Any, dtype: torch.dtype, *, scored: bool = True) -> Share:
        """The batch as the trainer's own. Floats become `dtype`. Unless `scored`, it needs no targets."""
        given_inputs, given_targets = _parts(batch, scored)
        inputs = self._inputs(given_inputs, dtype)
        steps, samples = next(iter(inputs.values())).shape[:2]
        targets: dict[str, Tensor] = {}
        if scored:
            named = _by_name(given_targets, self._targets, "targets", dtype)
            for objective in self.recipe.objectives:
                targets[objective.target] = self._target(objective, named[objective.target], inputs, steps, samples)
        return Share(Batch(dict(inputs), targets, torch.arange(samples, device="cpu")), samples)

    def _inputs(self, given: Any, dtype: torch.dtype) -> dict[str, Tensor]:
        finds_padding = not isinstance(given, Mapping) and len(self._masks) == len(self._data) == 1
        named = _by_name(given, self._data if finds_padding else list(self.graph.inputs), "inputs", dtype)
        inputs = {name: self._input(self.graph.inputs[name], value) for name, value in named.items()}
        if finds_padding:
            inputs[self._masks[0]] = _before_padding(inputs[self._data[0]])
        return inputs

    def _input(self, declared: Input, value: Tensor) -> Tensor:
        cells = () if declared.signal_type == "mask" else declared.signal.cell_shape
        if value.dim() < 2 or not value.numel() or not _can_become(tuple(value.shape[2:]), cells):
            raise SnnError(
                f"input {declared.id!r} of {_SOURCE} must have a time and a batch axis, and then the shape {cells}; "
                f"got shape {tuple(value.shape)}"
            )
        value = value.reshape(*value.shape[:2], *cells)
        value = value.transpose(0, 1) if self.batch_first else value
        if declared.signal_type == "mask":
            value = value.bool()
            if value.is_cpu and not (kept := value.numpy().any(0)).all():
                raise SnnError(f"mask {declared.id!r} leaves sample {kept.argmin()} with no valid step{self._hint}")
        return value

    def _target(
        self, objective: Objective, value: Tensor, inputs: Mapping[str, Tensor], steps: int, samples: int
    ) -> Tensor:
        output, given = self.graph.outputs[objective.prediction], tuple(value.shape)
        if objective.classifies and given == (samples, 1):
            value = value[:, 0]
        flipped = value.transpose(0, 1) if self.batch_first and value.dim() > 1 else value
        fits_steps = output.is_sequence and flipped.shape[:2] == (steps, samples)
        per_step = fits_steps and is_per_step(objective, self.graph, value.shape, samples, int(not self.batch_first))
        if not per_step and value.shape[:1] != (samples,):
            either = f", or for each of their {steps} steps" if output.is_sequence else ""
            raise SnnError(
                f"target {objective.target!r} of {_SOURCE} needs a value for each of the {samples} samples{either}; "
                f"got shape {given}{self._hint}"
            )
        value = flipped if per_step else value
        if not value.is_floating_point():
            value = value.long()
        if per_step and objective.mask is not None:  # Padding may hold anything, such as NaN or a label of -100.
            value = torch.where(inputs[objective.mask].view(steps, samples, *[1] * (value.dim() - 2)), value, 0)
        check_target_shape(objective, self.graph, value.shape[1 + per_step :], value.is_floating_point(), _SOURCE)
        if value.is_cpu:
            check_target_values(objective, self.graph, value.detach().numpy(), _SOURCE)
        return value


def _parts(batch: Any, scored: bool) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        return batch, batch
    parts = batch if isinstance(batch, Sequence) else [batch]
    if len(parts) == 2 or (len(parts) == 1 and not scored):
        return parts[0], parts[-1]
    raise SnnError(
        "a batch must be (inputs, targets), each a tensor or a mapping by name, or one mapping of both; "
        f"got a {type(batch).__name__}" + (f" of {len(batch)}" if parts is batch else "")
    )


def _by_name(given: Any, names: Sequence[str], what: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors with these names, dense, and floats as `dtype`. A mapping's other entries are ignored."""
    if not isinstance(given, Mapping):
        if len(names) != 1:
            raise SnnError(f"{_SOURCE} must give the {what} {names} as a mapping by name; got a {type(given).__name__}")
        given = {names[0]: given}
    if missing := [name for name in names if name not in given]:
        raise SnnError(f"{_SOURCE} lacks the {what} {missing}; it has {list(given)}")
    tensors = {}
    for name in names:
        if not isinstance(value := given[name], Tensor):
            raise SnnError(f"{name!r} of {_SOURCE} must be a tensor; got a {type(value).__name__}")
        value = value if value.layout == torch.strided else value.to_dense()
        tensors[name] = value.to(dtype) if value.is_floating_point() else value
    return tensors


def _can_become(given: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether channels can be reshaped without doubt: one of the shapes is flat, or they differ only in axes of 1."""
    first, second = ([size for size in shape if size != 1] for shape in (given, declared))
    return math.prod(given) == math.prod(declared) and (first == second or len(first) <= 1 or len(second) <= 1)


def _before_padding(values: Tensor) -> Tensor:
    """The (time, batch) steps up to each sample's last one that is not all zeros. The first step is always valid."""
    active = values.flatten(2).ne(0).any(2)
    clock = torch.arange(len(values), device=values.device)[:, None]
    return clock <= (clock * active).amax(0)
