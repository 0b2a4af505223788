"""Stops a run before a non-finite number reaches a weight, and clips gradients with the same norm."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.private import norms, scale_

_ADVICE = "stopped before this update. Try a lower learning rate, a gentler surrogate, or voltage_grad_dampen."


class NonFiniteError(SnnError):
    """A loss, gradient or weight is NaN or infinite. Checkpoints from before it are intact."""


def check_and_clip(
    parameters: Mapping[str, Tensor], loss: Tensor, max_norm: float | None = None, *, overflow_is_skipped: bool = False
) -> float:
    """Refuse a non-finite loss or gradient, then clip the joint L2 norm. Call it just before the optimiser's step.

    Returns the norm before clipping. It waits for the device once. Pass `overflow_is_skipped` under float16 loss
    scaling, where the scaler expects overflows and drops those updates itself.
    """
    gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    tensors = list(gradients.values())
    value, *sizes = torch.stack([loss.detach(), *norms(tensors)]).tolist()
    if not math.isfinite(value):
        raise NonFiniteError(f"the loss is {value}; {_ADVICE}")
    total = math.hypot(*sizes)
    if not math.isfinite(total) and not overflow_is_skipped:
        broken = [name for name, size in zip(gradients, sizes, strict=True) if not math.isfinite(size)]
        raise NonFiniteError(f"the gradient of {', '.join(broken)} is not finite; {_ADVICE}")
    if max_norm is not None and total + 1e-6 > max_norm:
        scale_(tensors, max_norm / (total + 1e-6))
    return total
