"""Plastic weights over time, and as a model's own weights."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from snn import kernels
from snn.errors import SnnError
from snn.graph.graph import Graph
from snn.model.state import State
from snn.storage import check_size
from snn.units import nearest_steps, scalar


@dataclass(frozen=True, eq=False)
class WeightSamples:
    """A plastic projection's weights at regular times."""

    times_ms: Tensor
    """(times,), counted from the start of the first run, also in a run that continues from a state."""
    values: Tensor
    """(times, batch, *the weight's shape)."""
    unit: str = "1"
    connected: Tensor | None = None
    """For a matrix that lacks some connections, true at those that exist. The others' values are zero."""


def sample_steps(graph: Graph, every: Any, first: int, steps: int, batch: int) -> range:
    """After how many of a run's steps to sample, if `first` were done before it. A split run samples as the whole."""
    if every is None:
        return range(0)
    if not graph.plastic:
        raise SnnError(f"weights_every: network {graph.name!r} has no plastic projection, so its weights never change")
    interval = int(nearest_steps(scalar(every, "ms", "weights_every"), graph.dt_ms))
    if interval < 1:
        raise SnnError(f"weights_every: expected at least one step of {graph.dt_ms:g} ms, got {every!r}")
    after = range(interval - first % interval, steps + 1, interval)
    values = sum(math.prod(graph.parameters[k.weight].shape) for k in graph.plastic.values())
    check_size(
        f"{len(after):,} samples of the plastic weights (try a longer interval)", 4 * len(after) * batch * values
    )
    return after


def as_samples(
    graph: Graph, values: dict[str, Tensor], state: State, first: int, after: range
) -> dict[str, WeightSamples]:
    """What the scan sampled, with its times. A run that is shorter than the interval may have no samples."""
    times_ms = (first + torch.tensor(after, dtype=torch.float64, device="cpu")) * graph.dt_ms
    samples = {}
    for k in graph.plastic.values():
        parameter, sampled = graph.parameters[k.weight], values[k.weight] if after else state[k.weight][None][:0]
        connected = None
        if (places := cast(kernels.Sparse, graph.link(k.id)[1]).places) is not None:
            connected = torch.zeros(parameter.shape, dtype=torch.bool, device="cpu")
            connected.view(-1).numpy()[places] = True
        samples[k.weight] = WeightSamples(times_ms, sampled, parameter.unit, connected)
    return samples


def weights_of_sample(graph: Graph, signature: str, state: Any, sample: int | None) -> dict[str, Tensor]:
    """The plastic weights that one sample of a state holds, by parameter id."""
    if not isinstance(state, State) or state.signature != signature:
        raise SnnError(f"adopt_weights: expected the .state of a run of network {graph.name!r}")
    if not graph.plastic:
        raise SnnError(f"adopt_weights: network {graph.name!r} has no plastic projection")
    weights = {k.weight: state[k.weight] for k in graph.plastic.values()}
    batch = len(next(iter(weights.values())))
    if (sample is None and batch > 1) or not isinstance(sample, int | None) or not -batch <= (sample or 0) < batch:
        raise SnnError(
            f"adopt_weights: each of the state's {batch} samples has its own weights; choose one, as sample=0"
        )
    return {name: x[sample or 0] for name, x in weights.items()}
