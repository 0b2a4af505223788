"""Writes and compiles the Numba function for one update: one step of one group, for a tile of samples."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from numba import types

from snn.kernels.cache import c_function, generated_module
from snn.kernels.fused.passes import Buffer, Holds, Update, View
from snn.kernels.tracing.expression import spell

_STORES = {32: "simd.store(p{} + j, {})", 8: "simd.store_spikes(p{} + k, {})", 1: "simd.store_bits(p{} + (k >> 3), {})"}
_ROW = "simd.row_address(addresses + {0}, strides + {0}, {1})"
_AHEAD_ROWS = 4


def _is_tape(view: View | None) -> bool:
    return view is not None and view.buffer.holds is Holds.TAPE


def update_source(update: Update, cell_bits: Mapping[Buffer, int]) -> str:
    """Its views are the carry, the feeds, the table rows and the emits. Those not in `cell_bits` hold floats."""
    rule = update.rule
    reads = (*rule.carry, *rule.feeds, *rule.rows)
    views = range(len(reads) + len(rule.emits))
    # A constant that all cells share is loaded once, so a large group never reads the rest of its row.
    shared = [i for i, x in enumerate(reads) if x in rule.rows and not x.label.per_cell]
    known = {x: f"c{i}" if i in shared else f"simd.load(p{i} + j)" for i, x in enumerate(reads)}
    lines, names = spell((*rule.next_carry, *rule.emits), known, "numba")
    lines += [
        f"simd.store(p{i} + j, {names[new]})" for i, new in enumerate(rule.next_carry) if new is not rule.carry[i]
    ]
    for i, (node, view) in enumerate(zip(rule.emits, update.emits, strict=True), len(reads)):
        lines.append(_STORES[cell_bits.get(view.buffer, 32)].format(i, names[node]))
    # The tape is in main memory, so each sample prefetches the row that will be visited a few samples later. A tile's
    # steps follow each other there without a gap. Past the tile's last sample, that row is therefore in the next step
    # for a forward pass, and in the step before for a backward pass.
    taped = [(i, "earlier") for i, view in enumerate(update.feeds, len(rule.carry)) if _is_tape(view)]
    taped += [(i, "later") for i, view in enumerate(update.emits, len(reads)) if _is_tape(view)]
    lines += [f"simd.prefetch(q{i} + j)" for i, _ in taped]
    return "\n".join(
        [
            "from snn.kernels.cpu import simd",
            "def update(addresses, strides, samples, cells):",
            "    for b in range(samples):",
            f"        later = b + min({_AHEAD_ROWS}, samples)",
            "        earlier = later if later < samples else later - 2 * samples",
            *(f"        p{i} = {_ROW.format(8 * i, 'b')}" for i in views),
            *(f"        q{i} = {_ROW.format(8 * i, row)}" for i, row in taped),
            *(f"        c{i} = simd.load(p{i})" for i in shared),
            "        for k in range(0, cells, 16):",
            "            j = 4 * k",
            *(f"            {line}" for line in lines),
            "",
        ]
    )


@cache
def compile_update(source: str) -> Any:
    return c_function(generated_module(source).update, types.void(*[types.int64] * 4), Path(__file__).parent)
