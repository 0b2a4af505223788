"""Device functions for recurrent links: wait for other programs' values, and multiply them by a slice of weights.

Every step has its own row in a buffer, and rows start as all one bits, which no value has. A reader loads until it
sees none of those, so the data is its own signal and no barrier or fence is needed.

Products are (warps, samples, depth) @ (warps, depth, cells): each warp takes a share of the sources. Floats are
scaled by a power of two and split into two float16 parts, which carry 22 bits.
"""

import triton
import triton.language as tl


@triton.jit
def receive(
    row: tl.tensor, samples: tl.tensor, valid: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr, PROBE: tl.constexpr
) -> tl.tensor:
    """Sources `k` (warps, depth) of a tile of samples, once all have been written."""
    pitch: tl.constexpr = (WIDTH + 15) // 16 * 16
    kind: tl.constexpr = row.dtype.element_ty
    bits: tl.constexpr = tl.uint32 if kind == tl.float32 else tl.uint16
    unwritten: tl.constexpr = 0xFFFFFFFF if kind == tl.float32 else 0xFFFF
    if PROBE:
        kk = tl.arange(0, k.shape[0] * k.shape[1] // 16) * 16
        probe = row.to(tl.pointer_type(bits)) + tl.min(samples) + kk
        while tl.max(tl.load(probe, kk < pitch, 0, volatile=True)) == unwritten:
            pass
    address = row.to(tl.pointer_type(bits)) + samples[None, :, None] + k[:, None, :]
    inside = valid[None, :, None] & (k < pitch)[:, None, :]
    x = tl.load(address, inside, 0, volatile=True)
    while tl.max(x) == unwritten:
        x = tl.load(address, inside, 0, volatile=True)
    if pitch != WIDTH:
        x = tl.where((k < WIDTH)[:, None, :], x, 0).to(bits)
    return x.to(kind, bitcast=True)


@triton.jit
def sendable(x: tl.tensor) -> tl.tensor:
    """`x`, with any NaN made one that does not read as unwritten."""
    return tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def _halves(x: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`x = (high + low) * unit`, with the largest value along AXIS scaled to the top of float16's range."""
    exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, AXIS, keep_dims=True) >> 23
    exponent = tl.maximum(exponent, 16)
    scaled = x * ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def weights(
    weight: tl.tensor,
    k: tl.tensor,
    cells: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The split weights from sources `k` to `cells`. The stored matrix has padded columns, and is read transposed
    for the backward pass."""
    k, cells = k[:, :, None], cells[None, None, :]
    if BACKWARD:
        pitch: tl.constexpr = (WIDTH + 15) // 16 * 16
        w = tl.load(weight + cells.to(tl.int64) * pitch + k, (cells < SIZE) & (k < pitch), 0)
    else:
        pitch: tl.constexpr = (SIZE + 15) // 16 * 16  # type: ignore[no-redef]
        w = tl.load(weight + k.to(tl.int64) * pitch + cells, (k < WIDTH) & (cells < pitch), 0)
    return _halves(w, 1)


@triton.jit
def multiply(x: tl.tensor, high: tl.tensor, low: tl.tensor, unit: tl.tensor, BINARY: tl.constexpr) -> tl.tensor:
    """Each warp's share of `x @ weights`."""
    if BINARY:
        spikes = tl.where(x != 0, 1.0, 0.0).to(tl.float16)
        share = (tl.dot(spikes, high) + tl.dot(spikes, low)) * unit
    else:
        x_high, x_low, x_unit = _halves(x, 2)
        share = (tl.dot(x_high, high) + tl.dot(x_low, high, tl.dot(x_high, low))) * unit * x_unit
    return share


@triton.jit
def combine(shares: tl.tensor, TREE: tl.constexpr) -> tl.tensor:
    """The sum of the warps' shares."""
    if TREE:
        x = tl.permute(shares, (1, 2, 0))
        for _ in tl.static_range(4):
            if x.shape[2] > 1:
                a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
                x = a + b
        total = tl.reshape(x, (x.shape[0], x.shape[1]))
    else:
        total = tl.sum(shares, 0)
    return total
