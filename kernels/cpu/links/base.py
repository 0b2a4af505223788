"""What a kind of link gives the CPU engine in order to run inside the machine's time loop."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from snn.kernels.cpu import memory
from snn.kernels.cpu.lowlevel import VECTOR
from snn.kernels.cpu.workspace import Needed
from snn.kernels.fused.padding import padded
from snn.kernels.links.base import Weight


def _nothing(rows: int, sources: int, cells: int) -> Needed:
    return Needed()


class Routine(NamedTuple):
    """One compiled way to do a product, a transpose or a weight gradient."""

    description: str
    function: Callable[[int], None]
    """Plain Python that Numba compiles at first use. It takes the address of a `Call`, for `workspace.open_call`.

    It must honour `call.add`. It may write the padding of a row, and must not depend on what padding holds.
    """
    needs: Callable[[int, int, int], Needed] = _nothing
    """Its workspace for so many rows, from so many sources to so many cells."""
    splits: bool = False
    """Whether a product can do a strip of the cells, as `call.first_cell` and `call.cells` say."""
    hoist: bool = True
    """Whether a product gains from covering many steps at once. If not, it always runs inside the time loop."""
    gated: bool = False
    """Whether a transpose reads its gate, whose rows `lists.spare` lists, and may skip the cells where it is shut."""
    bfloat16: bool = False
    """Whether it rounds its factors to bfloat16."""


def strip_edges(cells: int, strips: int) -> list[int]:
    """Where each strip of a group starts, and where the last ends.

    A strip's spikes fill whole cache lines as bytes, and in a large group as bits too.
    """
    unit = VECTOR * (8 if padded(cells) >= 16 * VECTOR * strips else 1)
    last = (cells - 1) // unit
    return [min(round(padded(cells) * strip / strips / unit), last) * unit for strip in range(strips)] + [cells]


class CpuLink:
    """The fast form of one link. Where a method gives no routine, the kind's PyTorch form does that work."""

    by_image: ClassVar[bool] = False
    """Whether its routines take a row at a time. The machine then keeps few at once, which stay in the cache."""

    def __init__(self, kind: Any, sources: int, cells: int) -> None:
        self.kind, self.sources, self.cells = kind, sources, cells

    def product(self) -> Routine | None:
        """With a spread, it adds to the later rows of its drive, and must not `hoist`."""
        return None

    def transpose(self, rows: int) -> Routine | None:
        """The choice may depend on how many rows a thread has at once, but every choice must give the same bits."""
        return None

    def cheaper_transpose(self, routine: Routine, gated: bool, bfloat16: bool) -> Routine:
        """What to run in place of `transpose`'s routine if its result has a gate, or if autocast allows bfloat16."""
        return routine

    def weight_gradient(self) -> Routine | None:
        return None

    def structure(self, strips: int, weight: Weight) -> Tensor | None:
        """What the routines read besides the weight, such as indices. They get its address as `call.structure`."""
        return None

    def packed_weight(self, routine: Routine, weight: Tensor, rows: int) -> Tensor:
        """The weight as a product or transpose reads it, made once for a call of `rows` rows in all.

        The routine gets its address as `call.weight`, and the stride of its first axis as `call.weight_stride`.
        An override gets the weight before `kind.prepare`.
        """
        prepared = self.kind.prepare(weight)
        return prepared.flatten().contiguous().view(prepared.shape)  # so that even an axis of length 1 has its stride

    def gradient_sums(self, slices: int) -> Tensor:
        """Memory for the weight's gradient, with a first axis of `slices`: each slice of the batch sums its own.

        The routine gets its slice as `call.weight`. In its first call, `call.add` is false.
        """
        return memory.empty(slices, *self.kind.weight_shape(self.sources, self.cells))

    def gradient(self, sums: Tensor, weight: Tensor) -> Tensor:
        """The weight's gradient, from what the routine left in `gradient_sums`."""
        if len(sums) > 2:
            return sums.sum(0)
        return sums[0] + sums[1] if len(sums) == 2 else sums[0].contiguous()  # `sum` is slow for so few

    def on_chunks(self, recurrent: bool) -> str | None:
        """How the two methods below do all of the link's work, in place of routines; or None if they do not.

        They run between the machine's jobs, with any threads that they like, on (time, batch, width) views.
        """
        return None

    def chunk_product(self, x: Tensor, weight: Weight, out: Tensor, backward: bool, add: bool) -> None:
        """Sets or adds to `out`, from the prepared weight. `x` has `spread` more steps: earlier, or backward later."""
        raise NotImplementedError

    def chunk_gradient(self, x: Tensor, d_drive: Tensor, prepared: Weight, weight: Tensor) -> Tensor:
        """The weight's gradient, in new memory. `x` starts `spread` steps before `d_drive`."""
        raise NotImplementedError
