"""What is measured over an epoch, and what its firing rates say about each population."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from snn.graph import Graph

SILENT_HZ = 0.01
SATURATED_SHARE = 0.8


class SampleMeans(Metric):
    """Means over samples, by name. An update is one addition on the device; processes are joined in `compute`."""

    full_state_update = False
    sums: Tensor

    def __init__(self, names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(compute_with_cache=False, **kwargs)
        self.names = list(names)
        self.add_state("sums", torch.zeros(len(names) + 1), dist_reduce_fx="sum")

    def update(self, totals: Tensor) -> None:
        """Add a sum over samples for each name, followed by the number of those samples."""
        self.sums.add_(totals)

    def add(self, totals: Tensor) -> None:
        """`update`, without the bookkeeping that only the first one of an epoch needs."""
        if self.update_called:
            self.sums.add_(totals)
        else:
            self.update(totals)

    def restore(self, sums: Tensor, first_process: bool) -> None:
        """Go on from the `sums` of all processes together. One process takes them, so that they count once."""
        self.update(sums.to(self.sums) * first_process)

    def compute(self) -> dict[str, float]:
        *totals, samples = self.sums.tolist()
        return {name: total / samples for name, total in zip(self.names, totals, strict=True)} | {"samples": samples}


def activity_problems(graph: Graph, rates_hz: Mapping[str, float]) -> dict[tuple[str, str], str]:
    """A message for each population that is silent, or that fires about as fast as its refractory period allows."""
    problems = {}
    for name, rate in rates_hz.items():
        held = round(graph.populations[name].neuron.typical("refractory", 0.0) / graph.dt_ms)
        limit = 1000 / (graph.dt_ms * (held + 1))
        if rate < SILENT_HZ:
            problems[name, "silent"] = f"population {name!r} is silent ({rate:.2g} Hz); raise its input or its weights"
        elif rate > SATURATED_SHARE * limit:
            problems[name, "saturated"] = (
                f"population {name!r} is saturated ({rate:.0f} Hz of a possible {limit:.0f}); "
                "lower its weights or add a SpikeBudgetPenalty"
            )
    return problems
