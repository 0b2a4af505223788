"""Runs a plasticity rule once, to learn which traces it has and what each of its methods reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn.dynamics.base import Values
from snn.dynamics.plasticity import Plasticity
from snn.errors import SnnError
from snn.units import Quantity, scalar

SIDES = ("source", "target")
_OF_TARGET = ("voltage", "modulator")


@dataclass(frozen=True)
class RuleBehaviour:
    traces: dict[str, tuple[str, ...]]
    """By side."""
    reads: dict[tuple[str, str], tuple[str, ...]]
    """The traces and other values that are read, by (the side that fired, the side that is read)."""

    @property
    def modulated(self) -> bool:
        return any("modulator" in names for names in self.reads.values())


def _example() -> Tensor:
    """Two ones in one place in memory. PyTorch refuses both to branch on such a tensor and to change it in place."""
    return torch.ones(1, 1, dtype=torch.float64).expand(1, 2)


class _Side:
    """Stands for a source or a target, and notes what is read of it."""

    def __init__(self, what: str, names: tuple[str, ...]) -> None:
        self._what, self._names, self._read = what, names, set[str]()

    def __getattr__(self, name: str) -> Tensor:
        if name not in self._names:
            raise SnnError(f"{self._what} has no {name!r}; it has {', '.join(self._names) or 'no traces'}")
        self._read.add(name)
        return _example()


def probe_rule(rule: Plasticity) -> RuleBehaviour:
    """What `rule` does. Raises if its methods do not return what the simulation needs."""
    name, c = type(rule).__name__, Values(dt=torch.ones((), dtype=torch.float64), **rule.tensors(1.0))
    traces = {side: _trace_names(rule, side, c) for side in SIDES}
    reads: dict[tuple[str, str], tuple[str, ...]] = {}
    for fired in SIDES:
        method, readable = f"on_{fired}_spike", traces | {"target": traces["target"] + _OF_TARGET}
        sides: dict[str, Any] = {
            side: _Side(f"in {name}.{method}, the {side}", readable[side] + ("spikes",) * (side == fired))
            for side in SIDES
        }
        _try(rule, method, "weight", _example(), *sides.values(), c)
        for trace in traces[fired]:
            _try(rule, "after_spikes", "trace", trace, _example(), _example(), c)
        reads |= {(fired, side): tuple(k for k in readable[side] if k in sides[side]._read) for side in SIDES}
    return RuleBehaviour(traces, reads)


def _try(rule: Plasticity, method: str, returns: str, *arguments: Any) -> None:
    what = f"{type(rule).__name__}.{method}"
    try:
        result = getattr(rule, method)(*arguments)
    except RuntimeError as error:
        raise SnnError(
            f"{what} failed on example tensors. A rule is elementwise, changes nothing in place (write `x = x + y`, "
            f"not `x += y`), and branches only through torch.where. PyTorch said: {error}"
        ) from error
    if not isinstance(result, Tensor):
        raise SnnError(f"{what} must return the new {returns} as a tensor, got {result!r}")


def time_constants(rule: Plasticity, side: str, c: Values) -> dict[str, Tensor | float]:
    """That of each trace of a side, in ms."""
    what, taus = f"{type(rule).__name__}.{side}_traces", getattr(rule, f"{side}_traces")(c)
    if not isinstance(taus, Mapping):
        raise SnnError(f"{what} must return a dict of time constants, got {taus!r}")
    return {name: scalar(x, "ms", f"{what}: {name!r}") if isinstance(x, Quantity) else x for name, x in taus.items()}


def _trace_names(rule: Plasticity, side: str, c: Values) -> tuple[str, ...]:
    what, taus = f"{type(rule).__name__}.{side}_traces", time_constants(rule, side, c)
    for name, tau in taus.items():
        if not isinstance(name, str) or not name.isidentifier() or name in ("spikes", *_OF_TARGET):
            raise SnnError(f"{what}: a trace cannot be called {name!r}")
        if not isinstance(tau, Tensor | int | float) or not tau > 0:
            raise SnnError(f"{what}: {name!r} needs a positive time constant, as c.tau or 20 * snn.ms; got {tau!r}")
    return tuple(taus)
