"""AdamW for a model's parameters, and the schedule of its learning rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from snn.graph.recipe import AdamW, ParameterGroup
from snn.graph.recipe_checks import with_delay_group
from snn.model import Model


class ParameterSet(NamedTuple):
    """Parameters that share a learning rate.

    The constants get no weight decay, which would pull a threshold to 0 mV, a time constant to 1 ms and a delay to 0.
    """

    weights: list[nn.Parameter]
    constants: list[nn.Parameter]
    lr: float


def adamw(sets: Iterable[ParameterSet], settings: AdamW, *, fused: bool = True) -> torch.optim.AdamW:
    """An optimiser with a group for the weights of each set, and one for its constants. Empty groups are left out."""
    groups = []
    for weights, constants, lr in sets:
        for parameters, decay in ((weights, settings.weight_decay), (constants, 0.0)):
            if parameters:
                groups.append({"params": parameters, "lr": lr, "weight_decay": decay})
    return torch.optim.AdamW(groups, **asdict(settings), fused=fused)


def build_optimizer(
    model: Model, settings: AdamW, groups: Sequence[ParameterGroup] = (), *, fused: bool = True
) -> torch.optim.AdamW:
    """Optimise the parameters that require gradients, each at its group's rate. With no groups, at `settings.lr`.

    Learned delays that are in no group get their own default rate.
    """
    graph = model.bundle.graph
    rest = [name for name in graph.parameters if name not in graph.learned_delays]
    groups = groups or ([ParameterGroup(rest, "all", settings.lr)] if rest else [])
    return adamw(parameter_sets(model, with_delay_group(groups, graph)), settings, fused=fused)


def parameter_sets(model: Model, groups: Sequence[ParameterGroup]) -> list[ParameterSet]:
    """For each group, the stored tensors that require gradients."""
    declared = model.bundle.graph.parameters
    sets, seen = [], set()  # Two weights may share a parametrisation, whose own parameters must be listed once.
    for group in groups:
        sets.append(chosen := ParameterSet([], [], group.lr))
        for name in group.parameters:
            for parameter in model.stored_parameters(name).values():
                if parameter.requires_grad and parameter not in seen:
                    seen.add(parameter)
                    (chosen.constants if declared[name].is_constant else chosen.weights).append(parameter)
    return sets


def with_schedule(optimizer: torch.optim.Optimizer, factor: Callable[[int], float]) -> dict[str, Any]:
    """What `configure_optimizers` returns to have each learning rate multiplied by `factor(update)`."""
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": LambdaLR(optimizer, factor), "interval": "step"}}


def seek_schedule(scheduler: LambdaLR, update: int) -> None:
    """Put a schedule at an update. Early checkpoints hold no scheduler's state, which this makes up for."""
    scheduler.last_epoch = update
    groups = scheduler.optimizer.param_groups
    for group, rate, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = rate * factor(update)
