"""Gradients of some tensors with respect to others, without a hand-over to autograd's own thread."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gradients_of(
    outputs: Sequence[Tensor], d_outputs: Sequence[Tensor] | None, arguments: Sequence[Tensor], **options: bool
) -> list[Tensor | None]:
    """One for each argument, or None where it is unused or requires none."""
    wanted = [x for x in arguments if x.requires_grad]
    with torch.autograd.set_multithreading_enabled(False):
        found = iter(torch.autograd.grad(outputs, wanted, d_outputs, allow_unused=True, **options))
    return [next(found) if x.requires_grad else None for x in arguments]
