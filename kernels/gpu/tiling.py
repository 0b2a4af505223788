"""How a stage's samples and cells are shared among programs. It depends on widths only, never on the batch size."""

from dataclasses import dataclass
from enum import Enum

from snn.kernels.fused.padding import padded, power_of_two
from snn.kernels.fused.passes import Buffer, Holds, Pass, Stage
from snn.kernels.gpu.phases import lists_connections

_REGISTER_WEIGHTS = 32768  # 128 KB: half of a multiprocessor's registers
_MOST_HELD = 11 / 16  # of twice as many weights, before a simple neuron's kernel spills


class Scheme(Enum):
    FREE = "no recurrence: every cell runs on its own"
    SOLO = "one program runs all of a sample, with the weights in registers, and those that do not fit in its cache"
    TILES = "programs share the cells, keep their weights in shared memory, and exchange values at every step"
    EVENTS = "programs share the cells of a sample, exchange spikes, and add the weight rows of those that fired"
    STEPPED = "the products run outside the kernel, which is launched once for every shortest delay"
    SPARSE = "for every shortest delay, a launch for the links and one for the groups, repeated as a CUDA graph"


@dataclass(frozen=True)
class Tiling:
    scheme: Scheme
    samples: int
    cells: int
    warps: int
    picks: int = 0
    held: float = 1
    """The share of the weights that SOLO keeps in registers."""


def tile(work: Pass, stage: Stage, shared_bytes: int, in_loop: bool = True) -> Tiling:
    """`in_loop` says that every link inside the stage has a product that a time loop's kernel can hold."""
    sizes = [work.widths[Buffer(Holds.CARRY, update.group)] for update in stage.updates]
    sources = [[power_of_two(padded(work.widths[p.source.buffer])) for p in u.products] for u in stage.updates]
    if not any(sources):
        return _free(Scheme.FREE, max(sizes))
    if any(lists_connections(product.link.kind) for product in stage.recurrent):
        return _free(Scheme.SPARSE, max(sizes))
    if not in_loop:
        return _free(Scheme.STEPPED, max(sizes))

    weights = sum(power_of_two(padded(size)) * sum(widths) for size, widths in zip(sizes, sources, strict=True))
    if weights <= _REGISTER_WEIGHTS:
        warps = min(power_of_two(max(weights // 2048, 1)), 8)  # Triton takes only a power of two
        return Tiling(Scheme.SOLO, 1, power_of_two(padded(max(sizes))), warps)
    if weights <= 2 * _REGISTER_WEIGHTS and sum(map(len, sources)) == 1:  # with more links, it would spill
        return Tiling(Scheme.SOLO, 1, power_of_two(padded(max(sizes))), 8, held=_MOST_HELD)

    widest = max(max(widths) for widths in sources)
    # Every program reads all sources of its samples at every step: few samples are quick, and many share the weights.
    samples, cells, warps = min(max(widest // 64, 4), 16), 32, 4 if widest <= 256 else 8
    fan_in = max(sum(max(width, 16 * warps) for width in widths) for widths in sources)
    if 4 * (fan_in * cells + widest * samples) + 4096 <= shared_bytes:
        return Tiling(Scheme.TILES, samples, cells, warps)
    if widest <= 16384 and all(p.source.buffer in work.binary for u in stage.updates for p in u.products):
        return Tiling(Scheme.EVENTS, 1, 256, 8, 4)
    return _free(Scheme.STEPPED, max(sizes))


def _free(scheme: Scheme, size: int) -> Tiling:
    """One cell a thread: a step waits on memory, so what counts is having many threads."""
    cells = min(power_of_two(padded(size)), 128)
    samples = max(32 // cells, 1)
    return Tiling(scheme, samples, cells, samples * cells // 32)
