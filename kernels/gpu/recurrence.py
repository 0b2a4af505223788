"""Device functions for the links inside a stage: waiting for other programs' values, and the three kinds of product.

Every step has its own row in a buffer, and rows start as all one bits, which no value has. A reader loads until it
sees none of those, so the data is its own signal and no barrier or fence is needed. Both the loads and the stores are
strong, in the terms of PTX's memory model.

Sources are laid out as (warps, samples, depth), so that each warp takes a share of them.
"""

import triton
import triton.language as tl

from snn.kernels.private.triton import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_STORE = "{ .reg .pred inside; setp.ne.b32 inside, $3, 0; @inside st.relaxed.gpu.global.b%d [$1], $2; mov.b32 $0, 0; }"
_STORE_16, _STORE_32 = tl.constexpr(_STORE % 16), tl.constexpr(_STORE % 32)


@triton.jit
def receive(row: tl.tensor, samples: tl.tensor, batch: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Sources `k` of a tile of samples, once all have been written."""
    pitch: tl.constexpr = (WIDTH + 15) // 16 * 16
    kind: tl.constexpr = row.dtype.element_ty
    bits: tl.constexpr = tl.uint32 if kind == tl.float32 else tl.uint16
    unwritten: tl.constexpr = 0xFFFFFFFF if kind == tl.float32 else 0xFFFF
    address = row.to(tl.pointer_type(bits)) + (samples * pitch)[None, :, None] + k[:, None, :]
    inside = (samples < batch)[None, :, None] & (k < pitch)[:, None, :]
    x = tl.load(address, inside, 0, volatile=True)
    while tl.max(x) == unwritten:
        x = tl.load(address, inside, 0, volatile=True)
    if pitch != WIDTH:
        x = tl.where((k < WIDTH)[:, None, :], x, 0).to(bits)
    return x.to(kind, bitcast=True)


@triton.jit
def send(address: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Stores floats that another program may be waiting for in `receive`.

    In PTX's memory model, a weak store that races with a load gives no promise about what the load sees. `tl.store`
    is always weak, and Triton's atomics do not exchange 16 bits, so the strong store is written as assembly.
    """
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)  # no NaN may read as unwritten
    if _INTERPRETED:
        tl.store(address, bits.to(tl.float32, bitcast=True), inside)
    else:
        half: tl.constexpr = address.dtype.element_ty != tl.float32
        # Only spikes are sent as bfloat16, which is the upper half of a float32.
        operands = (address.to(tl.int64), bits >> 16 if half else bits, inside.to(tl.int32))
        tl.inline_asm_elementwise(_STORE_16 if half else _STORE_32, "=r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def weights(weight: tl.tensor, k: tl.tensor, cells: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The weights from sources `k` to `cells`. Threads spread over a row first, then over neighbouring rows."""
    pitch: tl.constexpr = (SIZE + 15) // 16 * 16
    k, cells = k[:, None], cells[None, :]
    return tl.load(weight + k.to(tl.int64) * pitch + cells, (k < WIDTH) & (cells < pitch), 0)


@triton.jit
def _shares(rows: tl.tensor, SHARES: tl.constexpr) -> tl.tensor:
    """Sums the rows that lie SHARES apart, which one thread holds."""
    return tl.sum(tl.reshape(rows, (rows.shape[0] // SHARES, SHARES, rows.shape[1])), 0)[:, None, :]


@triton.jit
def plain_product(
    row: tl.tensor, w: tl.tuple, WIDTH: tl.constexpr, SHARES: tl.constexpr, PACK: tl.constexpr
) -> tl.tensor:
    """Shares of `row @ w` for one sample, which this program wrote.

    A load takes PACK neighbouring sources as one word. The matrix comes as blocks of rows: for each load, those of its
    words' first sources, then of their second, and so on.
    """
    bits: tl.constexpr = row.dtype.element_ty.primitive_bitwidth
    word: tl.constexpr = tl.uint64 if bits * PACK == 64 else tl.uint32 if bits * PACK == 32 else tl.uint16
    total = tl.zeros(w[0].shape, tl.float32)
    for i in tl.static_range(len(w) // PACK):
        k = tl.arange(i * total.shape[0], (i + 1) * total.shape[0])[:, None]
        words = tl.load(row.to(tl.pointer_type(word)) + k, k * PACK < WIDTH, 0)
        for j in tl.static_range(PACK):
            x = ((words >> j * bits).to(tl.uint32) << 32 - bits).to(tl.float32, bitcast=True)
            if WIDTH % PACK != 0:
                x = tl.where(k * PACK + j < WIDTH, x, 0.0)
            total = tl.fma(tl.broadcast_to(x, total.shape), w[i * PACK + j], total)
    return _shares(total, SHARES)


@triton.jit
def halves(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`x = (high + low) * unit` to 22 bits, in float16, with the largest value along AXIS at the top of its range."""
    exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, AXIS, keep_dims=True) >> 23
    exponent = tl.maximum(exponent, 16)
    scaled = x * ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def tile_product(x: tl.tensor, high: tl.tensor, low: tl.tensor, unit: tl.tensor, BINARY: tl.constexpr) -> tl.tensor:
    """Each warp's share of `x @ weights`, on tensor cores."""
    if BINARY:
        spikes = tl.where(x != 0, 1.0, 0.0).to(tl.float16)
        share = (tl.dot(spikes, high) + tl.dot(spikes, low)) * unit
    else:
        x_high, x_low, x_unit = halves(x, 2)
        share = (tl.dot(x_high, high) + tl.dot(x_low, high, tl.dot(x_high, low))) * unit * x_unit
    return share


@triton.jit
def event_product(
    x: tl.tensor, weight: tl.tensor, cells: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, PICKS: tl.constexpr
) -> tl.tensor:
    """Each warp's share of `x @ weight` for one sample's spikes. A warp fetches PICKS rows at once."""
    fired = (x != 0).to(tl.int32)
    seen = tl.cumsum(fired, 2)
    first = tl.arange(0, x.shape[0])[:, None] * x.shape[2]
    share = tl.zeros((x.shape[0], 1, cells.shape[0]), tl.float32)
    for done in range(0, tl.max(seen), PICKS):
        # Spike n, counting from 0, is as far along as the number of places that have seen at most n.
        place = tl.sum((seen <= done + tl.arange(0, PICKS)[None, :, None]).to(tl.int32), 2)
        k = tl.where(place < x.shape[2], first + place, WIDTH)
        share += _shares(weights(weight, tl.ravel(tl.trans(k)), cells, WIDTH, SIZE), x.shape[0])
    return share


@triton.jit
def combine(shares: tl.tensor) -> tl.tensor:
    """The sum of the warps' shares. Splitting makes it one pass through shared memory; `tl.sum` takes three."""
    x = tl.permute(shares, (1, 2, 0))
    for _ in tl.static_range(6):
        if x.shape[2] > 1:
            a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
            x = a + b
    return tl.reshape(x, (x.shape[0], x.shape[1]))
