"""Replays a small scan that keeps recurring, which would otherwise spend most of its time in Python.

A recording works on its own copies of the tensors and hands out copies of the results, so callers share nothing.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor

from snn.kernels.engine import Engine
from snn.kernels.fused import FusedScan, Key
from snn.kernels.schedule import Schedule

_KEPT = 3  # recordings for each program: training, its short last batch, and validation
_WARM_CALLS = 2  # so that everything is compiled, and shapes that seldom recur are not recorded

_lock = threading.RLock()


class _Recording:
    """`function(tensors)`, recorded."""

    def __init__(
        self, engine: Engine, function: Callable[[list[Tensor]], Sequence[Tensor | None]], tensors: list[Tensor]
    ) -> None:
        def run() -> None:
            self._results = [None if x is None else x.contiguous() for x in function(self._arguments)]

        with torch.inference_mode(False), torch.no_grad():
            self._arguments = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
            self._replay = engine.record(run)
        self._present = [x for x in self._results if x is not None]
        self._floats = [i for i, x in enumerate(tensors) if x.dtype == torch.float32]
        self._others = [i for i, x in enumerate(tensors) if x.dtype != torch.float32]

    def __call__(self, tensors: list[Tensor]) -> list[Any]:
        torch._foreach_copy_([self._arguments[i] for i in self._floats], [tensors[i] for i in self._floats])
        for i in self._others:
            self._arguments[i].copy_(tensors[i])
        self._replay()
        if not self._present or self._present[0].is_cpu:
            return [None if x is None else x.clone() for x in self._results]
        copies = iter(torch._foreach_mul(self._present, 1.0))  # one launch for all
        return [None if x is None else next(copies) for x in self._results]


class _Slot:
    """One kind of call, recorded. Its tape is that of the latest forward replay."""

    def __init__(self, model: FusedScan, keep: bool) -> None:
        def run(tensors: list[Tensor]) -> list[Tensor]:
            self.scan = model.like(dict(zip(model.given, tensors, strict=True)))
            return self.scan.forward(keep)

        self.forward = _Recording(model.engine, run, list(model.given.values()))
        self.tape = [chunk.buffers for chunk in self.scan.chunks]
        self.scan.schedule = proxy(model.schedule)  # the schedule owns this slot, and must be free to die
        self.backward: dict[tuple[Key, ...], _Recording | None] = {}
        self.turn = 0

    def record_backward(self, cotangents: Mapping[Key, Tensor]) -> _Recording:
        def run(tensors: list[Tensor]) -> list[Tensor | None]:
            return self.scan.backward(dict(zip(cotangents, tensors, strict=True)))

        for chunk, buffers in zip(self.scan.chunks, self.tape, strict=True):
            chunk.buffers = dict(buffers or {})
        self.scan.engine = self.scan.engine.renewed()  # whatever it needs, this recording must make itself
        return _Recording(self.scan.engine, run, list(cotangents.values()))


_calls: WeakKeyDictionary[Schedule, tuple[OrderedDict[Any, int], OrderedDict[Any, _Slot]]] = WeakKeyDictionary()


class ReplayedScan(FusedScan):
    _slot: _Slot | None = None

    def _find_slot(self, keep: bool) -> _Slot | None:
        engine = self.engine
        size = self.steps * self.step_bytes() + sum(x.nbytes for x in self.given.values() if isinstance(x, Tensor))
        context = engine.replay_context(size)
        if context is None or self.chunk_steps(keep) < self.steps:
            return None
        for key, x in self.given.items():
            if not isinstance(x, Tensor):
                self.given[key] = self.read(key[1], 0, self.steps)
        kind = type(engine), context, self.wanted, *((key, x.shape, x.dtype) for key, x in self.given.items())
        if self.schedule not in _calls:
            _calls[self.schedule] = OrderedDict(), OrderedDict()
        counts, slots = _calls[self.schedule]
        if (slot := slots.pop(kind, None)) is None:
            counts[kind] = counts.pop(kind, 0) + 1
            if len(counts) > 2 * _KEPT:
                counts.popitem(last=False)
            if counts[kind] <= _WARM_CALLS:
                return None
            if len(slots) == _KEPT:
                slots.popitem(last=False)
            del counts[kind]
            slot = _Slot(self, keep)
        slots[kind], self._context = slot, context
        return slot

    def forward(self, keep: bool) -> list[Tensor]:
        with _lock:
            if slot := self._find_slot(keep):
                slot.turn += 1
                self._slot, self._turn = slot, slot.turn
                return slot.forward(list(self.given.values()))
        return super().forward(keep)

    def backward(self, cotangents: Mapping[Key, Tensor]) -> list[Tensor | None]:
        if slot := self._slot:
            with _lock:
                kind = tuple(cotangents)
                if slot.turn == self._turn and kind in slot.backward and self.engine.replay_context(0) == self._context:
                    recording = slot.backward[kind] = slot.backward[kind] or slot.record_backward(cotangents)
                    return recording(list(cotangents.values()))
                slot.backward.setdefault(kind, None)
            # A later call has taken the tape, or this backward pass may still have kernels to compile.
            self._slot = None
            super().forward(keep=True)
        return super().backward(cotangents)
