"""Notices when a user's step would now compute something else, because a Python variable that it reads has changed.

A kernel holds the operations and numbers that its step had when it was traced. A variable can be reached in too many
ways to look for it, so each call runs the step once on two cells, and notes what it does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.kernels import Group
from snn.kernels.private.pytorch import Interceptor, run_backward
from snn.kernels.program import Name, Tensors
from snn.model.steps import GroupStep


class Fingerprint(NamedTuple):
    forward: list[Any]
    backward: list[Any] | None
    """None if it was not asked for."""

    def matches(self, traced: "Fingerprint") -> bool:
        return self.forward == traced.forward and self.backward in (None, traced.backward)


class _Log(Interceptor):
    """Lists each operation with its arguments: numbers by value, and computed tensors by where they came from.

    It sees what the tracer sees, which includes the inside of a TorchScript function.
    """

    def __init__(self, stand_ins: list[Tensor]) -> None:
        super().__init__()
        self.entries: list[Any] = []
        self._places = {id(x): i for i, x in enumerate(stand_ins)}
        self._held = list(stand_ins)  # holding a tensor keeps its id unique

    def entry(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return repr(x)  # as text, NaN equals itself
        return repr(x.tolist()) if x.numel() == 1 else self._places.get(id(x))  # a single number is a variable too

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.entries.append((func, *map(self.entry, args), *kwargs, *map(self.entry, kwargs.values())))
        result = func(*args, **kwargs)
        self._places[id(result)] = len(self._held)
        self._held.append(result)
        return result


@torch.inference_mode(False)
@torch.enable_grad()
def fingerprint(group: Group, links: tuple[Name, ...], *, backward: bool) -> Fingerprint:
    """What a group's starting values and its step do at present, and perhaps the backward pass of that step."""

    def stand_ins(names: Any, grad: bool) -> Tensors:
        return {name: torch.ones(1, 2, dtype=torch.float32, device="cpu", requires_grad=grad) for name in names}

    state, drives = stand_ins(group.states, True), stand_ins(links, True)
    constants = stand_ins((*group.fixed, *group.learned), False)
    sources, seed = (*state.values(), *drives.values()), torch.ones(1, 2, dtype=torch.float32, device="cpu")
    log = _Log([*sources, *constants.values()])
    # Hooks from around the call, as in activation checkpointing, must not see the stand-ins.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        with log:
            start = group.step.initial(constants) if isinstance(group.step, GroupStep) else {}
            new, signals = group.step(state, drives, constants)
        results = [*new.values(), *signals.values()]
        forward, log.entries = [*log.entries, *map(log.entry, (*start.values(), *results))], []
        if backward and (live := [x for x in results if x.requires_grad]):
            with log:  # a surrogate's derivative, or a custom autograd function, runs only now
                run_backward(live, [seed] * len(live), sources)
    return Fingerprint(forward, log.entries if backward else None)
