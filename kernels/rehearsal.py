"""Watches a function that we did not write, to learn whether a recording of it would repeat it faithfully."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from snn.kernels.cpu.record import storage, tensors_in
from snn.kernels.trace import Interceptor

T = TypeVar("T")

aten = torch.ops.aten
_IN_PYTHON = "reads a tensor's value in Python"
_READS = frozenset({"__array__", "__dlpack__", "__format__", "__repr__", "numpy", "tolist"})
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "new_tensor"})
_INDEXING = frozenset({aten.index.Tensor, aten.index_put.default, aten.index_put_.default})


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an operation changes. Normalisations do not declare their running statistics."""
    declared = func._schema.arguments
    given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
    names = [a.name for a in declared if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")]
    return tensors_in([given.get(name) for name in names])


class Rehearsal(Interceptor):
    """One run of a function on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None
        """The first thing that cannot be repeated."""
        self.size = 0
        """How many bytes the function made."""
        self._made: set[int] = set()
        self._literals: dict[int, Tensor] = {}
        self._outside: list[Tensor] = []
        """What the function used and did not make. Holding it keeps a CUDA graph's addresses valid."""
        self._changed: list[Tensor] = []

    def run(self, function: Callable[[], T]) -> T:
        with _Methods(self), self:
            return function()

    def note(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, the random generators and all memory that the function shares with its caller are as before."""
        saved = [x.clone() for x in self._changed]
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield
        for x, before in zip(self._changed, saved, strict=True):
            x.data.copy_(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        inputs, outs = tensors_in(args, kwargs), tensors_in(out)
        if any(x.layout != torch.strided for x in (*inputs, *outs)):
            self.note(f"{func} uses a sparse tensor")
        if self.obstacle:
            return out
        if func is aten.lift_fresh.default:
            self._literals[storage(out)] = out
        written, used = _written(func, args, kwargs), {*map(storage, inputs)}
        self._outside += [x.detach() for x in inputs if storage(x) not in self._made]
        self._changed += [x.detach() for x in written if storage(x) not in self._made]
        fresh = [x for x in outs if storage(x) not in used]
        self._made.update(map(storage, fresh))
        self.size += sum(x.nbytes for x in fresh)
        if any(storage(x) in self._literals for x in written):
            self.note(f"{func} changes a tensor that was made from Python or NumPy numbers")
        if reason := self._fault(func, args, kwargs, [*inputs, *outs]):
            self.note(f"{func} {reason}")
        return out

    def _fault(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> str | None:
        if torch.Tag.data_dependent_output in func.tags:
            return _IN_PYTHON
        if func in _INDEXING:
            if any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1])):
                return "selects by a mask"
        elif torch.Tag.dynamic_output_shape in func.tags:
            return "has a shape that depends on values"
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            return "draws from a generator of its own"
        if func is aten.lift_fresh.default and not args[0].is_cpu:
            return "sends numbers to the GPU"
        copied = func in (aten._to_copy.default, aten.copy_.default)
        if any(x.device != self.device and (copied or storage(x) not in self._literals) for x in tensors):
            return f"uses a tensor that is not on {self.device}"
        return None


def cannot_repeat(reason: str) -> None:
    """Tells a rehearsal, if one is running, of something that it cannot see."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Rehearsal):
            mode.note(reason)


class _Methods(TorchFunctionMode):
    """Sees the calls that are no operation."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self.rehearsal = rehearsal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        listed = name in _CONSTRUCTORS and tensors_in([x for x in args if not isinstance(x, Tensor)])
        if name in _READS or listed:
            self.rehearsal.note(f"{name}() {_IN_PYTHON}")
        elif name == "data_ptr" and args[0].is_cpu:
            self.rehearsal.note("data_ptr() hands memory to other code")
        elif name == "backward":
            self.rehearsal.note("backward() sets .grad")
        return func(*args, **(kwargs or {}))
