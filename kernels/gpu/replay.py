"""Replays a repeated scan as a CUDA graph. A small scan takes less time on the GPU than Python needs to launch it.

A recording works on its own copies of the tensors and hands out copies of the results, so callers share nothing.
"""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn.kernels.fused import FusedScan, Key
from snn.kernels.schedule import Schedule

_KEPT = 3  # recordings for each program: training, its short last batch, and validation
_WARM_CALLS = 2  # so that everything is compiled, and shapes that seldom recur are not recorded

_lock = threading.RLock()


@cache
def _largest(device: torch.device) -> int:
    """A recording holds on to its buffers. Past this size, launching is a small part of the time anyway."""
    return min(512 << 20, torch.cuda.get_device_properties(device).total_memory // 64)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Recording:
    """`function(tensors)` as a graph."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor | None]], tensors: list[Tensor]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(_side_stream(tensors[0].device)):
            torch.cuda.current_blas_handle()  # its workspace must not be made during the capture
            with torch.cuda.stream(torch.cuda.default_stream(tensors[0].device)):
                self.arguments = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
            collecting = gc.isenabled()
            gc.disable()  # freeing another graph would spoil this capture
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.results = [None if x is None else x.contiguous() for x in function(self.arguments)]
            finally:
                if collecting:
                    gc.enable()
                self.graph.capture_end()
        self._present = [x for x in self.results if x is not None]
        self._floats = [i for i, x in enumerate(tensors) if x.dtype == torch.float32]
        self._others = [i for i, x in enumerate(tensors) if x.dtype != torch.float32]

    def __call__(self, tensors: list[Tensor]) -> list[Any]:
        torch._foreach_copy_([self.arguments[i] for i in self._floats], [tensors[i] for i in self._floats])
        for i in self._others:
            self.arguments[i].copy_(tensors[i])
        self.graph.replay()
        copies = iter(torch._foreach_mul(self._present, 1.0) if self._present else ())
        return [None if x is None else next(copies) for x in self.results]


class _Slot:
    """One kind of call, recorded. Its tape is that of the latest forward replay."""

    scan: FusedScan

    def __init__(self, model: FusedScan, keep: bool) -> None:
        def run(tensors: list[Tensor]) -> list[Tensor]:
            self.scan = model.like(dict(zip(model.given, tensors, strict=True)))
            return self.scan.forward(keep)

        self.forward = _Recording(run, list(model.given.values()))
        self.tape = [chunk.buffers for chunk in self.scan.chunks]
        self.scan.schedule = None  # type: ignore[assignment]  # the schedule owns this slot, and must be free to die
        self.backward: dict[tuple[Key, ...], _Recording | None] = {}
        self.turn = 0

    def record_backward(self, schedule: Schedule, cotangents: Mapping[Key, Tensor]) -> _Recording:
        self.scan.schedule = schedule
        for chunk, buffers in zip(self.scan.chunks, self.tape, strict=True):
            chunk.buffers = dict(buffers or {})
        try:
            return _Recording(
                lambda xs: self.scan.backward(dict(zip(cotangents, xs, strict=True))), [*cotangents.values()]
            )
        finally:
            self.scan.schedule = None  # type: ignore[assignment]


_calls: WeakKeyDictionary[Schedule, tuple[OrderedDict[Any, int], OrderedDict[Any, _Slot]]] = WeakKeyDictionary()


class ReplayedScan(FusedScan):
    _slot: _Slot | None = None

    def _find_slot(self, keep: bool) -> _Slot | None:
        device = self.engine.device
        if (
            self.steps * self.step_bytes() > min(_largest(device), self.budget)
            or torch.cuda.is_current_stream_capturing()
        ):
            return None
        if self.chunk_steps(keep) < self.steps or torch.cuda.current_device() != device.index:
            return None
        for key, x in self.given.items():
            if not isinstance(x, Tensor):
                self.given[key] = x.read(0, self.steps, device)
        forms = tuple((key, x.shape, x.dtype) for key, x in self.given.items())
        kind = forms, tuple(self.wanted), device, torch._C._cuda_getCurrentRawStream(device.index)
        counts, slots = _calls.setdefault(self.schedule, (OrderedDict(), OrderedDict()))
        if kind not in slots:
            counts[kind] = counts.get(kind, 0) + 1
            if len(counts) > 2 * _KEPT:
                counts.popitem(last=False)
            if counts[kind] <= _WARM_CALLS:
                return None
            if len(slots) == _KEPT:
                slots.popitem(last=False)
            del counts[kind]
            slots[kind] = _Slot(self, keep)
        slots.move_to_end(kind)
        return slots[kind]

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
                if slot.turn == self._turn and kind in slot.backward and not torch.cuda.is_current_stream_capturing():
                    recording = slot.backward[kind] = slot.backward[kind] or slot.record_backward(
                        self.schedule, cotangents
                    )
                    return recording(list(cotangents.values()))
                slot.backward.setdefault(kind, None)
            # A later call has taken the tape, or this backward pass may still have kernels to compile.
            self._slot = None
            super().forward(keep=True)
        return super().backward(cotangents)
