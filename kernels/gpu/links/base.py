"""What a kind of link gives the GPU engine, between stages and inside a time loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from snn.kernels.fused.engine import Buffers
from snn.kernels.fused.passes import LinkOperation, Pass, Product, WeightGradient
from snn.kernels.gpu.tiling import Tiling
from snn.kernels.links.base import Weight


@dataclass(frozen=True)
class LoopSite:
    """The place in a generated time loop where a link's product goes. Its strings are Triton source."""

    tiling: Tiling
    setup: list[str]
    """The lines before the loop. A link may add some, and name its variables by how many there are."""
    row: str
    """The address of the source's rows at the present step."""
    weight: str
    """The address of the link's `loop_weight`."""
    cells: str
    """The indices of this program's cells."""
    sources: int
    size: int
    """The number of cells in the group."""
    binary: bool
    """Whether the source is stored as 16-bit spikes, rather than as float32."""


class GpuLink(ABC):
    """The fast form of a kind. In a product, `weight` is as the kind prepared it."""

    in_loop: ClassVar[bool] = False
    """Whether it has `loop_weight` and `loop_product`. If not, a cycle through it is launched step by step."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    @abstractmethod
    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        """How `product` or `weight_gradient` does an operation, in words."""

    @abstractmethod
    def product(
        self, work: Pass, product: Product, weight: Weight, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        """Does a product, or in a backward pass its transpose, for the whole chunk or for a window of its steps."""

    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor | None:
        """The gradient over the whole chunk, of `weight` as it was given. None leaves it to the kind's PyTorch form."""
        return None

    def loop_weight(self, weight: Tensor, backward: bool) -> Tensor:
        """The weight as the time loop reads it."""
        raise NotImplementedError

    def loop_product(self, site: LoopSite) -> str:
        """An expression for each warp's share of the product, shaped (shares, samples, cells)."""
        raise NotImplementedError
