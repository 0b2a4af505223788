"""Counts for the layers of any PyTorch module, from what each of them is called with and returns."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from snn.errors import SnnError
from snn.model import State, reparametrized, transforms
from snn.nn import Neurons, Recurrent
from snn.nn.lowering import CELLS, PROJECTION
from snn.profiling.activity import Activity, Zeros
from snn.profiling.operations import Counts, projection_counts
from snn.profiling.report import share_of_zeros

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ACTIVATION_FUNCTIONS = (nn.ReLU, nn.Sigmoid)
"""Those that NeuroBench counts, besides spiking cells."""


def over_time(x: Tensor, valid: Tensor | None, axes: int) -> tuple[Tensor, Tensor | None]:
    """`x`, whose last `axes` are one row, as (time, rows, width), and the mask of those rows.

    A layer sees time and batch as two axes, in either order, or as one inside `OverTime`. One that sees neither, as
    after a sum over time, has no padding left to mask.
    """
    leading = x.shape[: x.dim() - axes]
    if valid is not None and valid.shape != leading[:2] == valid.shape[::-1]:
        valid = valid.T
    if valid is not None and (leading[:2] == valid.shape or leading[:1] == (valid.numel(),)):
        rows = leading.numel() // len(valid)
        return x.reshape(len(valid), rows, -1), valid.repeat_interleave(rows // valid.shape[1], 1)
    return x.reshape(leading.numel(), 1, -1), None


class WeightCounter:
    """For `nn.Linear` and the convolutions."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer = name, layer
        self._by_shape: dict[tuple[int, ...], Activity] = {}

    @property
    def was_called(self) -> bool:
        return bool(self._by_shape)

    def add(self, x: Tensor, valid: Tensor | None) -> None:
        axes = 1 if isinstance(self.layer, nn.Linear) else 1 + len(self.layer.kernel_size)
        shape = x.shape[-axes:]
        if shape not in self._by_shape:
            self._by_shape[shape] = Activity(f"the input of {self.name}", shape.numel())
        self._by_shape[shape].add(*over_time(x, valid, axes))

    def counts(self) -> Counts | None:
        """None if the layer was never called."""
        if not self.was_called:
            return None
        weight, bias = (reparametrized.read(self.layer, key) for key in ("weight", "bias"))
        live = (weight != 0).cpu()
        operations = dense = 0.0
        for shape, source in self._by_shape.items():
            arrivals = source.arrivals().view(1, *shape)
            operations += self._terms(arrivals, live)
            dense += source.rows * self._terms(torch.ones_like(arrivals), torch.ones_like(live))
        sources = self._by_shape.values()
        sparsity = share_of_zeros(sum(x.nonzero for x in sources), sum(x.values for x in sources))
        size = weight.nbytes + (0 if bias is None else bias.nbytes)
        only_spikes = all(x.only_spikes for x in sources)
        return Counts(operations, only_spikes, dense, sparsity, int(live.sum()), live.numel(), size)

    def _terms(self, arrivals: Tensor, live: Tensor) -> float:
        """The sum of the layer's output, if these counts were its input and its weights were these zeros and ones."""
        layer = self.layer
        if isinstance(layer, nn.Linear):
            return float(arrivals[0] @ live.count_nonzero(0).double())
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
        plain = CONVOLUTIONS[len(layer.kernel_size) - 1](
            layer.in_channels, layer.out_channels, *window, bias=False, padding_mode=layer.padding_mode, device="meta"
        )
        return float(functional_call(plain, {"weight": live.double()}, (arrivals,)).sum())


class CellCounter:
    """For a layer of spiking cells, with its recurrent connections if it has any."""

    def __init__(self, name: str, layer: Neurons) -> None:
        self.layer = layer
        self.graph = layer._first_lowering().graph
        self.activity = Zeros(name)
        if isinstance(layer, Recurrent):
            shortest, longest = self.graph.delay_limits(self.graph.projections[PROJECTION])
            self.activity = Activity(name, layer.size, range(shortest, longest + 1))
        self._spiking = transforms.stand_in(layer, output="spikes", _outputs=("spikes",))

    def add(self, x: Tensor, state: Any, result: Any, valid: Tensor | None) -> None:
        """Counts a call that took `x` and `state`, and returned `result`."""
        if isinstance(result, tuple) and isinstance(result[-1], State):
            result = result[0]
        if "spikes" in self.layer._outputs:
            spikes = result if isinstance(result, Tensor) else result[self.layer._outputs.index("spikes")]
        else:
            spikes = self._spiking.forward(x, state)  # `forward` runs no hook
        if valid is not None and valid.shape != x.shape[:2]:
            raise SnnError(
                f"profile: the mask has shape {tuple(valid.shape)}, but layer {self.activity.name!r} is called on "
                f"{tuple(x.shape[:2])} steps and samples; leave the mask out, and give each sample without padding"
            )
        if isinstance(self.activity, Activity):
            self.activity.add(spikes, valid, getattr(state, "history", {}).get(f"{CELLS}.spikes"))
        else:
            self.activity.count(spikes.flatten(2), valid)

    def counts(self) -> Counts | None:
        """Those of the recurrent connections, or None if there are none or the layer was never called."""
        if not isinstance(self.activity, Activity) or not self.activity.values:
            return None
        values = {name: x.detach() for name, x in self.layer._values(self.layer._like.dtype).items()}
        return projection_counts(self.graph, self.graph.projections[PROJECTION], values, self.activity)
