"""The CPU's counterpart of a CUDA graph: what a call did to its tensors, without the Python that chose to do it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from snn.kernels.trace import Interceptor

aten = torch.ops.aten
_COPIES = frozenset({aten.zero_.default, aten.copy_.default, aten._to_copy.default, aten.clone.default})
_SMALL = 1 << 14


def _again(func: Any, args: Any, kwargs: Any, out: Tensor | list[Tensor]) -> None:
    result = func(*args, **kwargs)
    for kept, new in [(out, result)] if isinstance(out, Tensor) else zip(out, result, strict=True):
        kept.copy_(new)


class _Recorder(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.actions: list[Callable[[], Any]] = []
        self.held: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if func in _COPIES and out.numel() < _SMALL:  # NumPy starts a small copy several times sooner
            source = 0 if func is aten.zero_.default else args[func is aten.copy_.default].detach().numpy()
            self.actions.append(partial(out.detach().numpy().__setitem__, ..., source))
        elif func._schema.is_mutable:
            self.actions.append(partial(func._op, *args, **kwargs))
        elif not func.is_view and "empty" not in func.__name__:
            self.actions.append(partial(_again, func._op, args, kwargs, out))
        return out


def perform(action: Callable[[], None], uses: Any) -> None:
    """Do work that PyTorch cannot see. A recording repeats it, and so keeps alive the memory that it `uses`."""
    action()
    if isinstance(recorder := _get_current_dispatch_mode(), _Recorder):
        recorder.actions.append(action)
        recorder.held.append(uses)


def record(function: Callable[[], None]) -> Callable[[], None]:
    with _Recorder() as recorder:
        function()

    def replay() -> None:
        for action in recorder.actions:
            action()

    return replay
