"""A Python loop over a compiled step, captured whole in a CUDA graph on a GPU.

Input products are hoisted out of the loop, time is split with `unbind`, and a rate readout sums before it projects.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.runner import Runner
from benchmarks.torch_runner import TorchRunner, data
from benchmarks.workloads import DERIVATIVES, SLOPE, Adaptive, Array, Balanced, Cell, Lif, Ping, Workload

Weights = Mapping[str, Tensor]
Wrap = Callable[[Callable], Callable]
Loss = Callable[[], Tensor]
Layer = Callable[[Tensor, int, bool], Tensor]
"""`layer(drives, index, last)` gives the spikes of every step or, for the last layer, their sum."""


def compiler(variant: str) -> Wrap:
    """What wraps a step: `torch.compile`, except in the variant "eager"."""
    if variant == "eager":
        return lambda step: step
    torch._dynamo.config.recompile_limit = 256  # one process compiles each step for many shapes
    return partial(torch.compile, fullgraph=True, dynamic=False)


def leaves(arrays: Mapping[str, Array], device: str) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device, requires_grad=True) for name, array in arrays.items()}


def _start(like: Tensor, value: float = 0.0) -> Tensor:
    """A starting state. Asking for its gradient lets the first step share the compiled code of the others."""
    return torch.full_like(like, value, requires_grad=torch.is_grad_enabled())


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, slope: float, surrogate: str) -> Tensor:
        ctx.save_for_backward(u)
        ctx.slope, ctx.surrogate = slope, surrogate
        return (u >= 0).to(u.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (u,) = ctx.saved_tensors
        return gradient * DERIVATIVES[ctx.surrogate](u, ctx.slope), None, None


def _lif(drive: Tensor, v: Tensor, surrogate: str = Lif.surrogate) -> tuple[Tensor, Tensor]:
    u = Lif.decay * v + drive
    return _Spike.apply(u - 1, SLOPE, surrogate), torch.where(u >= 1, 0.0, u)


def _adaptive(drive: Tensor, v: Tensor, a: Tensor, v_decay: Tensor, a_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u = v_decay * v + drive
    a = a_decay * a
    excess = u - (1 + a)
    s = _Spike.apply(excess, SLOPE, Lif.surrogate)
    return s, torch.where(excess >= 0, 0.0, u), a + Adaptive.increment * s


def _conductance(cell: Cell, dt: float, v: Tensor, held: Tensor, ge: Tensor, gi: Tensor | float) -> tuple[Tensor, ...]:
    total = cell.leak + (ge + gi)
    target = (cell.leak * cell.rest + gi * cell.inhibitory_reversal) / total
    change = (target - v) * (1 - torch.exp(total * (-dt / cell.capacitance)))
    if cell.damping != 1 and torch.is_grad_enabled():
        change = change.detach() + (change - change.detach()) / cell.damping
    u = (v + change).clamp(min=cell.floor)
    free = held == 0
    fired = free & (u >= cell.threshold)
    s = _Spike.apply(u - cell.threshold, SLOPE, Lif.surrogate) * free
    return s, torch.where(fired | ~free, cell.rest, u), torch.where(fired, cell.held_steps, (held - 1).clamp(min=0))


def stepped_layer(
    neuron: Callable, weights: Weights, wrap: Wrap, states: int = 1, constants: Callable[[int], list] = lambda i: []
) -> Layer:
    """A layer of `neuron(drive, *state, *constants) -> (spikes, *state)`."""

    @wrap
    def step(drive: Tensor, s: Tensor | None, count: Tensor | None, state: list, fixed: list, rec: Tensor) -> tuple:
        spikes, *state = neuron(drive if rec is None else drive + s @ rec, *state, *fixed)
        return None if s is None else spikes, None if count is None else count + spikes, state

    def layer(drives: Tensor, index: int, last: bool) -> Tensor:
        rec, fixed, like, sequence = weights.get(f"rec{index}"), constants(index), drives[0], []
        s = None if last and rec is None else _start(like)
        count = _start(like) if last else None
        state = [_start(like) for _ in range(states)]
        for drive in drives.unbind():
            s, count, state = step(drive, s, count, state, fixed, rec)
            if not last:
                sequence.append(s)
        return count if last else torch.stack(sequence)

    return layer


def lif_layer(variant: str) -> Layer:
    """A layer of `Lif` cells without recurrence."""
    return stepped_layer(_lif, {}, compiler(variant))


def layered_loss(workload: Lif, weights: Weights, layer: Layer) -> Loss:
    x, labels = data(workload, weights["out"].device)

    def loss() -> Tensor:
        activity = x
        for i in range(len(workload.sizes)):
            activity = layer(activity @ weights[f"in{i}"], i, i == len(workload.sizes) - 1)
        return cross_entropy(activity @ weights["out"] / workload.seconds, labels)

    return loss


def _ping_loss(workload: Ping, weights: Weights, wrap: Wrap) -> Loss:
    x, labels = data(workload, weights["out"].device)
    dt, n_i, e_cell, i_cell = workload.dt_ms, workload.n_i, workload.e_cell, workload.i_cell
    (ampa, gaba), leak = workload.decays, math.exp(-dt / workload.tau_readout_ms)
    slope = workload.readout_slope

    @wrap
    def step(drive: Tensor, state: tuple[Tensor, ...], from_e: Tensor, from_i: Tensor) -> tuple[Tensor, ...]:
        v_e, held_e, ge_e, gi_e, v_i, held_i, ge_i, v_out, total = state
        ge_e = ampa * ge_e + drive
        s_e, v_e, held_e = _conductance(e_cell, dt, v_e, held_e, ge_e, gi_e)
        s_i, v_i, held_i = _conductance(i_cell, dt, v_i, held_i, ge_i, 0.0)
        sent = s_e @ from_e
        p = leak * v_out + (1 - leak) / dt * sent[:, n_i:]
        gi_e, ge_i = gaba * gi_e + s_i @ from_i, ampa * ge_i + sent[:, :n_i]
        lowered = p - _Spike.apply(p - 1, slope, Lif.surrogate)
        return v_e, held_e, ge_e, gi_e, v_i, held_i, ge_i, lowered, total + p

    def loss() -> Tensor:
        e, i, out = (x.new_zeros(workload.batch, size) for size in (workload.n_e, n_i, workload.classes))
        state = (_start(e, Cell.rest), e, _start(e), _start(e), _start(i, Cell.rest), i, _start(i))
        state += (_start(out), _start(out))
        from_e = torch.cat([weights["E_I"], weights["out"]], 1)  # one product serves both targets of E
        for drive in (x @ weights["x_E"]).unbind():
            state = step(drive, state, from_e, weights["I_E"])
        return cross_entropy(state[-1] / workload.steps, labels)

    return loss


def balanced_loss(workload: Balanced, weights: Weights, wrap: Wrap, gathers: bool) -> Loss:
    """At 2% connectivity a dense product is the wrong tool. A CPU adds the rows of the cells that fired; a GPU,
    whose graph needs fixed shapes, has each cell gather its sources."""
    device = weights["input"].device
    x = data(workload, device)[0][:, 0]
    dt, cell, (ampa, gaba) = workload.dt_ms, workload.e_cell, workload.decays
    excitation, inhibition = workload.excitation, workload.inhibition
    from_e, from_i = (torch.from_numpy(sources).to(device) for sources in workload.sources)
    rows = () if gathers else torch.from_numpy(workload.matrix).split([workload.n_e, workload.n_i])

    @wrap
    def step(drive: Tensor, arriving: Any, v: Tensor, held: Tensor, ge: Tensor, gi: Tensor, count: Tensor) -> tuple:
        if gathers:
            arriving = excitation * arriving[from_e].sum(1), inhibition * arriving[from_i].sum(1)
        ge, gi = ampa * ge + (drive + arriving[0]), gaba * gi + arriving[1]
        s, v, held = _conductance(cell, dt, v, held, ge, gi)
        return s, v, held, ge, gi, count + s

    def send(s: Tensor) -> Any:
        if gathers:
            return s
        parts = s.split([workload.n_e, workload.n_i])
        return [w.index_select(0, part.nonzero()[:, 0]).sum(0) for w, part in zip(rows, parts, strict=True)]

    def loss() -> Tensor:
        s, *state = (x.new_full((workload.size,), value) for value in (0, cell.rest, 0, 0, 0, 0))
        for drive in (x @ weights["input"]).unbind():
            s, *state = step(drive, send(s), *state)
        return state[-1].mean() / workload.seconds

    return loss


def build(workload: Workload, mode: str, device: str, variant: str) -> Runner:
    wrap = compiler(variant)
    weights = leaves({"input": workload.input_matrix} if isinstance(workload, Balanced) else workload.weights, device)
    if isinstance(workload, Balanced):
        loss = balanced_loss(workload, weights, wrap, gathers=device == "cuda")
    elif isinstance(workload, Ping):
        loss = _ping_loss(workload, weights, wrap)
    elif isinstance(workload, Adaptive):
        weights |= leaves(workload.time_constants, device)

        def decays(i: int) -> list[Tensor]:
            return [torch.exp(-workload.dt_ms / weights[f"{name}{i}"]) for name in ("tau_mem", "tau_adapt")]

        loss = layered_loss(workload, weights, stepped_layer(_adaptive, weights, wrap, 2, decays))
    else:
        loss = layered_loss(workload, weights, stepped_layer(_lif, weights, wrap, 1, lambda i: [workload.surrogate]))
    return TorchRunner(loss, weights, mode, graph=True, note=f"{variant or 'compiled'} step")
