"""Reads what `snn.profile` is given as batches of time-first inputs, each with the steps that count."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.inputs import Batch
from snn.inputs.loader_inputs import axes_hint, loader_inputs
from snn.model import Model
from snn.model.arguments import checked_mask


def batches(module: nn.Module, data: Any, mask: Any, batch_first: bool) -> Iterator[tuple[Any, Tensor | None]]:
    """Each batch's inputs as `module` takes them, and its (time, batch) mask or None, on the module's device."""
    like = module._working() if isinstance(module, Model) else _like(module)
    if data is None or isinstance(data, Tensor | Mapping | Batch):
        items: Iterable[Any] = [{} if data is None else data]
    elif isinstance(data, Iterable) and not isinstance(data, str) and not hasattr(data, "__array__"):
        items = data
        if mask is not None:
            raise SnnError("profile: mask= fits one batch; let a loader give each batch's as {'inputs':, 'mask':}")
    else:
        raise SnnError(
            f"profile: expected a tensor, a mapping of inputs by name or a loader, got {type(data).__name__}"
        )
    for item in items:
        inputs, valid, targets = _parts(item, module)
        valid = valid if mask is None else mask
        swap = batch_first and not isinstance(item, Batch)
        if isinstance(module, Model):
            inputs = _for_model(module, inputs, like, swap)
        else:
            inputs = _for_module(inputs, like, swap)
        if valid is not None:
            if isinstance(valid, Tensor):
                valid = (valid.transpose(0, -1) if swap else valid).to(like.device)
            valid = checked_mask("profile: the mask", valid, steps_and_batch(inputs), like)[..., 0]
        if isinstance(targets, Tensor) and targets.dim() == 1 and len(targets) != steps_and_batch(inputs)[1]:
            found = f"{steps_and_batch(inputs)[1]} samples and {len(targets)} labels"
            raise SnnError(f"profile: a batch has {found}{axes_hint(batch_first)}")
        yield inputs, valid


def steps_and_batch(inputs: Any) -> tuple[int, int]:
    first = next(iter(inputs.values()), None) if isinstance(inputs, Mapping) else inputs
    shape: Any = getattr(first, "shape", ())
    if len(shape) < 2:
        got = f"shape {tuple(shape)}" if hasattr(first, "shape") else type(first).__name__
        raise SnnError(f"profile: expected an input of shape (time, batch, ...), got {got}")
    return shape[0], shape[1]


def _parts(item: Any, module: nn.Module) -> tuple[Any, Any, Any]:
    """A batch's inputs, and its mask and targets if it has them."""
    if isinstance(item, Batch):
        return item.inputs, item.mask, None
    if isinstance(item, tuple | list) and item:
        return *_parts(item[0], module)[:2], item[1] if len(item) > 1 else None
    declared = module.bundle.graph.inputs if isinstance(module, Model) else ()
    if isinstance(item, Mapping) and "inputs" in item and "inputs" not in declared:
        return item["inputs"], item.get("mask"), None
    return item, None, None


def _for_model(model: Model, given: Any, like: Tensor, batch_first: bool) -> dict[str, Any]:
    has_streams = isinstance(given, Mapping) and any(hasattr(x, "read") for x in given.values())
    inputs = given if has_streams else loader_inputs(model.bundle.graph, given, like.dtype, batch_first)
    return {name: x.to(like.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _for_module(given: Any, like: Tensor, batch_first: bool) -> Any:
    if isinstance(given, Mapping):
        return {name: _for_module(x, like, batch_first) for name, x in given.items()}
    if not isinstance(given, Tensor):
        return given
    steps_and_batch(given)
    x = given.transpose(0, 1) if batch_first else given
    # Spikes often come as booleans or bytes, which PyTorch's own layers refuse. Wider integers may be indices.
    return x.to(like) if x.is_floating_point() or x.itemsize < 4 else x.to(like.device)


def _like(module: nn.Module) -> Tensor:
    """A tensor with the module's device and float type."""
    return next((x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()), torch.zeros(()))
