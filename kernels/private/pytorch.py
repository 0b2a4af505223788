"""PyTorch's private names."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from snn.kernels.private import PrivateNames

private = PrivateNames()

# The product cannot work without these.

_DispatchMode = private.required("torch.utils._python_dispatch:TorchDispatchMode")
private.required("torch:ops.aten.add.Tensor._schema")
if not hasattr(nn.Module(), "_forward_pre_hooks"):  # only an instance has it
    private.required("torch.nn:Module._forward_pre_hooks")


class Interceptor(_DispatchMode):  # type: ignore[misc,valid-type]
    """Sees every PyTorch operation made while it is entered."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds


def changes_arguments(operation: Any) -> bool:
    return operation._schema.is_mutable


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    """`prune` and the older `weight_norm` can be found only by their hooks."""
    return list(module._forward_pre_hooks.values())


# Without these, memory is freed later or the work is done more slowly.

retains_graph = private.optional("torch:_C._autograd._get_current_graph_task_keep_graph", lambda: True)
"""Whether the backward pass that is running was asked to keep its graph."""
_run_backward = private.optional("torch.autograd.graph:_engine_run_backward")
norms = private.optional("torch:_foreach_norm", lambda tensors: [x.norm() for x in tensors])
scaled = private.optional("torch:_foreach_mul", lambda tensors, factor: [x * factor for x in tensors])
scale_ = private.optional("torch:_foreach_mul_", lambda tensors, factor: [x.mul_(factor) for x in tensors])
private.optional("torch.nn:Module._apply")  # a model overrides it, to drop its captured calls when it is moved


def run_backward(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Any]:
    """`torch.autograd.grad`, which would import SymPy to compare shapes."""
    if _run_backward is None:
        return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return _run_backward(tuple(outputs), tuple(seeds), False, False, tuple(inputs), True, accumulate_grad=False)


@cache
def openmp_parallel() -> Any:
    """The C function that runs another on PyTorch's own threads, or None in a build without GNU OpenMP."""
    spawn = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if spawn:
        spawn.argtypes, spawn.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return spawn


# Without any one of the rest, no call is captured.

_missing_before = len(private.missing)
_dispatch_modes = private.optional("torch:_C._len_torch_dispatch_stack")
_any_autocast = private.optional("torch:_C._is_any_autocast_enabled")
_transforms_active = private.optional("torch:_C._are_functorch_transforms_active")
_saved_tensors_hooks = private.optional("torch:_C._autograd._top_saved_tensors_default_hooks")
below_autograd = private.optional("torch:_C._AutoDispatchBelowADInplaceOrView")
"""A context in which writing to a tensor is quicker, and counts as no change to it."""
is_batched_gradient = private.optional("torch:_C._functorch.is_legacy_batchedtensor")
tree_leaves = private.optional("torch.utils._pytree:tree_leaves")
tree_map_only = private.optional("torch.utils._pytree:tree_map_only")
for _path in (
    ":Tensor._version",
    ":Tensor._backward_hooks",
    ":ops.aten.add.Tensor._op",
    ".autograd.forward_ad:_current_level",
):
    private.optional("torch" + _path)
if torch.version.cuda:
    cuda_device = private.optional("torch:_C._cuda_getDevice")
    cuda_stream = private.optional("torch:_C._cuda_getCurrentRawStream")
CAN_CAPTURE = len(private.missing) == _missing_before


def operations_are_watched() -> bool:
    """Whether something watches or changes PyTorch's operations, as autocast or activation checkpointing does."""
    return bool(
        _dispatch_modes()
        or _any_autocast()
        or is_transformed()
        or _saved_tensors_hooks(True)
        or torch.is_anomaly_enabled()
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is under way, neither of which can see into a kernel."""
    return CAN_CAPTURE and (_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the checks that only `torch.func` transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks)


def version(x: Tensor) -> int:
    """How often a tensor has been changed in place."""
    return 0 if x.is_inference() else x._version


def unwrapped(operation: Any) -> Any:
    """The operation's C++ entry point, which starts sooner than its Python wrapper."""
    return operation._op


def arguments_of(operation: Any) -> list[Any]:
    """The operation's declared arguments, each with `name`, `type` and `is_out`."""
    return operation._schema.arguments
