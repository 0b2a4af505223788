"""The entry point: run a program over time on a chosen backend."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn.kernels.backends import choose_backend
from snn.kernels.engine import Engine
from snn.kernels.fused import FusedScan, Key
from snn.kernels.program import KernelError, Program, Result, Stream
from snn.kernels.reference import reference_scan
from snn.kernels.schedule import Schedule

_schedules: WeakKeyDictionary[Program, Schedule] = WeakKeyDictionary()


@cache
def _engine(backend: str) -> type[Engine]:
    if backend == "cpu":
        from snn.kernels.cpu.engine import CpuEngine

        return CpuEngine
    from snn.kernels.gpu.engine import GpuEngine

    return GpuEngine


def scan(
    program: Program,
    inputs: Mapping[str, Tensor | Stream],
    weights: Mapping[str, Tensor],
    learned: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    history: Mapping[str, Tensor] | None = None,
    *,
    backend: str = "auto",
    memory_budget: int | None = None,
) -> Result:
    """Run `program` for as many steps as its inputs have. Gradients reach every float tensor given.

    Build a program once and reuse it: what is derived from it lives as long as it does.

    Args:
        inputs: (time, batch, width) by name, at least one; bool, uint8 or floats, with any strides.
        weights: (source width, target size) by link.
        learned: () or (size,) by name, for every group's `learned`. Names are unique in a program.
        state: (states, batch or 1, size) by group. Its device and dtype are those of the run.
        history: (lag, batch, width) by input or signal; silence where left out.
        memory_budget: Bytes kept for the backward pass. Past it, chunks of steps are run again instead.
    """
    steps, batch, _ = next(iter(inputs.values())).shape
    if not steps or not batch:
        raise KernelError(f"a run needs at least one step and one sample; got {steps} and {batch}")
    like = next(iter(state.values()))
    backend = choose_backend(backend, like.device, like.dtype)
    given: dict[Key, Any] = {("input", name): inputs[name] for name in program.inputs}
    given |= {("weight", name): weights[name] for name, link in program.links.items() if link.weighted}
    given |= {("learned", k): learned[k] for group in program.groups.values() for k in group.learned}
    given |= {("state", name): state[name] for name in program.groups}
    given |= {("history", s): x for s, x in (history or {}).items() if program.lags.get(s)}
    _check(program, given, steps, batch, like)

    if backend == "reference":
        silence = {s: like.new_zeros(program.lags[s], batch, program.widths[s]) for s in program.delayed}
        past = {s: given.get(("history", s), zeros) for s, zeros in silence.items()}
        start = {name: state[name].expand(-1, batch, -1) for name in program.groups}
        with torch.autocast(like.device.type, enabled=False):
            return reference_scan(program, inputs, weights, learned, start, past, steps)

    if program not in _schedules:
        with torch.autocast("cpu", enabled=False):
            _schedules[program] = Schedule(program)
    return FusedScan(_schedules[program], _engine(backend), given, memory_budget)()


def _check(program: Program, given: Mapping[Key, Any], steps: int, batch: int, like: Tensor) -> None:
    """Kernels take raw addresses, so nothing reaches them with another shape, type or device than they expect."""
    for (role, name), x in given.items():
        shape: tuple[int, ...]
        if role == "weight":
            shape = program.widths[program.links[name].source], program.groups[program.links[name].target].size
        elif role == "state":
            shape = len(program.groups[name].states), 1 if x.shape[1] == 1 else batch, program.groups[name].size
        elif role == "learned":
            shape = x.shape  # PyTorch broadcasts it, or refuses to
        else:
            shape = steps if role == "input" else program.lags[name], batch, program.widths[name]
        if x.shape != shape:
            raise KernelError(f"{role} {name!r} must have shape {shape}; got {tuple(x.shape)}")
        if role == "input" and shape[-1] == 1 and isinstance(x, Tensor) and x.requires_grad:
            spread = (k for k in program.links.values() if k.source == name and not k.weighted)
            if any(program.groups[link.target].size > 1 for link in spread):
                raise KernelError(f"input {name!r} is shared by all cells of a group, so it cannot have a gradient")
        if isinstance(x, Tensor) and (x.device != like.device or (role != "input" and x.dtype != like.dtype)):
            raise KernelError(f"{role} {name!r} must be {like.dtype} on {like.device}; got {x.dtype} on {x.device}")
