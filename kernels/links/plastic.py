"""A list of connections whose weights spikes change. Each sample has its own weights."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn.kernels.links.base import LinkKind
from snn.kernels.links.sparse import Index, Sparse, index_by

Rule = Callable[[Tensor, Tensor, dict[Any, Tensor], dict[Any, Tensor], dict[Any, Tensor]], Tensor]
"""`rule(weight, spikes, source signals, target signals, constants) -> new weight`, elementwise over connections.

`spikes` is the value of the event that set the rule off, which is 1 unless a cell fired several times in a step.
"""


class Plastic(LinkKind):
    """The weight is (batch, connections), and the scan returns it as the run left it. No gradient passes.

    In each step the link first delivers the spikes that arrive, with the present weights. The target group then steps.
    Last, `on_source` changes each connection at which a spike arrived, and after it `on_target` changes each
    connection whose target fired.

    Args:
        fired: The target group's signal that sets off `on_target`.
        on_source, on_target: None leaves the weights alone.
        source_signals: Other signals of the group that emits the link's source. The rules get their values from
            as long ago as the connection's delay.
        target_signals: Signals of the target group, which the rules get from the present step.
        constants: Single numbers for the rules. They are data: new values compile nothing.
        numbers_vary: As in `Group`.
    """

    def __init__(
        self,
        connections: Sparse,
        fired: Hashable,
        on_source: Rule | None,
        on_target: Rule | None,
        source_signals: tuple[Hashable, ...] = (),
        target_signals: tuple[Hashable, ...] = (),
        constants: Mapping[Any, Tensor] | None = None,
        numbers_vary: bool = False,
    ) -> None:
        self.connections, self.spread, self.fired = connections, connections.spread, fired
        self.on_source, self.on_target = on_source, on_target
        self.source_signals, self.target_signals = source_signals, target_signals
        self.constants, self.numbers_vary = dict(constants or {}), numbers_vary
        for name, value in self.constants.items():
            if value.ndim:  # compiled code would read a value for each connection from a row that holds only one
                raise ValueError(f"a rule's constant is one number, but {name!r} has shape {tuple(value.shape)}")

    def weight_shape(self, sources: int, cells: int) -> tuple[int, ...]:
        """That of one sample's weights."""
        self.connections.weight_shape(sources, cells)
        return (self.connections.count,)

    def at_sources(self, x: Tensor) -> Tensor:
        """A signal of the source, with its taps, as each connection gets it: (batch, connections)."""
        sources, _, delays = self.connections.indices_on(x.device)
        return x.flatten(1).index_select(1, delays * self.connections.sources + sources)

    def at_targets(self, x: Tensor) -> Tensor:
        """A signal of the target at each connection."""
        return x.index_select(1, self.connections.indices_on(x.device).targets)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """The rows are the samples of one step."""
        targets = self.connections.indices_on(x.device).targets
        return x.new_zeros(len(x), self.connections.cells).index_add(1, targets, self.at_sources(x) * weight)

    def changed(self, weight: Tensor, source: Mapping[Any, Tensor], x: Tensor, target: Mapping[Any, Tensor]) -> Tensor:
        """The weights after a step, from the signals of both sides. Those of the `source`, and `x`, have their taps."""
        sides = (
            {name: self.at_sources(source[name]) for name in self.source_signals},
            {name: self.at_targets(target[name]) for name in self.target_signals},
        )
        constants = {name: value.to(weight) for name, value in self.constants.items()}
        events = (self.on_source, self.at_sources(x)), (self.on_target, self.at_targets(target[self.fired]))
        for rule, spikes in events:
            if rule:
                weight = torch.where(spikes != 0, rule(weight, spikes, *sides, constants), weight).to(weight)
        return weight

    def transpose(self, d_drive: Tensor, weight: Tensor) -> Tensor:
        raise TypeError("a plastic link has no gradients")

    def weight_gradient(self, x: Tensor, d_drive: Tensor, weight: Tensor) -> Tensor:
        raise TypeError("a plastic link has no gradients")

    def by_arrival(self, edges: list[int]) -> Index:
        """By delay, then source, then the part of the cells that has the target. `edges` bound those parts."""
        connections, parts = self.connections, len(edges) - 1
        keys = connections.source_of_each().astype(np.int64)
        if connections.delays is not None:
            keys += connections.delays.astype(np.int64) * connections.sources
        keys = keys * parts + np.searchsorted(edges[1:-1], connections.targets, side="right")
        return index_by(keys, (self.spread + 1) * connections.sources * parts)
