"""Reads the batches of a user's own `DataLoader`: names their tensors, puts time first, and checks them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph
from snn.graph.recipe import Objective, TrainSpec
from snn.inputs import Batch
from snn.inputs.loader_inputs import SOURCE, axes_hint, by_name, loader_inputs
from snn.inputs.protocol import PROTOCOL_SCHEMA
from snn.training.batches import Share
from snn.training.losses import check_target_shape, check_target_values, is_per_step


class LoaderReader:
    """Takes `(inputs, targets)`, each a tensor or a mapping by name, or one mapping of both.

    Values are checked only while they are on the CPU, since an update must not wait for a GPU.
    """

    def __init__(self, graph: Graph, recipe: TrainSpec, batch_first: bool) -> None:
        self.graph, self.recipe, self.batch_first = graph, recipe, batch_first
        self._targets = list(dict.fromkeys(objective.target for objective in recipe.objectives))

    def protocol(self, seed: int) -> dict[str, Any]:
        """What is known of such a run. A loader says nothing about its data, so a resumed run cannot compare them."""
        timing, seeds = {"dt_ms": self.graph.dt_ms}, {"execution": seed}
        record = {"schema": PROTOCOL_SCHEMA, "representation": "data_loader", "timing": timing, "seeds": seeds}
        return record | {"batch_first": self.batch_first}

    def share(self, batch: Any, dtype: torch.dtype, *, scored: bool = True) -> Share:
        """The batch as the trainer's own. Floats become `dtype`. Unless `scored`, it needs no targets."""
        given_inputs, given_targets = _parts(batch, scored)
        inputs = loader_inputs(self.graph, given_inputs, dtype, self.batch_first)
        steps, samples = next(iter(inputs.values())).shape[:2]
        targets: dict[str, Tensor] = {}
        if scored:
            named = by_name(given_targets, self._targets, "targets", dtype)
            for objective in self.recipe.objectives:
                targets[objective.target] = self._target(objective, named[objective.target], inputs, steps, samples)
        return Share(Batch(dict(inputs), targets, torch.arange(samples, device="cpu")), samples)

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
                f"target {objective.target!r} of {SOURCE} needs a value for each of the {samples} samples{either}; "
                f"got shape {given}{axes_hint(self.batch_first)}"
            )
        value = flipped if per_step else value
        if not value.is_floating_point():
            value = value.long()
        if per_step and objective.mask is not None:  # Padding may hold anything, such as NaN or a label of -100.
            value = torch.where(inputs[objective.mask].view(steps, samples, *[1] * (value.dim() - 2)), value, 0)
        check_target_shape(objective, self.graph, value.shape[1 + per_step :], value.is_floating_point(), SOURCE)
        if value.is_cpu:
            check_target_values(objective, self.graph, value.detach().numpy(), SOURCE)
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
