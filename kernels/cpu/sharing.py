"""Lets threads that have no samples left do parts of the others' products. Who does a part changes no bit."""

from typing import Any

from snn.kernels.cpu import simd
from snn.kernels.cpu.lowlevel import inlined, internal
from snn.kernels.cpu.records import IDLE_THREADS, SLICES_FINISHED

OFFER_BYTES = 128
"""Each slice of the batch makes its offers on cache lines of its own."""
_FREE, _DONE, _PARTS, _TASK = range(0, 32, 8)  # an offer's words. Parts can be taken while the first is positive

_WORTH_SHARING = 1 << 19  # bytes of weights times rows: some 5 microseconds, well above a hand-over
_LONG, _SHORTEST = 1 << 23, 120  # a longer task is cut up in any case, into parts of at least this length
_PATIENCE = 1 << 19  # turns, or some 20 ms, after which an idle thread stops waiting for work


@inlined
def _wait(job: Any, turn: int) -> None:
    """Spins, but now and then lets another thread have the core."""
    simd.pause(turn)
    if turn % 256 == 255:
        simd.call(job.give_way, 0, 0, 0, 0)


@internal
def _take_parts(job: Any, offer: int) -> None:
    while True:
        part = simd.fetch_add(offer + _FREE, -1)
        if part <= 0:
            return
        simd.call(job.multiply, simd.watch(offer + _TASK), part, simd.watch(offer + _PARTS), 0)
        simd.fetch_add(offer + _DONE, 1)


@internal
def multiply(job: Any, offer: int, task: int, size: int, length: int) -> None:
    """Does a task that reads `size` bytes of weights, with any threads that are idle or become so.

    `length` is the number of rows or columns that parts would be cut from.
    """
    others = 0
    if size > _WORTH_SHARING:
        idle = simd.watch(job.address + IDLE_THREADS)
        others = min(idle, size // _WORTH_SHARING)
        pieces = min(size // _LONG, length // _SHORTEST)
        if pieces > others + 1:
            others = pieces // (idle + 1) * (idle + 1) - 1
    if others:
        simd.publish(offer + _DONE, 0)
        simd.publish(offer + _PARTS, others + 1)
        simd.publish(offer + _TASK, task)
        simd.publish(offer + _FREE, others)
    simd.call(job.multiply, task, 0, others + 1, 0)  # always the first part, whose weights stay in this core's cache
    if others:
        _take_parts(job, offer)
        turns = 0
        while simd.watch(offer + _DONE) < others:
            turns += 1
            _wait(job, turns)


@internal
def help_others(job: Any) -> None:
    simd.fetch_add(job.address + IDLE_THREADS, 1)
    turns = 0
    while simd.watch(job.address + SLICES_FINISHED) < job.slices and turns < _PATIENCE:
        turns += 1
        for offer in range(job.offers, job.offers + job.slices * OFFER_BYTES, OFFER_BYTES):
            if simd.watch(offer + _FREE) > 0:
                _take_parts(job, offer)
                turns = 0
        _wait(job, turns)
    simd.fetch_add(job.address + IDLE_THREADS, -1)
