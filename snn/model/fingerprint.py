"""Notices when a user's step would now compute something else, because a Python variable that it reads has changed.

A kernel holds the operations and numbers that its step had when it was traced. A variable can be reached in too many
ways to look for it, so each call runs the step once on two cells, and notes what it does.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn.kernels import Group
from snn.kernels.private.pytorch import run_backward
from snn.kernels.program import Name, Tensors
from snn.model.steps import GroupStep

Fingerprint = list[Any]


class _Log(TorchFunctionMode):
    """Lists each PyTorch call with its arguments: numbers by value, and computed tensors by where they came from."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.entries: Fingerprint = []
        self._places = {id(x): i for i, x in enumerate(given)}
        self._held = list(given)  # holding a tensor keeps its id unique

    def entry(self, x: Any) -> Any:
        if isinstance(x, Tensor):  # one that the step did not compute is a variable too
            return repr(x.tolist()) if x.numel() == 1 else self._places.get(id(x))
        return repr(x)  # as text, NaN equals itself

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.entries.append((func.__name__, *map(self.entry, args), *map(self.entry, kwargs.values())))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._places[id(result)] = len(self._held)
            self._held.append(result)
        return result


@torch.inference_mode(False)
@torch.enable_grad()
def fingerprint(group: Group, step: GroupStep, links: tuple[Name, ...]) -> Fingerprint:
    """What a group's starting values, its step and the backward pass of that step do at present."""

    def stand_ins(names: Any, grad: bool) -> Tensors:
        return {name: torch.ones(1, 2, dtype=torch.float32, device="cpu", requires_grad=grad) for name in names}

    state, drives = stand_ins(group.states, True), stand_ins(links, True)
    constants = stand_ins((*group.fixed, *group.learned), False)
    sources, seed = (*state.values(), *drives.values()), torch.ones(1, 2, dtype=torch.float32, device="cpu")
    log = _Log([*sources, *constants.values()])
    # Hooks from around the call, as in activation checkpointing, must not see the stand-ins.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        with log:
            start = step.body.initial(constants)
            new, signals = step(state, drives, constants)
        results = [*new.values(), *signals.values()]
        log.entries += map(log.entry, (*start.values(), *results))
        if live := [x for x in results if x.requires_grad]:
            with log:  # a surrogate's derivative, or a custom autograd function, runs only now
                run_backward(live, [seed] * len(live), sources)
    return log.entries
