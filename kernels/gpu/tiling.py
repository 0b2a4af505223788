"""How a stage's samples and cells are shared among programs. It depends on widths only, never on the batch size."""

from dataclasses import dataclass

import triton

from snn.kernels.engine import padded
from snn.kernels.schedule import Pass, Stage

MODE = {"warps": None, "cells": None, "probe": False, "tree": True, "stages": 8, "ff": 128, "ffw": 32}

_RESIDENT_WEIGHTS = 32768  # 128 KB: half of a multiprocessor's registers


@dataclass(frozen=True)
class Tiling:
    samples: int
    cells: int
    warps: int
    resident: bool = True
    """Whether a program keeps its weights in registers for the whole run, rather than reading them every step."""

    def depth(self, sources: int) -> int:
        """The sources that one warp multiplies at once."""
        share = max(triton.next_power_of_2(sources) // self.warps, 16)
        return share if self.resident else min(share, 64)


def tile(work: Pass, stage: Stage) -> Tiling:
    widths = [
        work.widths[buffer]
        for buffer in work.widths
        if buffer.kind == "carry" and any(u.group == buffer.name for u in stage.updates)
    ]
    fan_in = max(
        sum(triton.next_power_of_2(max(work.widths[p.source.buffer], 64)) for p in update.products)
        for update in stage.updates
    )
    if not fan_in:
        # One cell a thread: a step waits on memory, so what counts is having many threads.
        cells = min(triton.next_power_of_2(padded(max(widths))), MODE["ff"])
        samples = max(32 // cells, 1)
        return Tiling(samples, cells, max(samples * cells // MODE["ffw"], 1))
    cells = MODE["cells"] or (16 if sum(widths) <= 512 else 32)
    return Tiling(16, cells, MODE["warps"] or (4 if fan_in <= 256 else 8), fan_in * cells <= _RESIDENT_WEIGHTS)
