"""Watches a function that we did not write, to learn whether a recording of it would repeat it faithfully."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from snn.kernels.cpu.record import storage, tensors_in
from snn.kernels.trace import Interceptor

T = TypeVar("T")

aten = torch.ops.aten
_READS = ("__array__", "__dlpack__", "__format__", "__repr__", "numpy", "tolist")
_METHODS = dict.fromkeys(_READS, "reads a tensor's value in Python") | {"backward": "sets .grad"}


class Rehearsal(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        """The first thing that cannot be repeated."""
        self._sizes: dict[int, int] = {}
        self._literals: dict[int, Tensor] = {}

    @property
    def size(self) -> int:
        """About how many bytes were worked on."""
        return sum(self._sizes.values())

    def run(self, function: Callable[[], T]) -> T:
        with _Methods(self), self:
            return function()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        tensors = tensors_in(args, kwargs, out)
        if any(x.layout != torch.strided for x in tensors):
            self.obstacle = self.obstacle or f"{func} uses a sparse tensor"
        elif not self.obstacle:
            self._sizes |= {storage(x): x.untyped_storage().nbytes() for x in tensors}
            if reason := self._fault(func, args, kwargs, tensors):
                self.obstacle = f"{func} {reason}"
        return out

    def _fault(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> str | None:
        if torch.Tag.data_dependent_output in func.tags:
            return "reads a tensor's value in Python"
        if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            if any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1])):
                return "selects by a mask"
        elif torch.Tag.dynamic_output_shape in func.tags:
            return "has a shape that depends on values"
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            return "draws from a generator of its own"
        if func is aten.lift_fresh.default:
            self._literals[storage(args[0])] = args[0]
            return None if args[0].is_cpu else "sends numbers to the GPU"
        if func._schema.is_mutable and any(storage(x) in self._literals for x in tensors_in(args[:1])):
            return "changes a tensor that was made from Python or NumPy numbers"
        copies = func in (aten._to_copy.default, aten.copy_.default)
        if len({x.device for x in tensors if copies or x.dim()}) > 1:
            return "moves data between devices"
        return None


class _Methods(TorchFunctionMode):
    """Sees the methods that are no operation."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        reason = "hands memory to other code" if name == "data_ptr" and args[0].is_cpu else _METHODS.get(name)
        if reason and not self.rehearsal.obstacle:
            self.rehearsal.obstacle = f"Tensor.{name} {reason}"
        return func(*args, **(kwargs or {}))
