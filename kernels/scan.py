"""The entry point: run a program over time on a chosen backend."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad

from snn.kernels.backends import choose_backend
from snn.kernels.fused.engine import Engine
from snn.kernels.fused.run import FusedScan
from snn.kernels.fused.schedule import Schedule
from snn.kernels.plastic_gradients import guarding_plastic_links
from snn.kernels.private.pytorch import is_transformed
from snn.kernels.program import KernelError, Key, Program, Result, Role, Stream
from snn.kernels.reference import reference_scan

_schedules: WeakKeyDictionary[Program, Schedule] = WeakKeyDictionary()


def schedule_of(program: Program) -> Schedule:
    """The program, traced at its first use."""
    if program not in _schedules:
        with torch.autocast("cpu", enabled=False):
            _schedules[program] = Schedule(program)
    return _schedules[program]


@cache
def engine_of(backend: str) -> type[Engine]:
    """That of a fused backend. Each loads its compiler only now."""
    if backend == "cpu":
        from snn.kernels.cpu.engine import CpuEngine

        return CpuEngine
    from snn.kernels.gpu.engine import GpuEngine

    return GpuEngine


def scan(
    program: Program,
    inputs: Mapping[Any, Tensor | Stream],
    weights: Mapping[Any, Tensor],
    learned: Mapping[Any, Tensor],
    state: Mapping[Any, Tensor],
    history: Mapping[Any, Tensor] | None = None,
    *,
    backend: str = "auto",
    memory_budget: int | None = None,
    progress: Callable[[int], None] | None = None,
    sample_after: Sequence[int] = (),
    refusal: type[Exception] = KernelError,
    bfloat16: bool = False,
) -> Result:
    """Run `program` for as many steps as its inputs have. Gradients reach every float tensor given.

    The exception is a gradient that would pass through the target of a plastic link. The backward pass refuses it.

    Build a program once and reuse it: what is derived from it lives as long as it does.

    Args:
        inputs: (time, batch, width) by name, at least one; bool, uint8 or floats, with any strides.
        weights: By link, in the shape that its kind asks for. A plastic link's has a first axis of batch or 1.
        learned: () or (size,) by name, for every group's `learned`. Names are unique in a program.
        state: (states, batch or 1, size) by group. Its device and dtype are those of the run.
        history: (lag, batch, width) by input or signal; silence where left out.
        memory_budget: Bytes kept for the backward pass. Past it, chunks of steps are run again instead.
        progress: Called now and then with the number of steps that are done.
        sample_after: Ascending numbers of steps, from 1, after which to keep a copy of the plastic links' weights.
        refusal: What the backward pass raises for a gradient through a plastic link.
        bfloat16: Lets the backward pass round the factors of its products, as it may under bfloat16 autocast.
    """
    steps, batch, _ = next(iter(inputs.values())).shape
    if not steps or not batch:
        raise KernelError(f"a run needs at least one step and one sample; got {steps} and {batch}")
    like = next(iter(state.values()))
    backend = choose_backend(backend, like.device, like.dtype)
    arguments: dict[Key, Any] = {(Role.INPUT, name): inputs[name] for name in program.inputs}
    arguments |= {(Role.WEIGHT, name): weights[name] for name in program.weight_shapes}
    arguments |= {(Role.LEARNED, k): learned[k] for group in program.groups.values() for k in group.learned}
    arguments |= {(Role.STATE, name): state[name] for name in program.groups}
    arguments |= {(Role.HISTORY, s): x for s, x in (history or {}).items() if program.lags.get(s)}
    _check(program, arguments, steps, batch, like)

    if any(earlier >= later for earlier, later in pairwise((0, *sample_after, steps + 1))):
        raise KernelError(f"sample_after must ascend from 1 to at most {steps} steps; got {sample_after}")

    def run() -> Result:
        if backend != "reference":
            if is_transformed() and any(map(_has_tangent, arguments.values())):
                raise KernelError("the fused backends have no forward-mode derivatives; use backend='reference'")
            fused = FusedScan(schedule_of(program), engine_of(backend), arguments, memory_budget, bfloat16)
            return fused(progress, sample_after)
        silence = {s: like.new_zeros(program.lags[s], batch, program.widths[s]) for s in program.delayed}
        past = {s: arguments.get((Role.HISTORY, s), zeros) for s, zeros in silence.items()}
        start = {name: state[name].expand(-1, batch, -1) for name in program.groups}
        with torch.autocast(like.device.type, enabled=False):
            return reference_scan(program, inputs, weights, learned, start, past, steps, progress, sample_after)

    return guarding_plastic_links(program, arguments, run, refusal) if program.plastic else run()


def _has_tangent(x: Tensor | Stream) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


def _check(program: Program, arguments: Mapping[Key, Any], steps: int, batch: int, like: Tensor) -> None:
    """Kernels take raw addresses, so nothing reaches them with another shape, type or device than they expect."""
    for (role, name), x in arguments.items():
        shape: tuple[int, ...]
        if role is Role.WEIGHT:
            shape = program.weight_shapes[name]
            shape = (1 if len(x) == 1 else batch, *shape) if name in program.plastic else shape
        elif role is Role.STATE:
            shape = len(program.groups[name].states), 1 if x.shape[1] == 1 else batch, program.groups[name].size
        elif role is Role.LEARNED:
            shape = x.shape  # PyTorch broadcasts it, or refuses to
        else:
            shape = steps if role is Role.INPUT else program.lags[name], batch, program.widths[name]
        if x.shape != shape:
            raise KernelError(f"{role} {name!r} must have shape {shape}; got {tuple(x.shape)}")
        if isinstance(x, Tensor) and (x.device != like.device or (role is not Role.INPUT and x.dtype != like.dtype)):
            raise KernelError(f"{role} {name!r} must be {like.dtype} on {like.device}; got {x.dtype} on {x.device}")
