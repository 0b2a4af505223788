"""Divides a pass between the machine and PyTorch, and the machine's part among threads."""

from collections.abc import Mapping
from typing import NamedTuple

from snn.kernels.cpu.assemble import Assembly, steps_ahead
from snn.kernels.cpu.links.base import Routine
from snn.kernels.cpu.segments import Compiled, Segment, cut, leaves, shared_buffers
from snn.kernels.fused.passes import Buffer, Holds, LinkOperation, Pass, Product

Routines = Mapping[LinkOperation, Routine | None]

_ROUND_CELLS = 1500  # cell updates that repay a meeting of the threads
_STRIP_CELLS = 256  # with fewer, each thread's search for events takes longer than its share of the updates


class Division(NamedTuple):
    segments: tuple[Segment, ...]
    assemblies: dict[int, Assembly]
    """By the identity of each `Compiled`."""
    shared: list[Buffer]
    """The scratch buffers that cross from one segment to another."""
    prologue: Assembly | None
    """For the steps before a chunk, if a compiled link has a spread."""


def strips_for(work: Pass, routines: Routines, batch: int, threads: int) -> int:
    """Into how many strips to cut each group's cells, so that threads can share a sample.

    Dense products are shared without strips, so only a pass with a product that cannot be hoisted has any.
    """
    found = routines.values()
    if work.backward or not all(r and r.splits for r in found) or all(r and r.hoist for r in found):
        return 1
    if batch > 1 and any(buffer.holds is Holds.TAPE for buffer in work.widths):
        return 1  # a tape is laid out by slices of the batch, as the backward pass will read it
    cells = sum(width for buffer, width in work.widths.items() if buffer.holds is Holds.CARRY)
    strips = min(threads, cells // _STRIP_CELLS, cells * batch * (work.shortest_delay or _ROUND_CELLS) // _ROUND_CELLS)
    return strips if strips > batch else 1


def divide(work: Pass, routines: Routines, cell_bits: Mapping[Buffer, int], strips: int) -> Division:
    """For one choice of routines."""
    products = [] if work.backward else [op for op in work.link_operations if isinstance(op, Product)]
    # PyTorch writes only the present step of a drive, so no other link can use that drive as a ring buffer.
    in_pytorch = {product.target for product in products if routines[product] is None}
    routines = {**routines, **{p: None for p in products if p.target in in_pytorch and p.link.kind.spread}}
    in_loop = {p.target for p in products if (routine := routines[p]) and not routine.hoist} - in_pytorch
    rings = {drive: max(steps_ahead(p) for p in products if p.target == drive) for drive in in_loop}

    segments = cut(work.stages, lambda operation: routines[operation] is not None, in_loop)
    shared, assemblies = shared_buffers(segments), {}
    jobs = [leaf for leaf in leaves(segments) if isinstance(leaf, Compiled)]
    leads = {buffer: lead for buffer, lead in (work.scratch | rings).items() if buffer not in shared}
    for job in jobs:
        used = {buffer for stage in job.stages for buffer in stage.buffers()}
        assemblies[id(job)] = Assembly(
            work, job.stages, routines, cell_bits, {b: n for b, n in leads.items() if b in used}, strips
        )
    stages = tuple(stage for job in jobs for stage in job.stages)
    prologue = Assembly(work, stages, routines, cell_bits, leads, strips, prologue=True)
    shared_scratch = [buffer for buffer in work.scratch if buffer in shared]
    return Division(segments, assemblies, shared_scratch, prologue if len(prologue.phases) else None)
