"""A thread's own memory for one product: the call that describes it, the addresses of its rows, and room to work."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, njit

from snn.kernels.cpu import sharing, simd
from snn.kernels.cpu.lowlevel import VECTOR, inlined
from snn.kernels.cpu.products import TASK
from snn.kernels.cpu.records import CALL, JOB

_CALL_BYTES = CALL.itemsize


class Needed(NamedTuple):
    """What a routine needs of the workspace, beyond the addresses of its rows."""

    rows: int = 0
    """The length of the lists that have an entry for each row."""
    events: int = 0
    """The length of the lists that have an entry for each event, which is a source that is not zero."""
    room_bytes: int = 0


class Lists(NamedTuple):
    """The lists of the workspace. A routine may overwrite them all."""

    targets: Any
    """The address of each row to write. For a weight's gradient, that of each row of the drive's gradient."""
    sources: Any
    """The address of each row to read."""
    ends: Any
    spare: Any
    index: Any
    terms: Any
    firsts: Any
    """It shares its memory with `value` and `sorted_value`."""
    value: Any
    sorted_value: Any
    task: Any
    job: Any
    room: int
    """The address of `Needed.room_bytes`, which share their memory with the lists of events."""


def workspace_bytes(block: int, views: int, needed: Needed) -> int:
    """For the machine's table of addresses, then the call, then the `Lists`."""
    size = 8 * (block + 1) * views + _CALL_BYTES + 32 * needed.rows + max(24 * needed.events, needed.room_bytes)
    return (size // VECTOR + 4) * VECTOR


@njit(inline="always")
def lists_at(call_address: int, job: Any) -> Lists:
    by_row = carray(simd.pointer(call_address + _CALL_BYTES), (4, job.most_rows), np.int64)
    end = (call_address + _CALL_BYTES + 32 * job.most_rows + VECTOR - 1) // VECTOR * VECTOR
    task, room = carray(simd.pointer(end), 1, TASK), end + 2 * VECTOR
    integers = carray(simd.pointer(room), (3, job.most_events), np.int64)
    floats = carray(simd.pointer(room + 16 * job.most_events), (2, job.most_events), np.float32)
    targets, sources, ends, spare = by_row[0], by_row[1], by_row[2], by_row[3]
    index, terms, firsts = integers[0], integers[1], integers[2]
    return Lists(targets, sources, ends, spare, index, terms, firsts, floats[0], floats[1], task, job, room)


@njit(inline="always")
def open_call(address: int) -> tuple[Any, Lists]:
    """The `Call` that a routine was given by address, and its lists."""
    call = carray(simd.pointer(address), 1, CALL)[0]
    return call, lists_at(address, carray(simd.pointer(call.job), 1, JOB)[0])


@inlined
def list_later_rows(call: Any, r: int, row: int, spread: int, out: Any) -> None:
    """Lists the addresses of `row` and of its next `spread` steps. It is row `r` of a drive or of its gradient."""
    place = (call.step + r // call.samples) % call.ring if call.ring else -1 - spread
    for later in range(spread + 1):
        out[later] = row
        row, place = row + call.time_stride, place + 1
        if place == call.ring:
            row, place = row - call.ring * call.time_stride, 0


@inlined
def submit(call: Any, lists: Lists, targets: Any, count: int, a: int, terms: int) -> None:
    """Runs the workspace's `Task`, with any idle threads. It writes `count` rows, and adds `terms` rows in all."""
    task = lists.task[0]
    task.targets, task.rows, task.a = targets.ctypes.data, count, a
    sharing.multiply(lists.job, call.offer, lists.task.ctypes.data, terms * task.width, max(count, task.width // 4))
