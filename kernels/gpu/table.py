"""Launches that read their addresses and their step from a table on the device, and so can repeat as CUDA graphs.

A graph holds the table's address and the integers of its launches, and nothing else. Those integers are the key under
which it is kept, so it serves any chunk, any buffers and any weights that a later table names.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from snn.kernels.capture import cuda
from snn.kernels.capture.conditions import conditions
from snn.kernels.gpu.launch import Kernel

_LONGEST_GRAPH = 64  # windows. Replaying so many takes the device far longer than it takes Python to ask for it


class Launch(NamedTuple):
    """A call of `kernel(table, begin, *integers)`, where `begin` is a step, counted from the table's steps done."""

    kernel: Kernel
    programs: int
    integers: tuple[int, ...]

    def __call__(self, table: Tensor, begin: int) -> None:
        self.kernel(self.programs, table, begin, *self.integers)


class Table:
    """A list of int64: the steps that are done, the steps of the chunk, then whatever its launches add.

    It holds bare addresses, so their tensors must be kept until the launches have been made.
    """

    def __init__(self, steps: int, device: torch.device) -> None:
        self.entries, self.device = [0, steps], device

    def add(self, entries: Iterable[int | Tensor]) -> int:
        """Appends integers and the addresses of tensors. Returns the place of the first."""
        place = len(self.entries)
        self.entries += [x if isinstance(x, int) else x.data_ptr() for x in entries]
        return place

    def _on_host(self) -> Tensor:
        """Pinned, so that copying it does not wait for the device."""
        return torch.tensor(self.entries, dtype=torch.int64, device="cpu", pin_memory=self.device.type == "cuda")

    def on_device(self) -> Tensor:
        """A copy of the entries, made without waiting for the device.

        A CUDA graph that is captured around this call would repeat a copy from pinned memory, which holds something
        else by then. There each entry goes as the argument of a launch instead, which the graph keeps.
        """
        if not _is_being_captured(self.device):
            return self._on_host().to(self.device, non_blocking=True)
        table = torch.empty(len(self.entries), dtype=torch.int64, device=self.device)
        for place, entry in zip(table, self.entries, strict=True):
            place.fill_(entry)
        return table

    def repeat(self, launches: tuple[Launch, ...], window: int, windows: int) -> None:
        """Makes the launches for each of so many windows of steps, from graphs where a capture is allowed."""
        if (valid_under := _capture_conditions(self.device)) is None:
            _launch_windows(launches, self.on_device(), window, windows)
        else:
            _graphs(launches, window, len(self.entries), self.device, valid_under).run(self._on_host(), windows)


@triton.jit
def span(table: tl.tensor, begin: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The steps `[begin, end)` of a launch, counted in the pass's direction, and the steps of the chunk."""
    first, steps = begin + tl.load(table).to(tl.int32), tl.load(table + 1).to(tl.int32)
    return first, tl.minimum(first + length, steps), steps


@triton.jit
def address(entry: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """An entry of a table, as a pointer."""
    return tl.load(entry).to(tl.pointer_type(ELEMENT))


@triton.jit
def _advance(table: tl.tensor, steps: tl.tensor) -> None:
    tl.store(table, tl.load(table) + steps)


_ADVANCE = Kernel(_advance, {}, num_warps=1)


def _is_being_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _capture_conditions(device: torch.device) -> Hashable | None:
    return conditions(device) if device.type == "cuda" else None


def _launch_windows(launches: Sequence[Launch], table: Tensor, window: int, windows: int) -> None:
    for begin in range(0, windows * window, window):
        for launch in launches:
            launch(table, begin)
    _ADVANCE(1, table, windows * window)


class _Graphs:
    """A table that is kept, and graphs of 2, 4, 8 and more windows on it. All its work goes to one stream, in order."""

    def __init__(self, launches: tuple[Launch, ...], window: int, entries: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._table = torch.empty(entries, dtype=torch.int64, device=device)
        self._launch = partial(_launch_windows, launches, self._table, window)
        self._replays: dict[int, Callable[[], None]] = {}
        self._lock = threading.Lock()

    def run(self, entries: Tensor, windows: int) -> None:
        with self._lock:
            self._table.copy_(entries, non_blocking=True)
            while windows:
                count = min(1 << windows.bit_length() - 1, _LONGEST_GRAPH) if self._replays else 1
                if count in self._replays:
                    self._replays[count]()
                elif count == 1:  # the first window is launched plainly, since a capture must not compile kernels
                    self._launch(1)
                    self._replays[1] = partial(self._launch, 1)
                else:
                    with torch.inference_mode(False), torch.no_grad():
                        self._replays[count] = cuda.capture(partial(self._launch, count), self._table.device)
                windows -= count


@lru_cache(maxsize=64)
def _graphs(launches: tuple[Launch, ...], window: int, entries: int, device: torch.device, _: Hashable) -> _Graphs:
    """The last argument is from `conditions`, which names the stream."""
    return _Graphs(launches, window, entries, device)
