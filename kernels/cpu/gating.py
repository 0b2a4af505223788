"""Adds gates to a backward pass, so that a transpose can skip the cells whose gradient no update will use.

Before a stage runs a block of steps, a small update reads its tape and writes a byte for each cell and step: 1 if the
gate (`tracing/gates.py`) is open. A gated transpose gets those bytes as its `Product.at`.
"""

from collections.abc import Container
from dataclasses import replace
from enum import StrEnum, auto

from snn.kernels.fused.passes import Buffer, Pass, Product, Stage, Update, View
from snn.kernels.program import Name
from snn.kernels.tracing.pointwise import Pointwise


class GateHolds(StrEnum):
    GATE = auto()
    """For each cell of a signal, whether its gradient is used, as a byte."""


def with_gates(work: Pass, links: Container[Name]) -> Pass:
    """The same pass, in which the transposes of these links are given their gates."""
    widths: dict[Buffer, int] = {}

    def gated(product: Product) -> Product:
        if product.name not in links:
            return product
        gate = Buffer(GateHolds.GATE, product.target.name)
        widths[gate] = work.widths[product.target]
        return product._replace(at=View(gate))

    def opener(update: Update) -> Update:
        """A small update that reads the tape of `update`, and writes those of its gates that a transpose reads."""
        found = {Buffer(GateHolds.GATE, d_signal.name): gate for d_signal, gate in update.gates.items()}
        emits = {View(buffer): gate.as_float() for buffer, gate in found.items() if buffer in widths}
        rule, signals = update.rule, len(update.rule.gates)
        gate_rule = Pointwise((), rule.feeds[signals:], rule.rows, (), tuple(emits.values()))
        return Update(update.group, (), gate_rule, update.feeds[signals:], tuple(emits))

    stages = []
    for stage in work.stages:
        before = tuple(map(gated, stage.before))
        updates = tuple(update._replace(products=tuple(map(gated, update.products))) for update in stage.updates)
        if openers := tuple(update for update in map(opener, updates) if update.emits):
            stages.append(Stage(updates=openers))
        stages.append(stage._replace(before=before, updates=updates))
    scratch, binary = work.scratch | dict.fromkeys(widths, 0), work.binary | {*widths}
    return replace(work, stages=tuple(stages), widths=work.widths | widths, scratch=scratch, binary=binary)
