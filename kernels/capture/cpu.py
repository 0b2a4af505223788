"""The CPU's counterpart of a CUDA graph: a list of operations, each bound to its memory."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from snn.kernels import native
from snn.kernels.private import pytorch

aten = torch.ops.aten
_LARGEST = 128 << 20  # past this, Python is a small part of the time, and a capture would hold much memory
_FILLS = {aten.zero_.default: 0, aten.zeros_like.default: 0, aten.ones_like.default: 1}
_COPIES = frozenset({aten.copy_.default, aten._to_copy.default, aten.clone.default})
_ARITHMETIC = frozenset({aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor})
# Besides elementwise ones, these may be given their result's memory. Some others misuse it, such as the losses.
_WRITING = frozenset({aten.addmm, aten.sum, aten.stack, aten.nll_loss_forward, aten.nll_loss_backward})
# These start twice as fast from their function in `torch`.
_BOUND = _ARITHMETIC | {aten.mm.default, aten._log_softmax.default, aten._log_softmax_backward_data.default}
_NUMPY_TYPES = frozenset({torch.float32, torch.bool})
_SMALL = 1 << 16  # elements. PyTorch's threads copy more than this sooner than NumPy's one does


def conditions(size: int) -> Hashable | None:
    return torch.get_num_threads() if size <= _LARGEST else None


def copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else x.clone() for x in tensors]


def _tensors_in(*values: Any) -> list[Tensor]:
    return [x for x in pytorch.tree_leaves(values) if isinstance(x, Tensor)]


def storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


@cache
def _writing(func: Any) -> tuple[Any, list[str]]:
    """The overload that writes its results to given tensors, if there is a safe one, and their keywords."""
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _WRITING:
        return None, []
    wanted = [(a.name, str(a.type)) for a in pytorch.arguments_of(func)]
    for name in func.overloadpacket.overloads():
        other = getattr(func.overloadpacket, name)
        outs = [a.name for a in pytorch.arguments_of(other) if a.is_out]
        if outs and [(a.name, str(a.type)) for a in pytorch.arguments_of(other) if not a.is_out] == wanted:
            return other, outs
    return None, []


def _again(func: Any, args: Any, kwargs: Any, outs: list[Tensor]) -> None:
    result = func(*args, **kwargs)
    for kept, new in zip(outs, [result] if isinstance(result, Tensor) else _tensors_in(result), strict=True):
        kept.copy_(new)


def _action(func: Any, args: Any, kwargs: Any, out: Any) -> Callable[[], Any] | None:
    """What repeats an operation, or None if it only made a view or found memory."""
    if func.namespace == "profiler":  # an optimiser's step announces itself there, which is no work on tensors
        return None
    inputs, outs = _tensors_in(args, kwargs), _tensors_in(out)
    small = len(outs) == 1 and outs[0].numel() < _SMALL and {x.dtype for x in (*inputs, *outs)} <= _NUMPY_TYPES
    if small and func is aten.zero_.default and out.is_contiguous():
        return partial(out.view(-1).view(torch.uint8).numpy().fill, 0)
    if small and (func in _FILLS or func in _COPIES):  # NumPy starts these several times sooner
        source = _FILLS[func] if func in _FILLS else inputs[-1].numpy()
        return partial(out.numpy().__setitem__, ..., source)
    if "empty" in func.__name__ or torch.Tag.inplace_view in func.tags:
        return None
    if {*map(storage, outs)} <= {*map(storage, inputs)}:
        return (
            partial(pytorch.unwrapped(func), *args, **kwargs) if pytorch.changes_arguments(func) or not outs else None
        )
    if func in _ARITHMETIC and not isinstance(args[1], Tensor) and args[0].dtype == out.dtype == torch.float32:
        args = args[0], out.new_full((), args[1])  # PyTorch would convert the number at every call
    if func in _BOUND:
        return partial(getattr(torch, func.overloadpacket.__name__), *args, **kwargs, out=out)
    writing, names = _writing(func)
    if writing and len(names) == len(outs) and not isinstance(out, list):
        return partial(pytorch.unwrapped(writing), *args, **kwargs, **dict(zip(names, outs, strict=True)))
    return partial(_again, pytorch.unwrapped(func), args, kwargs, outs)


class _Listener(pytorch.Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Callable[[], Any]] = []
        self.held: list[Any] = []
        self.touched: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        self.touched.update(map(storage, _tensors_in(args, kwargs)))
        # Aliases keep the shapes that the tensors have now, and no autograd graph.
        if action := _action(func, *pytorch.tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, out))):
            self.actions.append(action)
        return out

    def native_work(self, action: Callable[[], None], uses: Any) -> None:
        self.actions.append(action)
        self.held.append(uses)


def capture(function: Callable[[], None]) -> tuple[Callable[[], None], set[int]]:
    """Runs `function`. Returns what repeats it on the same memory, and the storages that PyTorch's operations read."""
    listener = _Listener()
    token = native.listener.set(listener.native_work)
    try:
        with listener:
            function()
    finally:
        native.listener.reset(token)

    def repeat() -> None:
        for action in listener.actions:
            action()

    return repeat, listener.touched
