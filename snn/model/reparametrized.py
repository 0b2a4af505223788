"""Reads and writes a module's weight when PyTorch's `prune`, `parametrize` or `weight_norm` computes it."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from snn.kernels.private.pytorch import forward_pre_hooks


def _weight_norm_hook(module: nn.Module, key: str) -> WeightNorm | None:
    """That of the older `torch.nn.utils.weight_norm`. The newer one is a parametrisation."""
    hooks = forward_pre_hooks(module)
    return next((hook for hook in hooks if isinstance(hook, WeightNorm) and hook.name == key), None)


def pruning_mask(module: nn.Module, key: str) -> Tensor | None:
    """Zero where `prune` has removed a value, or None if this weight is not pruned."""
    for hook in forward_pre_hooks(module):
        if isinstance(hook, BasePruningMethod):
            return getattr(module, f"{key}_mask", None)
    return None


def read(module: nn.Module, key: str) -> Tensor:
    """The weight's present value. A hook updates the attribute only before a call, so an optimiser leaves it stale."""
    if not forward_pre_hooks(module):
        return getattr(module, key)
    if (mask := pruning_mask(module, key)) is not None:
        return read(module, f"{key}_orig") * mask
    if hook := _weight_norm_hook(module, key):
        return hook.compute_weight(module)
    return getattr(module, key)


def write(module: nn.Module, key: str, value: Tensor) -> bool:
    """Stores `value` behind the weight. Returns whether that had the effect of setting the weight.

    It had if the weight now is `value`, or is a projection of it, as under pruning, clipping or quantisation. It had
    not under a parametrisation such as `softplus` that lacks a `right_inverse`.
    """

    def weight_after(new: Tensor) -> Tensor:
        _store(module, key, new)
        return read(module, key).clone()

    def same(a: Tensor, b: Tensor) -> bool:
        return torch.allclose(a, b, rtol=1e-4, atol=1e-6 * float(b.abs().max()))

    if isinstance(read(module, key), nn.Parameter):
        _store(module, key, value)
        return True
    value = value.to(read(module, key))
    if same(once := weight_after(value), value):
        return True
    projects = bool(once.isfinite().all()) and same(weight_after(once), once)
    _store(module, key, value)
    return projects


def _store(module: nn.Module, key: str, value: Tensor) -> None:
    if parametrize.is_parametrized(module, key):
        chain = module.get_submodule("parametrizations").get_submodule(key)
        originals = value
        for step in reversed(list(chain.children())):  # PyTorch, too, takes a missing inverse to be the identity
            originals = getattr(step, "right_inverse", lambda x: x)(originals)
        parts = [originals] if isinstance(originals, Tensor) else originals
        for original, part in zip(chain.parameters(recurse=False), parts, strict=True):
            original.copy_(part)
    elif hook := _weight_norm_hook(module, key):
        _store(module, f"{key}_g", torch.norm_except_dim(value, 2, hook.dim))
        _store(module, f"{key}_v", value)
    elif hasattr(module, f"{key}_orig"):
        _store(module, f"{key}_orig", value)
    else:
        getattr(module, key).copy_(value)
