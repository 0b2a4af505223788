"""AdamW for a model's parameters."""

from collections.abc import Sequence
from dataclasses import asdict

import torch

from snn.graph.recipe import AdamW, ParameterGroup
from snn.model import Model


def build_optimizer(
    model: Model, settings: AdamW, groups: Sequence[ParameterGroup] = (), *, fused: bool = True
) -> torch.optim.AdamW:
    """Optimise the parameters that require gradients, each at its group's rate. With no groups, all at `settings.lr`.

    Learnable constants get no weight decay: it would pull a threshold to 0 mV and a time constant to 1 ms.
    Each of the optimiser's groups keeps its unscheduled rate as "initial_lr".
    """
    declared = model.bundle.graph.parameters
    members = [(group.parameters, group.lr) for group in groups] or [(list(declared), settings.lr)]
    parts = []
    for names, lr in members:
        for constant in (False, True):
            chosen = [model.parameter(name) for name in names if declared[name].is_constant == constant]
            if chosen := [parameter for parameter in chosen if parameter.requires_grad]:
                decay = 0.0 if constant else settings.weight_decay
                parts.append({"params": chosen, "lr": lr, "initial_lr": lr, "weight_decay": decay})
    return torch.optim.AdamW(parts, **asdict(settings), fused=fused)
