"""Checks a request's data, and hands it out a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.execution.given import Given
from snn.execution.options import Options
from snn.execution.spec import ExecutionSpec
from snn.graph import Graph
from snn.inputs import open_snapshot
from snn.inputs.checks import exact_cover, steps_in
from snn.inputs.masks import counted_steps
from snn.inputs.protocol import make_protocol
from snn.inputs.streams import Value, whole_tensor

# Enough samples to fill a GPU. Memory does not follow the duration, because time is run in chunks.
SNAPSHOT_BATCH = 256


@dataclass(frozen=True)
class Feed:
    protocol: dict[str, Any]
    samples: int
    batch_size: int
    inputs: Callable[[range], tuple[dict[str, Value], Value | None]]
    """The inputs of these samples, and the (time, batch) mask of the steps that their rates are measured over."""
    given: Given = field(default_factory=Given)

    @property
    def steps(self) -> int:
        return self.protocol["timing"]["steps"]

    def batches(self) -> Iterator[range]:
        for start in range(0, self.samples, self.batch_size):
            yield range(start, min(start + self.batch_size, self.samples))


def open_feed(spec: ExecutionSpec, graph: Graph, options: Options, first_step: int) -> Feed:
    """A snapshot runs in batches. Any other request is one batch."""
    feed = _feed(spec, graph, options, first_step)
    if graph.samples and (feed.samples != graph.samples or feed.batch_size < feed.samples):
        raise SnnError(
            f"the stimuli of graph {graph.name!r} have values for {graph.samples:,} samples, which must run as one "
            f"batch; this request has {feed.samples:,} samples, with a batch size of {feed.batch_size:,}"
        )
    return feed


def _feed(spec: ExecutionSpec, graph: Graph, options: Options, first_step: int) -> Feed:
    spec.check_routes()
    if spec.dataset_binding is not None:
        snapshot, size = open_snapshot(graph, spec.dataset_binding), options.batch_size or SNAPSHOT_BATCH
        protocol = snapshot.protocol(spec.seed, spec.protocol, size)

        def read(positions: range) -> tuple[dict[str, Value], Value | None]:
            batch = snapshot.batch(positions)
            return batch.inputs, batch.mask

        return Feed(protocol, len(snapshot), size, read)
    if not graph.inputs:
        bindings: tuple[Any, ...] = (*spec.input_bindings, *spec.event_bindings, *spec.poisson_bindings)
        exact_cover("graph inputs", [*spec.inputs, *(binding.input_id for binding in bindings)], ())
        what = f"graph {graph.name!r} has no input, so options['duration_ms']"
        axes = steps_in(what, options.duration_ms, graph.dt_ms), options.batch_size or graph.samples or 1
        return Feed(
            make_protocol(graph.dt_ms, "none", [], axes, spec.seed, spec.protocol),
            axes[1],
            axes[1],
            lambda _: ({}, None),
        )
    if options.batch_size is not None:
        raise SnnError("options['batch_size'] applies to a snapshot; other inputs run as one batch of their own size")
    inputs, protocol = spec.bind_inputs(graph, first_step)
    samples = protocol["inputs"][0]["shape"][1]
    valid = counted_steps(whole_tensor(inputs[name], "cpu") for name in protocol["masks"])
    return Feed(protocol, samples, samples, lambda _: (inputs, valid), Given.of_inputs(inputs, protocol))


@dataclass(frozen=True)
class Windowed:
    """An input array that goes to the device a window of steps at a time."""

    value: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self.value[start:stop].to(device)
