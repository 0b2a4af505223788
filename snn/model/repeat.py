"""Sends a call that is like the one before it straight to its replay, as its checks would pass again."""

from collections.abc import Hashable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.kernels.recording import context, kind_of
from snn.kernels.replay import Replay, Slot
from snn.model.state import State


class Repeat(NamedTuple):
    """The latest call, which was replayed on its arguments just as they were given."""

    kind: Hashable
    slot: Slot
    steps: int


def outline(
    inputs: Any, parameters: dict[str, Any], state: Any, device: torch.device, options: tuple
) -> tuple[Hashable, list[Tensor]] | tuple[None, None]:
    """All that a call's checks and its replay depend on, and its tensors. Nothing for an unusual call."""
    if type(inputs) is not dict or (where := context(device)) is None:
        return None, None
    names, tensors = [*inputs, None, *parameters], [*inputs.values(), *parameters.values()]
    if state is not None:
        if type(state) is not State:
            return None, None
        names += None, state.signature, *state.values, None, *state.history
        tensors += *state.values.values(), *state.history.values()
    for x in tensors:
        if not isinstance(x, Tensor):
            return None, None
    return (where, torch.is_grad_enabled(), *options, *names, *map(kind_of, tensors)), tensors


def repeat_of(kind: Hashable, tensors: list[Tensor] | None, replay: Replay | None, steps: int) -> Repeat | None:
    """None unless the replay got those very tensors in that order: nothing was converted, drawn, read or sorted.

    A tensor that is given twice would hide a change of order.
    """
    if tensors is None or replay is None or not len({*map(id, tensors)}) == len(tensors) == len(replay.tensors):
        return None
    return Repeat(kind, replay.slot, steps) if all(map(is_, tensors, replay.tensors)) else None
