"""Lets a module be looked at without changing it. A quantiser's observer learns whenever its weight is read."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """After the block, the module's buffers hold what they held before it."""
    saved = [(buffer, buffer.detach().clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        with torch.no_grad():
            for buffer, old in saved:
                if not torch.equal(buffer, old):  # a needless write would spoil a backward pass that is still to come
                    buffer.resize_as_(old).copy_(old)
