"""Dropout: a projection reads its own copy of its source, from which a new random share is missing at each step.

The copy of spikes is still zeros and ones, so its product stays event-driven. The weights make up for what is missing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn.graph.graph import Graph
from snn.kernels import Stream
from snn.model.draws import Draws, noise_seed
from snn.model.names import Internal, Purpose


@dataclass(frozen=True)
class Dropout:
    """One projection's copy of its source."""

    projection: str
    source: str
    """A signal id."""
    probability: float
    """Zero in evaluation mode."""

    @property
    def signal(self) -> str:
        """The name of the copy, which is also that of its history in a state."""
        return f"{self.projection}.sent"

    @property
    def mask(self) -> Internal | None:
        """The input, and its link, that is true for the sources that are kept."""
        return Internal(Purpose.DROPOUT, self.projection) if self.probability else None


def dropouts(graph: Graph, training: bool) -> dict[str, Dropout]:
    """By projection. A delayed one keeps its copy in evaluation mode, so that a state fits both modes."""
    return {
        k.id: Dropout(k.id, k.source, k.dropout if training else 0.0)
        for k in graph.projections.values()
        if k.source and k.dropout and k.enabled and (training or graph.delay_limits(k)[1])
    }


def dropout_inputs(
    graph: Graph,
    copies: Mapping[str, Dropout],
    inputs: Mapping[Any, Tensor | Stream],
    seed: int | None,
    first_step: int,
    steps: int,
    batch: int,
) -> dict[Any, Tensor | Stream]:
    """The copies of inputs, and the masks from which groups make the copies of their own signals.

    Without a seed, one comes from PyTorch's global generator, which activation checkpointing rewinds.
    """
    if seed is None and any(copy.mask for copy in copies.values()):
        seed = noise_seed(None, None)
    found: dict[Any, Tensor | Stream] = {}
    for copy in copies.values():
        x, shape = inputs.get(copy.source), (steps, batch, graph.signals[copy.source].width)
        kept = Draws(shape, first_step, f"dropout {seed} {copy.projection}", 1 - copy.probability)
        if x is None:
            found |= {copy.mask: kept} if copy.mask else {}
        elif not copy.mask:
            found[copy.signal] = x
        elif isinstance(x, Tensor):
            found[copy.signal] = _masked(x, kept.read(0, steps, x.device))
        else:
            found[copy.signal] = _MaskedStream(x, kept)
    return found


def _masked(x: Tensor, kept: Tensor) -> Tensor:
    return x * (kept.view(torch.uint8) if x.dtype == torch.uint8 else kept)


@dataclass(frozen=True)
class _MaskedStream:
    stream: Stream
    kept: Draws

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.stream.shape

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        return _masked(self.stream.read(start, stop, device), self.kept.read(start, stop, device))
