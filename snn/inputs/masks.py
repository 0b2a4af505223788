"""Which steps of a sample count towards its firing rates."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor


def counted_steps(masks: Iterable[Tensor]) -> Tensor | None:
    """The (time, batch) steps that any of these masks keeps. With no mask it is None, and every step counts."""
    kept = [mask.bool() for mask in masks]
    return reduce(torch.logical_or, kept) if kept else None
