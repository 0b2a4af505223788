"""JAX: `lax.scan` over time, with the loss and its gradient jitted whole, in full float32."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.layers.workloads import Delayed
from benchmarks.runner import Outcome, Runner
from benchmarks.systems import fourier
from benchmarks.workloads import DERIVATIVES, SLOPE, Adaptive, Balanced, Cell, Lif, Ping, Workload

jax.config.update("jax_default_matmul_precision", "highest")
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(Path(tempfile.gettempdir()) / "snnfuse-bench-jax"))

Weights = dict[str, Array]


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _spike(u: Array, slope: float, surrogate: str = Lif.surrogate) -> Array:
    return (u >= 0).astype(u.dtype)


@_spike.defjvp
def _spike_jvp(slope: float, surrogate: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _spike(primals[0], slope, surrogate), tangents[0] * DERIVATIVES[surrogate](primals[0], slope)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def _conductance(cell: Cell, dt: float, v: Array, held: Array, ge: Array, gi: Array | float) -> tuple[Array, ...]:
    total = cell.leak + (ge + gi)
    target = (cell.leak * cell.rest + gi * cell.inhibitory_reversal) / total
    change = (target - v) * (1 - jnp.exp(total * (-dt / cell.capacitance)))
    if cell.damping != 1:
        change = jax.lax.stop_gradient(change) + (change - jax.lax.stop_gradient(change)) / cell.damping
    u = jnp.maximum(v + change, cell.floor)
    free = held == 0
    fired = free & (u >= cell.threshold)
    s = _spike(u - cell.threshold, SLOPE) * free
    return s, jnp.where(fired | ~free, cell.rest, u), jnp.where(fired, cell.held_steps, jnp.maximum(held - 1, 0))


def _layer(workload: Lif, scan: Callable, weights: Weights, i: int, drives: Array) -> Array:
    """The spikes of every step or, for the last layer, their sum."""
    adaptive, last = isinstance(workload, Adaptive), i == len(workload.sizes) - 1
    v_decay = jnp.exp(-workload.dt_ms / weights[f"tau_mem{i}"]) if adaptive else workload.decay
    a_decay = jnp.exp(-workload.dt_ms / weights[f"tau_adapt{i}"]) if adaptive else 0.0

    def step(state: tuple, drive: Array) -> tuple:
        s, v, a, count = state
        u = v_decay * v + (drive + s @ weights[f"rec{i}"] if workload.recurrent else drive)
        excess = u - (1 + a_decay * a if adaptive else 1)
        s = _spike(excess, SLOPE, workload.surrogate)
        a = a_decay * a + Adaptive.increment * s if adaptive else None
        state = s if workload.recurrent else None, jnp.where(excess >= 0, 0.0, u), a, count + s if last else None
        return state, None if last else s

    zero = jnp.zeros_like(drives[0])
    state, spikes = scan(
        step, tuple(zero if used else None for used in (workload.recurrent, 1, adaptive, last)), drives
    )
    return state[-1] if last else spikes


def _layered_loss(workload: Lif, scan: Callable, weights: Weights, x: Array, labels: Array) -> Array:
    for i in range(len(workload.sizes)):
        x = _layer(workload, scan, weights, i, x @ weights[f"in{i}"])
    return _cross_entropy(x @ weights["out"] / workload.seconds, labels)


def _by_convolution(workload: Delayed, x: Array, kernel: Array) -> Array:
    padding = [(workload.longest, 0)]
    return jax.lax.conv_general_dilated(x, kernel[::-1], (1,), padding, dimension_numbers=("WNC", "WIO", "WNC"))


def _by_fft(workload: Delayed, x: Array, kernel: Array) -> Array:
    length = fourier.length(workload)
    return jnp.fft.irfft(jnp.fft.rfft(x, length, 0) @ jnp.fft.rfft(kernel, length, 0), length, 0)[: len(x)]


def _by_matrices(workload: Delayed, x: Array, kernel: Array) -> Array:
    forward, inverse = fourier.matrices(fourier.length(workload))
    a, b, c, d = (jnp.tensordot(forward[part::2, : len(v)], v, 1) for v in (x, kernel) for part in (0, 1))
    real, imaginary = a @ c - b @ d, a @ d + b @ c  # (a + ib)(c + id)
    return jnp.tensordot(inverse[: len(x), ::2], real, 1) + jnp.tensordot(inverse[: len(x), 1::2], imaginary, 1)


_CONVOLUTIONS = {"convolution": _by_convolution, "FFT": _by_fft, "DFT matrices": _by_matrices}
"""By variant. Each takes (time, batch, source) and a kernel (lag, source, target)."""


def _delayed_loss(workload: Delayed, variant: str, scan: Callable, weights: Weights, x: Array, labels: Array) -> Array:
    def step(v: Array, drive: Array) -> tuple[Array, Array]:
        u = Lif.decay * v + drive
        return jnp.where(u >= 1, 0.0, u), _spike(u - 1, SLOPE)

    lags = jnp.arange(workload.taps)[:, None, None]
    for i in range(len(workload.sizes)):
        kernel = weights[f"in{i}"] * jax.nn.relu(1 - jnp.abs(lags - weights[f"delay{i}"]))
        drives = _CONVOLUTIONS[variant](workload, x, kernel)
        _, x = scan(step, jnp.zeros_like(drives[0]), drives)
    return _cross_entropy(x.sum(0), labels)


def _ping_loss(workload: Ping, scan: Callable, weights: Weights, x: Array, labels: Array) -> Array:
    dt, n_i, (ampa, gaba) = workload.dt_ms, workload.n_i, workload.decays
    leak = math.exp(-dt / workload.tau_readout_ms)
    from_e = jnp.concatenate([weights["E_I"], weights["out"]], 1)  # one product serves both targets of E

    def step(state: tuple, drive: Array) -> tuple:
        v_e, held_e, ge_e, gi_e, v_i, held_i, ge_i, v_out, total = state
        ge_e = ampa * ge_e + drive
        s_e, v_e, held_e = _conductance(workload.e_cell, dt, v_e, held_e, ge_e, gi_e)
        s_i, v_i, held_i = _conductance(workload.i_cell, dt, v_i, held_i, ge_i, 0.0)
        sent = s_e @ from_e
        p = leak * v_out + (1 - leak) / dt * sent[:, n_i:]
        gi_e, ge_i = gaba * gi_e + s_i @ weights["I_E"], ampa * ge_i + sent[:, :n_i]
        return (v_e, held_e, ge_e, gi_e, v_i, held_i, ge_i, p - _spike(p - 1, workload.readout_slope), total + p), None

    e, i, out = (jnp.zeros((workload.batch, size)) for size in (workload.n_e, n_i, workload.classes))
    state, _ = scan(step, (e + Cell.rest, e, e, e, i + Cell.rest, i, i, out, out), x @ weights["x_E"])
    return _cross_entropy(state[-1] / workload.steps, labels)


def _balanced_loss(workload: Balanced, scan: Callable, weights: Weights, x: Array, labels: Array) -> Array:
    """Each cell gathers its sources, which at 2% connectivity is far less work than a dense product."""
    ampa, gaba = workload.decays

    def step(state: tuple, drive: Array) -> tuple:
        s, v, held, ge, gi, count = state
        from_e, from_i = (s.at[weights[k]].get(mode="promise_in_bounds").sum(1) for k in ("from_e", "from_i"))
        ge, gi = ampa * ge + (drive + workload.excitation * from_e), gaba * gi + workload.inhibition * from_i
        s, v, held = _conductance(workload.e_cell, workload.dt_ms, v, held, ge, gi)
        return (s, v, held, ge, gi, count + s), None

    zero = jnp.zeros(workload.size)
    state, _ = scan(step, (zero, zero + Cell.rest, zero, zero, zero, zero), x[:, 0] @ weights["input"])
    return state[-1].mean() / workload.seconds


def _unroll(workload: Workload, device: str) -> int:
    """Unrolling slows a CPU. A GPU pays for each turn of the loop, and fuses the steps of unconnected cells."""
    if device == "cpu":
        return 1
    return 25 if isinstance(workload, Delayed) or (isinstance(workload, Lif) and not workload.recurrent) else 10


class _JaxRunner(Runner):
    def __init__(self, function: Callable, arguments: tuple, device: str, note: str) -> None:
        self.function, self.arguments, self.device, self.note = function, arguments, device, note
        self.executable: jax.stages.Compiled | None = None

    def call(self) -> Outcome:
        self.executable = self.executable or jax.jit(self.function).lower(*self.arguments).compile()
        return Outcome(*jax.block_until_ready(self.executable(*self.arguments)))

    def peak_bytes(self) -> int | None:
        if self.device == "cpu":
            return super().peak_bytes()
        plan = self.executable.memory_analysis()
        return plan and plan.temp_size_in_bytes + plan.output_size_in_bytes


def build(workload: Workload, mode: str, device: str, variant: str) -> Runner:
    """The variant "remat" recomputes a step's intermediate values in the backward pass instead of storing them."""
    unroll = _unroll(workload, device)

    def scan(step: Callable, state: tuple, drives: Array) -> tuple:
        step = jax.checkpoint(step, prevent_cse=False) if variant == "remat" else step
        return jax.lax.scan(step, state, drives, unroll=unroll)

    if isinstance(workload, Balanced):
        weights = {"input": workload.input_matrix, "from_e": workload.sources[0], "from_i": workload.sources[1]}
        loss = partial(_balanced_loss, workload, scan)
    elif isinstance(workload, Delayed):
        weights = workload.weights
        loss = partial(_delayed_loss, workload, variant, scan)
    else:
        weights = workload.weights | (workload.time_constants if isinstance(workload, Adaptive) else {})
        loss = partial(_ping_loss if isinstance(workload, Ping) else _layered_loss, workload, scan)
    arguments = weights, workload.x.astype("float32"), workload.labels.astype("int32")
    arguments = jax.device_put(arguments, jax.devices(device)[0])
    function = jax.value_and_grad(loss) if mode == "train" else lambda *arguments: (loss(*arguments), {})
    return _JaxRunner(function, arguments, device, f"unroll {unroll}")
