"""Traces the rules of a plastic link. Each is the step of a stand-in group, whose one state is a weight."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from snn.kernels.fused.padding import LANES
from snn.kernels.links.plastic import Plastic, Rule
from snn.kernels.program import Group, Name, Tensors
from snn.kernels.tracing.expression import ancestors
from snn.kernels.tracing.pointwise import Pointwise, Rules
from snn.kernels.tracing.tables import Table
from snn.kernels.tracing.trace import trace


class TracedRule(NamedTuple):
    on_source: bool
    """Whether a source's spike sets it off, rather than a target's."""
    update: Pointwise
    """It carries the weight, and is fed the spike count, the `own` signals and the `other` ones."""
    own: list[Name]
    """The signals that it reads of the cell that fired."""
    other: list[Name]
    table: Table


def rule_drives(kind: Plastic) -> tuple[Name, ...]:
    """What a rule's stand-in group is fed."""
    return ("spikes", *_on("source", kind.source_signals), *_on("target", kind.target_signals))


def _on(side: str, signals: tuple[Name, ...]) -> list[tuple[str, Name]]:
    """A group that reaches itself has the same signals on both sides, at different cells."""
    return [(side, signal) for signal in signals]


def rule_group(kind: Plastic, rule: Rule) -> Group:
    """It is one vector wide, so that a row of its table repeats a constant in every lane."""

    def step(state: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
        source = {signal: drives["source", signal] for signal in kind.source_signals}
        target = {signal: drives["target", signal] for signal in kind.target_signals}
        return {"weight": rule(state["weight"], drives["spikes"], source, target, constants).detach()}, {}

    return Group(LANES, step, ("weight",), fixed=kind.constants, numbers_vary=kind.numbers_vary)


def traced_rules(link: Name, kind: Plastic) -> Iterator[TracedRule]:
    """In the order that they apply."""
    source, target = _on("source", kind.source_signals), _on("target", kind.target_signals)
    sides = [(True, kind.on_source, source, target), (False, kind.on_target, target, source)]
    for on_source, rule, own, other in sides:
        if rule is None:
            continue
        group, drives = rule_group(kind, rule), rule_drives(kind)
        rules = Rules(trace(f"{link} (its plasticity rule)", group, drives, ()))
        leaves, used = dict(zip(drives, rules.forward.feeds, strict=True)), set(ancestors(rules.forward.next_carry))
        own, other = ([drive for drive in side if leaves[drive] in used] for side in (own, other))
        update = replace(rules.forward, feeds=tuple(leaves[drive] for drive in ("spikes", *own, *other)))
        yield TracedRule(on_source, update, [s for _, s in own], [s for _, s in other], Table(group, rules))
