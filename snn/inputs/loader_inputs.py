"""Reads a network's inputs from a batch of a user's own `DataLoader`: names them, puts time first, and checks them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph, Input

SOURCE = "the loader's batch"


def loader_inputs(graph: Graph, given: Any, dtype: torch.dtype, batch_first: bool) -> dict[str, Tensor]:
    """The graph's inputs, from a mapping by name or from one tensor. Floats become `dtype`.

    If one tensor feeds a graph that also has a mask, the mask ends where each sample's padding of zeros starts.
    """
    masks = [name for name, declared in graph.inputs.items() if declared.signal_type == "mask"]
    data = [name for name in graph.inputs if name not in masks]
    finds_padding = not isinstance(given, Mapping) and len(masks) == len(data) == 1
    named = by_name(given, data if finds_padding else list(graph.inputs), "inputs", dtype)
    inputs = {name: _time_first(graph.inputs[name], value, batch_first) for name, value in named.items()}
    if finds_padding:
        inputs[masks[0]] = _before_padding(inputs[data[0]])
    return inputs


def axes_hint(batch_first: bool) -> str:
    """The end of an error that swapped axes may have caused."""
    axes = "(batch, time, ...)" if batch_first else "(time, batch, ...)"
    return f"; sequences are read as {axes}, because batch_first={batch_first}"


def _time_first(declared: Input, value: Tensor, batch_first: bool) -> Tensor:
    cells = () if declared.signal_type == "mask" else declared.signal.cell_shape
    if value.dim() < 2 or not value.numel() or not _can_become(tuple(value.shape[2:]), cells):
        raise SnnError(
            f"input {declared.id!r} of {SOURCE} must have a time and a batch axis, and then the shape {cells}; "
            f"got shape {tuple(value.shape)}"
        )
    value = value.reshape(*value.shape[:2], *cells)
    value = value.transpose(0, 1) if batch_first else value
    if declared.signal_type == "mask":
        value = value.bool()
        if value.is_cpu and not (kept := value.numpy().any(0)).all():
            hint = axes_hint(batch_first)
            raise SnnError(f"mask {declared.id!r} leaves sample {kept.argmin()} with no valid step{hint}")
    return value


def by_name(given: Any, names: Sequence[str], what: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors with these names, dense, and floats as `dtype`. A mapping's other entries are ignored."""
    if not isinstance(given, Mapping):
        if len(names) != 1:
            raise SnnError(f"{SOURCE} must give the {what} {names} as a mapping by name; got a {type(given).__name__}")
        given = {names[0]: given}
    if missing := [name for name in names if name not in given]:
        raise SnnError(f"{SOURCE} lacks the {what} {missing}; it has {list(given)}")
    tensors = {}
    for name in names:
        if not isinstance(value := given[name], Tensor):
            raise SnnError(f"{name!r} of {SOURCE} must be a tensor; got a {type(value).__name__}")
        value = value if value.layout == torch.strided else value.to_dense()
        tensors[name] = value.to(dtype) if value.is_floating_point() else value
    return tensors


def _can_become(given: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether channels can be reshaped without doubt: one of the shapes is flat, or they differ only in axes of 1."""
    first, second = ([size for size in shape if size != 1] for shape in (given, declared))
    return math.prod(given) == math.prod(declared) and (first == second or len(first) <= 1 or len(second) <= 1)


def _before_padding(values: Tensor) -> Tensor:
    """The (time, batch) steps up to each sample's last one that is not all zeros. The first step is always valid."""
    active = values.flatten(2).ne(0).any(2)
    clock = torch.arange(len(values), device=values.device)[:, None]
    return clock <= (clock * active).amax(0)
