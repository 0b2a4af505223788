"""Writes the Triton kernel that runs one stage over time, in either direction.

A program owns a tile of samples and a slice of one group's cells, and keeps their state in registers.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import triton

from snn.kernels.engine import padded
from snn.kernels.expression import spell
from snn.kernels.gpu.tiling import Tiling, MODE
from snn.kernels.schedule import Buffer, Pass, Port, Product, Stage, Update

_HEADER = """import triton
import triton.language as tl

from snn.kernels.gpu import exchange


@triton.jit
"""


@dataclass(frozen=True)
class Source:
    text: str
    """Defines `sweep(*buffers, steps, batch, begin, end, first_tile, first_slice, slices)`, which runs steps
    `[begin, end)`, counted in the pass's direction, for `slices` slices of each tile of samples."""
    buffers: tuple[Buffer, ...]
    slices: tuple[int, ...]
    """The number of slices of each group."""


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Writer:
    def __init__(self, work: Pass, stage: Stage, tiling: Tiling, binary: frozenset[Buffer]) -> None:
        self.work, self.tiling, self.binary = work, tiling, binary
        self.arguments: dict[Buffer, str] = {}
        self.polled = {product.source.buffer for update in stage.updates for product in update.products}

    def pointer(self, buffer: Buffer) -> str:
        return self.arguments.setdefault(buffer, f"p{len(self.arguments)}")

    def row(self, port: Port) -> str:
        """The address of a port's row at step `t`."""
        step = f"t + {port.shift}" + (f" + steps.to(tl.int64) * {port.plane}" if port.plane else "")
        return f"{self.pointer(port.buffer)} + ({step}) * batch * {padded(self.work.widths[port.buffer])}"

    def product(self, product: Product, size: int, number: int) -> tuple[list[str], list[str]]:
        """Lines for before the time loop, and lines in it that leave the warps' shares in `shares<number>`."""
        assert product.link is not None
        tiling, width = self.tiling, self.work.widths[product.source.buffer]
        depth, k, w, shares = (
            tiling.depth(width),
            f"k{number}",
            f"high{number}, low{number}, unit{number}",
            f"shares{number}",
        )
        sources = f"tl.arange(0, {tiling.warps})[:, None] * {depth} + tl.arange(0, {depth})[None, :]"
        weight = self.pointer(Buffer("weight", product.link))
        load = f"{w} = exchange.weights({weight}, {k}, cells, {width}, {size}, {self.work.backward})"
        receive = f"x{number} = exchange.receive({self.row(product.source)}, samples * {padded(width)}, samples < batch, {k}, {width}, {MODE['probe'] and tiling.resident})"
        multiply = f"exchange.multiply(x{number}, {w}, {product.source.buffer in self.binary})"
        if tiling.resident:
            return [f"{k} = {sources}", load], [receive, f"{shares} = {multiply}"]
        block = [f"{k} = block + {sources}", receive, f"if tl.max((x{number} != 0).to(tl.int32)) > 0:"]
        block += _indent([load, f"{shares} += {multiply}"])
        return [], [
            f"{shares} = tl.zeros({tiling.warps, tiling.samples, tiling.cells}, tl.float32)",
            f"for block in range(0, {width}, {tiling.warps * depth}):",
            *_indent(block),
        ]

    def group(self, update: Update, first_slice: int) -> list[str]:
        rule, tiling, carry = update.rule, self.tiling, Buffer("carry", update.group)
        size = self.work.widths[carry]
        pitch, shape = padded(size), (tiling.samples, tiling.cells)
        carried = [f"{self.pointer(carry)} + batch.to(tl.int64) * {i * pitch} + at" for i in range(len(rule.carry))]
        table = self.pointer(Buffer("table", update.group))
        setup = [
            f"cells = (piece - {first_slice}) * {tiling.cells} + tl.arange(0, {tiling.cells})",
            f"at = samples[:, None] * {pitch} + cells[None, :]",
            f"inside = (samples < batch)[:, None] & (cells < {pitch})[None, :]",
            *(f"c{i} = tl.load({address}, inside, 0)" for i, address in enumerate(carried)),
            *(
                f"r{i} = tl.load({table} + {i * pitch} + cells, cells < {pitch}, 0)[None, :]"
                for i in range(len(rule.rows))
            ),
        ]

        # Loads that wait for no other program go first, so that they overlap the wait.
        step = [f"t = ({'steps - 1 - step' if self.work.backward else 'step'}) + tl.zeros((), tl.int64)"]
        overwritten = {product.target for product in update.products if not product.add}
        for i, port in enumerate(update.feeds):
            loaded = port is not None and port.buffer not in overwritten
            step.append(
                f"f{i} = "
                + (
                    f"tl.load({self.row(port)} + at, inside, 0)"
                    if port and loaded
                    else f"tl.zeros({shape}, tl.float32)"
                )
            )
        for i, port in enumerate(update.feeds):
            numbers = [n for n, product in enumerate(update.products) if port and product.target == port.buffer]
            for n in numbers:
                before, during = self.product(update.products[n], size, n)
                setup += before
                step += during
            if numbers:
                step.append(f"f{i} += exchange.combine({' + '.join(f'shares{n}' for n in numbers)}, {MODE['tree']})")

        leaves = zip("cfr", (rule.carry, rule.feeds, rule.rows), strict=True)
        known = {node: f"{letter}{i}" for letter, nodes in leaves for i, node in enumerate(nodes)}
        lines, names = spell((*rule.next_carry, *rule.emits), known, "triton")
        step += lines
        for port, node in zip(update.emits, rule.emits, strict=True):
            value = f"tl.broadcast_to({names[node]}, {shape})"
            if port.buffer in self.polled and port.buffer not in self.binary:
                value = f"exchange.sendable({value})"
            step.append(f"tl.store({self.row(port)} + at, {value}, inside)")
        step += [f"c{i} = tl.broadcast_to({names[node]}, {shape})" for i, node in enumerate(rule.next_carry)]

        # Without recurrence, loads can run many steps ahead of their use.
        loop = f"for step in tl.range(begin, end, num_stages={1 if update.products else MODE['stages']}):"
        return [
            *setup,
            loop,
            *_indent(step),
            *(f"tl.store({address}, c{i}, inside)" for i, address in enumerate(carried)),
        ]


def emit(work: Pass, stage: Stage, tiling: Tiling, binary: frozenset[Buffer]) -> Source:
    writer = _Writer(work, stage, tiling, binary)
    slices = [triton.cdiv(work.widths[Buffer("carry", update.group)], tiling.cells) for update in stage.updates]
    scalars = "steps, batch, begin, end"
    bodies = [writer.group(update, sum(slices[:i])) for i, update in enumerate(stage.updates)]
    pointers = ", ".join(writer.arguments.values())
    text = "".join(
        f"def group{i}({pointers}, {scalars}, samples, piece):\n" + "\n".join(_indent(body)) + "\n\n\n@triton.jit\n"
        for i, body in enumerate(bodies)
    )
    main = [
        "piece = first_slice + tl.program_id(0) % slices",
        f"samples = (first_tile + tl.program_id(0) // slices) * {tiling.samples} + tl.arange(0, {tiling.samples})",
    ]
    for i in range(len(bodies)):
        main.append(f"{'elif' if i else 'if'} piece < {sum(slices[: i + 1])}:")
        main.append(f"    group{i}({pointers}, {scalars}, samples, piece)")
    text += f"def sweep({pointers}, {scalars}, first_tile, first_slice, slices):\n" + "\n".join(_indent(main))
    return Source(f"{_HEADER}{text}\n", tuple(writer.arguments), tuple(slices))
