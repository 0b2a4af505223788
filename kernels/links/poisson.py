"""Independent Poisson counts for each cell, drawn from a key that the link's source brings."""

import math

import numpy as np
import torch
from torch import Tensor

from snn.kernels.links.base import LinkKind

KEY_BYTES = 8
"""The width of the source: each row is a random key, as two little-endian 32-bit words."""
MOST_MEAN = 1e7
"""Up to here, every count is a whole number in float32."""

GOLDEN, MIX_1, MIX_2 = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35
_WORD = 0xFFFFFFFF


class Poisson(LinkKind):
    """Gives each cell its own weight times a count. The weight is shaped (cells,).

    A cell's count is the inverse of the distribution at a 32-bit hash of the row's key, the `salt` and the cell's
    index. Only integers take part, so every backend draws the same counts. No gradient reaches the key.

    Args:
        mean: Of a count.
        salt: Any integer. Links with different salts draw independently from one source of keys.
    """

    def __init__(self, mean: float, salt: int) -> None:
        if not 0 <= mean <= MOST_MEAN:
            raise ValueError(f"the mean of a Poisson link must lie from 0 to {MOST_MEAN:g}; got {mean}")
        self.mean, self.salt = mean, (salt & _WORD, salt >> 32 & _WORD)
        self.least, self.thresholds = _distribution(mean)
        """A count is `least`, plus the number of the ascending uint32 `thresholds` that the hash is at or above."""

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        if sources != KEY_BYTES:
            raise ValueError(f"a Poisson link needs keys of {KEY_BYTES} bytes; got {sources}")
        return (cells,)

    def counts(self, keys: Tensor, cells: int) -> Tensor:
        """(rows, cells), in the type of the keys."""
        words = (keys.detach().long().view(-1, 2, 4) << torch.arange(0, 32, 8, device=keys.device)).sum(2)
        low, high = words[:, :1] ^ self.salt[0], words[:, 1:] ^ self.salt[1]
        draws = _mix(_mix((low + torch.arange(cells, device=keys.device) * GOLDEN) & _WORD) ^ high)
        thresholds = torch.from_numpy(self.thresholds.astype(np.int64)).to(keys.device)
        return (self.least + torch.searchsorted(thresholds, draws, right=True)).to(keys.dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.counts(x, len(weight)) * weight

    def transpose(self, d_drive: Tensor, weight: Tensor) -> Tensor:
        return d_drive.new_zeros(len(d_drive), KEY_BYTES)

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        return (self.counts(x, len(weight)) * d_drive).sum(0)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words that are held in int64."""
    x = (x ^ x >> 16) * MIX_1 & _WORD
    x = (x ^ x >> 13) * MIX_2 & _WORD
    return x ^ x >> 16


def _distribution(mean: float) -> tuple[int, np.ndarray]:
    """The least count that 32 bits can draw, and the chance of at most each count from there on, times 2^32.

    Each chance comes from its neighbour's by one product and one quotient, which round alike on every machine.
    """
    mode, margin = int(mean), int(8 * math.sqrt(mean)) + 16
    below = np.cumprod(np.arange(mode, max(mode - margin, 0), -1) / mean)[::-1] if mode else np.empty(0)
    above = np.cumprod(mean / np.arange(mode + 1, mode + margin))
    cumulative = np.cumsum(np.concatenate([below, [1.0], above]))
    scaled = np.rint(cumulative / cumulative[-1] * 2.0**32)
    return mode - len(below) + int((scaled == 0).sum()), scaled[(scaled > 0) & (scaled < 2.0**32)].astype(np.uint32)
