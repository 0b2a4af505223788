"""Turns the state that a caller passes to a layer into the one that its scan starts from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.model.state import State
from snn.nn.rows import Rows


def check_state(state: Any, names: Sequence[str], signature: str, x: Tensor, what: str) -> None:
    """Refuses all but a `State` with this signature, or a dict of some of these variables, that fits the input `x`."""
    what, shape = f"the state of {what}", tuple(x.shape[1:])
    if not isinstance(state, Mapping):
        raise SnnError(f"{what}: expected an earlier call's state, or a dict of {names}, got {type(state).__name__}")
    if isinstance(state, State) and state.signature != signature:
        raise SnnError(f"{what}: expected that of {signature!r}, got that of {state.signature!r}")
    for name, value in state.items():
        if name not in names:
            raise SnnError(f"{what}: expected the variables {names}, got {name!r}")
        if not isinstance(value, Tensor) or value.shape != shape or value.device != x.device:
            got = f"{tuple(value.shape)} on {value.device}" if isinstance(value, Tensor) else type(value).__name__
            raise SnnError(f"{what}: expected {name!r} with shape {shape} on {x.device}, got {got}")


def as_start(state: Mapping[str, Tensor], names: Sequence[str], default: Tensor, rows: Rows, batch: int) -> Tensor:
    """The state as (variables, rows, width). A variable that it lacks has its row of `default`."""
    count = batch * math.prod(rows.shape) // rows.width
    return torch.stack(
        [
            rows.fold(state[name][None])[0].to(default.dtype) if name in state else row.expand(count, -1)
            for name, row in zip(names, default, strict=True)
        ]
    )
