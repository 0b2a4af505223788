"""Dense weights on the GPU: tensor-core products over a whole chunk, and a product for each scheme of time loop."""

from enum import StrEnum, auto

import torch
from torch import Tensor

from snn.kernels.fused.engine import Buffers, rows_of
from snn.kernels.fused.padding import ceil_div, padded, power_of_two
from snn.kernels.fused.passes import Buffer, LinkOperation, Pass, Product, View, WeightGradient
from snn.kernels.gpu import matmul
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.links.base import GpuLink, LoopSite
from snn.kernels.gpu.tiling import Scheme


class _Holds(StrEnum):
    """The two tensors of a `matmul.Parts`."""

    PARTS = auto()
    INEXACT = auto()


class GpuDense(GpuLink):
    in_loop = True

    def describe(self, work: Pass, operation: LinkOperation, stepwise: bool) -> str:
        if isinstance(operation, Product) and (work.backward or stepwise):
            return "PyTorch's matrix product"
        return "bfloat16 parts on tensor cores"

    def product(
        self, work: Pass, product: Product, weight: Tensor, buffers: Buffers, window: tuple[int, int] | None
    ) -> None:
        target, source = buffers[product.target], product.source
        if window or work.backward or product.add:
            start, stop = window or (0, len(target))
            x, y = (rows_of(work, buffers, view, start, stop).flatten(0, 1) for view in (source, View(product.target)))
            y.addmm_(x.float(), weight.T if work.backward else weight, beta=int(product.add))
        else:
            matmul.product(_parts(work, buffers, source.buffer), source.shift, _aligned(weight), target)

    def weight_gradient(
        self, work: Pass, gradient: WeightGradient, weight: Tensor, buffers: Buffers, steps: int
    ) -> Tensor:
        parts, d_drive = _parts(work, buffers, gradient.source.buffer), gradient.d_drive
        return matmul.outer(parts, gradient.source.shift, buffers[d_drive], steps, work.widths[d_drive])

    def loop_weight(self, weight: Tensor, backward: bool) -> Tensor:
        weight = weight.T if backward else weight
        spare = padded(weight.shape[1]) - weight.shape[1]
        return _aligned(torch.nn.functional.pad(weight, (0, spare)) if spare else weight)

    def loop_product(self, site: LoopSite) -> str:
        tiling, setup, n = site.tiling, site.setup, len(site.setup)
        if tiling.scheme is Scheme.SOLO:
            return _solo_product(site)
        shape = f"{site.cells}, {site.sources}, {site.size}"
        depth = max(power_of_two(padded(site.sources)) // tiling.warps, 16 if tiling.scheme is Scheme.TILES else 32)
        setup.append(f"k{n} = tl.arange(0, {tiling.warps})[:, None] * {depth} + tl.arange(0, {depth})[None, :]")
        x = f"recurrence.receive({site.row}, samples, batch, k{n}, {site.sources})"
        if tiling.scheme is Scheme.EVENTS:
            return f"recurrence.event_product({x}, {site.weight}, {shape}, {tiling.picks})"
        setup.append(f"w{n} = recurrence.weights({site.weight}, tl.ravel(k{n}), {shape})")
        setup.append(f"w{n} = tl.reshape(w{n}, {tiling.warps, depth, tiling.cells})")
        setup.append(f"high{n}, low{n}, unit{n} = recurrence.halves(w{n}, 1)")
        return f"recurrence.tile_product({x}, high{n}, low{n}, unit{n}, {site.binary})"


def _solo_product(site: LoopSite) -> str:
    tiling, width = site.tiling, site.sources
    span, element_bytes = power_of_two(padded(width)), HALF.itemsize if site.binary else 4
    # As many shares as there are threads for each vector of four cells: the rest of a sum is within a thread.
    shares = min(max(128 * tiling.warps // power_of_two(padded(site.size)), 1), 16)
    pack = min(8 // element_bytes, span // shares)
    # Loads of fewer words than threads take on the layout of the weights, rather than impose their own.
    words = min(span // pack, 4 * shares // pack, 16 * tiling.warps)
    loads = (f"tl.arange({first}, {first + words})" for first in range(0, ceil_div(width, pack), words))
    sources = (f"{load} * {pack} + {j}" for load in loads for j in range(pack))
    blocks = [f"recurrence.weights({site.weight}, {k}, {site.cells}, {width}, {site.size})" for k in sources]
    for i, block in enumerate(blocks[: round(tiling.held * span / words)]):  # the rest are loaded at every step
        blocks[i] = f"w{len(site.setup)}"
        site.setup.append(f"{blocks[i]} = {block}")
    row = f"{site.row} + tile * {padded(width)}"
    return f"recurrence.plain_product({row}, ({', '.join(blocks)},), {width}, {shares}, {pack})"


def _aligned(weight: Tensor) -> Tensor:
    if weight.is_contiguous() and weight.data_ptr() % 16 == 0:
        return weight
    return weight.clone(memory_format=torch.contiguous_format)


def _parts(work: Pass, buffers: Buffers, signal: Buffer) -> matmul.Parts:
    """A signal as bfloat16 parts. They stay with the chunk's buffers, for the backward pass."""
    if signal in work.binary:
        return matmul.Parts(buffers[signal][None], None, work.widths[signal])
    values, inexact = Buffer(_Holds.PARTS, signal.name), Buffer(_Holds.INEXACT, signal.name)
    if values not in buffers:
        parts = matmul.to_parts(buffers[signal], work.widths[signal])
        buffers[values] = parts.values
        if parts.inexact is not None:
            buffers[inexact] = parts.inexact
    return matmul.Parts(buffers[values], buffers.get(inexact), work.widths[signal])
