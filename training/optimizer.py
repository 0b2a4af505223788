"""AdamW for a model's parameters, and the schedule of its learning rates."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch.optim.lr_scheduler import LambdaLR

from snn.graph.recipe import AdamW, ParameterGroup
from snn.model import Model


def build_optimizer(
    model: Model, settings: AdamW, groups: Sequence[ParameterGroup] = (), *, fused: bool = True
) -> torch.optim.AdamW:
    """Optimise the parameters that require gradients, each at its group's rate. With no groups, all at `settings.lr`.

    Learnable constants get no weight decay: it would pull a threshold to 0 mV and a time constant to 1 ms.
    """
    declared = model.bundle.graph.parameters
    members = [(group.parameters, group.lr) for group in groups] or [(list(declared), settings.lr)]
    parts = []
    for names, lr in members:
        for constant in (False, True):
            chosen = [model.parameter(name) for name in names if declared[name].is_constant == constant]
            if chosen := [parameter for parameter in chosen if parameter.requires_grad]:
                decay = 0.0 if constant else settings.weight_decay
                parts.append({"params": chosen, "lr": lr, "weight_decay": decay})
    return torch.optim.AdamW(parts, **asdict(settings), fused=fused)


def seek_schedule(scheduler: LambdaLR, update: int) -> None:
    """Put a schedule at an update. Early checkpoints hold no scheduler's state, which this makes up for."""
    scheduler.last_epoch = update
    groups = scheduler.optimizer.param_groups
    for group, rate, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = rate * factor(update)
