"""A signal as a list of its events, which takes memory in proportion to their number."""

import torch
from torch import Tensor


def events_in(rows: Tensor, first_step: int) -> Tensor:
    """The step, sample and cell of each spike in (time, batch, width) rows, in that order, as (3, spikes) int32.

    A value of several spikes is listed that many times, and any other value but zero once. The list is on the CPU.
    """
    found = rows.detach().nonzero()
    if rows.dtype != torch.bool:
        spikes = rows.detach()[found.unbind(1)].float().nan_to_num(1, 1, 1).round().clamp(min=1)
        found = found.repeat_interleave(spikes.long(), 0)
    found[:, 0] += first_step
    return found.T.to("cpu", torch.int32)
