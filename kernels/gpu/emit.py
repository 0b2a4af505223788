"""Writes the Triton kernel that runs one stage over time, in either direction, with the state in registers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import cast

import torch

from snn.kernels.fused.padding import ceil_div, padded, power_of_two
from snn.kernels.fused.passes import Buffer, Holds, Pass, Product, Stage, Update, View
from snn.kernels.gpu.by_cell import by_cell
from snn.kernels.gpu.launch import HALF
from snn.kernels.gpu.links import GpuLink, fast_form
from snn.kernels.gpu.links.base import LoopSite
from snn.kernels.gpu.phases import Phases, bound_of, holds_sums, sums_of
from snn.kernels.gpu.tiling import Scheme, Tiling
from snn.kernels.tracing.expression import spell

_HEADER = "import triton\nimport triton.language as tl\n\nfrom snn.kernels.gpu import functions, recurrence\n"
_SPARSE_HEADER = "from snn.kernels.gpu.push import unit\nfrom snn.kernels.gpu.table import address, span\n"
_BUFFERED_ROWS = 64  # loads in flight wait in shared memory, 512 bytes each
_SCALARS = "steps, batch, begin, end"


class _Holds(StrEnum):
    """A link's weight as the time loop of a forward pass reads it, and as that of a backward pass does."""

    WEIGHT = auto()
    TRANSPOSED_WEIGHT = auto()


@dataclass(frozen=True)
class Source:
    text: str
    """Defines `sweep(*buffers, steps, batch, begin, end, first_tile, first_slice, slices)`, which runs steps
    `[begin, end)`, counted in the pass's direction, for `slices` slices of each tile of samples. With sparse links
    it is `sweep(table, first, length, batch, place, first_slice, slices)`: the buffers are at `place` in a `Table`."""
    buffers: tuple[Buffer, ...]
    slices: tuple[int, ...]
    """The number of slices of each group, or (1,) where one program has all groups."""
    polled: frozenset[Buffer]
    """The buffers that must be marked as unwritten first."""


@dataclass
class _Loop:
    """The lines of one time loop."""

    setup: list[str] = field(default_factory=list)
    early: dict[str, str] = field(default_factory=dict)
    """Loads that depend on nothing in this launch, by variable."""
    products: list[str] = field(default_factory=list)
    sums: list[str] = field(default_factory=list)
    step: list[str] = field(default_factory=list)
    """The groups' updates. With no barrier between them, their latencies overlap."""
    cleared: list[str] = field(default_factory=list)
    """Stores that empty the rows of ring buffers which the step has read."""
    finish: list[str] = field(default_factory=list)


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Writer:
    def __init__(self, work: Pass, stage: Stage, tiling: Tiling, phases: Phases | None) -> None:
        self.work, self.tiling, self.phases = work, tiling, phases
        self.arguments: dict[Buffer, str] = {}
        self.used: set[Buffer] = set()
        """The arguments of the loop that is being written."""
        waits = tiling.scheme in (Scheme.TILES, Scheme.EVENTS)
        self.polled = frozenset(p.source.buffer for update in stage.updates for p in update.products if waits)

    def pointer(self, buffer: Buffer) -> str:
        self.used.add(buffer)
        return self.arguments.setdefault(buffer, f"p{len(self.arguments)}")

    def addresses(self) -> Iterator[str]:
        """Lines that load the present loop's pointers from a table."""
        for i, (buffer, name) in enumerate(self.arguments.items()):
            if buffer in self.used:
                element = torch.int64 if holds_sums(buffer) else HALF if buffer in self.work.binary else torch.float32
                yield f"{name} = address(addresses + {i}, {str(element).replace('torch', 'tl')})"

    def row(self, view: View) -> str:
        """The address of a view's row at step `t`."""
        step = f"t + {view.shift}" + (f" + steps.to(tl.int64) * {view.plane}" if view.plane else "")
        return f"{self.pointer(view.buffer)} + ({step}) * batch * {padded(self.work.widths[view.buffer])}"

    def product(self, loop: _Loop, product: Product, g: str, size: int) -> str:
        """Adds what a link inside the stage needs to the loop, and returns the expression for its product."""
        source, holds = product.source.buffer, _Holds.TRANSPOSED_WEIGHT if self.work.backward else _Holds.WEIGHT
        site = LoopSite(
            tiling=self.tiling,
            setup=loop.setup,
            weight=self.pointer(Buffer(holds, product.name)),
            row=self.row(product.source),
            cells=f"{g}cells",
            sources=self.work.widths[source],
            size=size,
            binary=source in self.work.binary,
        )
        return cast(GpuLink, fast_form(product.link.kind)).loop_product(site)

    def pushed(self, loop: _Loop, drive: Buffer, ring: int, feed: str, g: str) -> None:
        """Adds the present row of a drive's ring buffer to a feed, and empties the row."""
        row = f"{self.pointer(sums_of(drive))} + t % {ring} * batch * {padded(self.work.widths[drive])} + {g}at"
        loop.setup.append(f"{feed}_unit = unit({self.pointer(bound_of(drive))})")
        loop.step.append(f"{feed} += tl.load({row}, {g}inside, 0).to(tl.float32) * {feed}_unit")
        loop.cleared.append(f"tl.store({row}, 0, {g}inside)")

    def place_by_cell(self, view: View, g: str) -> str:
        """Where a view's values at step `t` go in its buffer's copy by cell."""
        steps = f"(steps + {view.shift + self.work.scratch.get(view.buffer, 0)})"
        step = f"{g}cells[None, :].to(tl.int64) * {steps} + t + {view.shift}"
        return f"{self.pointer(by_cell(view.buffer))} + ({step}) * batch + samples[:, None]"

    def update(self, loop: _Loop, update: Update, g: str) -> None:
        """Adds a group to the loop, with `g` before the names of its variables."""
        rule, tiling, carry = update.rule, self.tiling, Buffer(Holds.CARRY, update.group)
        size, solo = self.work.widths[carry], tiling.scheme is Scheme.SOLO
        pitch, phases = padded(size), self.phases
        products = () if tiling.scheme in (Scheme.STEPPED, Scheme.SPARSE) else update.products
        shape = tiling.samples, power_of_two(pitch) if solo else tiling.cells
        at, inside, real = f"{g}at", f"{g}inside", f"{g}inside & ({g}cells < {size})[None, :]"
        carried = [
            f"{self.pointer(carry)} + (batch.to(tl.int64) * {i} + samples[:, None]) * {size} + {g}cells[None, :]"
            for i in range(len(rule.carry))
        ]
        table = f"{self.pointer(Buffer(Holds.TABLE, update.group))} + {g}cells[None, :]"
        loop.setup += [
            f"{g}cells = piece * {shape[1]} + tl.arange(0, {shape[1]})",
            f"{at} = samples[:, None] * {pitch} + {g}cells[None, :]",
            f"{inside} = (samples < batch)[:, None] & ({g}cells < {pitch})[None, :]",
            *(f"{g}c{i} = tl.load({address}, {real}, 0)" for i, address in enumerate(carried)),
            *(f"{g}r{i} = tl.load({table} + {i * size}, {g}cells[None, :] < {size}, 1)" for i in range(len(rule.rows))),
        ]

        for i, view in enumerate(update.feeds):
            own = [product for product in products if view and product.target == view.buffer]
            feed = f"{g}f{i}"
            if view is None or (own and not own[0].add) or (phases and view.buffer in phases.only_pushed):
                loop.step.append(f"{feed} = tl.zeros({shape}, tl.float32)")
            elif products:
                loop.early[feed] = f"tl.load({self.row(view)} + {at}, {inside}, 0)"
            else:
                loop.step.append(f"{feed} = tl.load({self.row(view)} + {at}, {inside}, 0)")
            if view and phases and view.buffer in phases.rings:
                self.pushed(loop, view.buffer, phases.rings[view.buffer], feed, g)
            if total := " + ".join([self.product(loop, product, g, size) for product in own]):
                if solo and any(product.link.delay == 0 for product in own):
                    loop.step += ["tl.debug_barrier()", f"{feed} += recurrence.combine({total})"]
                else:
                    loop.products.append(f"{feed}_shares = {total}")
                    loop.sums.append(f"{feed}_sum = recurrence.combine({feed}_shares)")
                    loop.step.append(f"{feed} += {feed}_sum")

        leaves = zip("cfr", (rule.carry, rule.feeds, rule.rows), strict=True)
        known = {node: f"{g}{letter}{i}" for letter, nodes in leaves for i, node in enumerate(nodes)}
        lines, names = spell((*rule.next_carry, *rule.emits), known, "triton")
        loop.step += lines
        for view, node in zip(update.emits, rule.emits, strict=True):
            store = "recurrence.send" if view.buffer in self.polled else "tl.store"
            value = f"tl.broadcast_to({names[node]}, {shape})"
            loop.step.append(f"{store}({self.row(view)} + {at}, {value}, {inside})")
            if phases and view.buffer in phases.gathered_from:
                loop.step.append(f"tl.store({self.place_by_cell(view, g)}, {value}, {real})")
        loop.step += [f"{g}c{i} = tl.broadcast_to({names[node]}, {shape})" for i, node in enumerate(rule.next_carry)]
        loop.finish += [f"tl.store({address}, {g}c{i}, {real})" for i, address in enumerate(carried)]

    def loop(self, updates: Sequence[Update]) -> list[str]:
        loop, self.used = _Loop(), set()
        for i, update in enumerate(updates):
            self.update(loop, update, f"g{i}_")

        def time(step: str) -> str:
            return f"t = ({f'steps - 1 - {step}' if self.work.backward else step}).to(tl.int64)"

        # Without recurrence, the compiler may run loads many steps ahead. With it, we fetch the next step's ourselves.
        feeds = sum(len(update.feeds) for update in updates)
        ahead = min(1 + _BUFFERED_ROWS // max(feeds, 1), 16) if self.tiling.scheme is Scheme.FREE else 1
        fetch = [f"next_{name} = {load}" for name, load in loop.early.items()]
        step = [
            *(f"{name} = next_{name}" for name in loop.early),
            time("tl.minimum(step + 1, end - 1)"),
            *fetch,
            time("(step + tl.zeros((), tl.int32))"),
            *(["tl.debug_barrier()"] if self.tiling.scheme is Scheme.SOLO else []),
            *loop.products,
            *loop.sums,
            *loop.step,
            *(["tl.debug_barrier()", *loop.cleared] if loop.cleared else []),  # whichever threads read those rows
        ]
        samples = f"samples = tile * {self.tiling.samples} + tl.arange(0, {self.tiling.samples})"
        header = f"for step in tl.range(begin, end, num_stages={ahead}):"
        pointers = self.addresses() if self.phases else ()
        return [*pointers, samples, *loop.setup, time("begin"), *fetch, header, *_indent(step), *loop.finish]


def emit(work: Pass, stage: Stage, tiling: Tiling, phases: Phases | None = None) -> Source:
    writer = _Writer(work, stage, tiling, phases)
    if tiling.scheme is Scheme.SOLO:
        loops, slices = [writer.loop(stage.updates)], [1]
    else:
        loops = [writer.loop([update]) for update in stage.updates]
        slices = [ceil_div(work.widths[Buffer(Holds.CARRY, update.group)], tiling.cells) for update in stage.updates]
    main = ["piece = first_slice + tl.program_id(0) % slices"]
    if phases:
        shared, parameters = f"addresses, {_SCALARS}", "table, first, length, batch, place"
        main += ["tile = tl.program_id(0) // slices", "addresses = table + place"]
        main.append("begin, end, steps = span(table, first, length)")
    else:
        shared = f"{', '.join(writer.arguments.values())}, {_SCALARS}"
        parameters = f"{shared}, first_tile"
        main.append("tile = first_tile + tl.program_id(0) // slices")
    functions = {}
    for i, lines in enumerate(loops):
        functions[f"loop{i}({shared}, tile, piece)"] = lines
        main.append(f"{'elif' if i else 'if'} piece < {sum(slices[: i + 1])}:")
        main.append(f"    loop{i}({shared}, tile, {0 if slices[i] == 1 else f'piece - {sum(slices[:i])}'})")
    functions[f"sweep({parameters}, first_slice, slices)"] = main
    text = "".join(
        "\n".join(["\n\n@triton.jit", f"def {head}:", *_indent(body), ""]) for head, body in functions.items()
    )
    return Source(_HEADER + _SPARSE_HEADER * bool(phases) + text, tuple(writer.arguments), tuple(slices), writer.polled)
