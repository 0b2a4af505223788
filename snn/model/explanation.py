"""The text of `Model.explain`."""

from typing import Any

import torch

from snn.kernels.program import Tensors
from snn.model.plan import Plan


def explanation(
    plan: Plan,
    weights: Tensors,
    learned: Tensors,
    steps: int,
    batch: int,
    device: torch.device,
    backend: str,
    memory_budget: int | None,
) -> list[str]:
    """Lines on how a call of this size will run."""
    from snn.kernels.explain import explain  # only now, since it imports Numba

    lines = [f"{plan.graph.name!r} on {device}, backend {backend!r}: {steps:,} steps, batch of {batch:,}"]
    if plan.program.groups:
        options: Any = {"device": device, "backend": backend, "memory_budget": memory_budget}
        lines += explain(plan.program, weights, learned, steps=steps, batch=batch, **options)
    if plan.graph.stimuli:
        lines += ["", "Stimuli, computed on the CPU for each chunk:"]
        lines += [f"  {name}: {stimulus!r}" for name, (stimulus, _) in plan.graph.stimuli.items()]
    if afterwards := [name for name in plan.graph.operations if name not in plan.program.groups]:
        lines += ["", f"After the time loop, in PyTorch: {', '.join(afterwards)}"]
    return lines
