"""Cuts a pass into segments, where a link has no compiled routine and PyTorch must take over from the machine."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from snn.kernels.fused.passes import Buffer, LinkOperation, Product, Stage, View


class Compiled(NamedTuple):
    """Stages that the machine runs in one job."""

    stages: tuple[Stage, ...]


class Stepwise(NamedTuple):
    """A cycle with a link that PyTorch runs. Its segments take turns, for `window` steps at a time."""

    window: int
    segments: tuple["Segment", ...]


Segment = Compiled | Stepwise | LinkOperation


def cut(
    stages: Iterable[Stage], is_compiled: Callable[[LinkOperation], bool], in_loop: Container[Buffer]
) -> tuple[Segment, ...]:
    """The work of these stages, in order. If every link has its routines, that is one `Compiled`.

    Every product into one of the drives `in_loop` runs inside the time loop, just before the update that it feeds.
    """

    def pieces(stage: Stage) -> Iterator[Stage | Segment]:
        hoisted = (product for product in stage.before if product.target not in in_loop)
        yield from (Stage(before=(product,)) if is_compiled(product) else product for product in hoisted)
        updates = []
        for update in stage.updates:
            moved = (p for p in stage.before if p.target in in_loop and View(p.target) in update.feeds)
            updates.append(update._replace(products=(*moved, *update.products)))
        if all(map(is_compiled, stage.recurrent)):
            yield from [Stage(updates=tuple(updates))] if updates else []
        else:  # within the shortest delay, a group's products need nothing from its own update
            alone = [Stage(update.products, (update._replace(products=()),)) for update in updates]
            yield Stepwise(stage.shortest_delay, cut(alone, is_compiled, in_loop))
        yield from (Stage(after=(gradient,)) if is_compiled(gradient) else gradient for gradient in stage.after)

    segments: list[Segment] = []
    for piece in (piece for stage in stages for piece in pieces(stage)):
        if not isinstance(piece, Stage):
            segments.append(piece)
        elif segments and isinstance(segments[-1], Compiled):
            segments[-1] = Compiled((*segments[-1].stages, piece))
        else:
            segments.append(Compiled((piece,)))
    return tuple(segments)


def leaves(segments: Iterable[Segment]) -> Iterator[Compiled | LinkOperation]:
    for segment in segments:
        yield from leaves(segment.segments) if isinstance(segment, Stepwise) else [segment]


def shared_buffers(segments: Iterable[Segment]) -> set[Buffer]:
    """Those that PyTorch uses, or more than one job does. They need a row for every step of a chunk."""
    seen: set[Buffer] = set()
    shared: set[Buffer] = set()
    for leaf in leaves(segments):
        if isinstance(leaf, Compiled):
            used = {buffer for stage in leaf.stages for buffer in stage.buffers()}
            shared |= used & seen
            seen |= used
        else:
            shared |= {leaf.source.buffer, leaf.target if isinstance(leaf, Product) else leaf.d_drive}
    return shared
