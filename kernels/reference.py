"""The scan as a plain PyTorch loop over the step functions, on any device and in any float type.

Autograd differentiates it, products included. So it also checks each kind's own `transpose` and `weight_gradient`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snn.kernels.program import Program, Result, Stream, Tensors, fitted

_READ_STEPS = 64  # how much of a stream is in memory at once


def reference_scan(
    program: Program,
    inputs: Mapping[Any, Tensor | Stream],
    weights: Mapping[Any, Tensor],
    learned: Mapping[Any, Tensor],
    state: Mapping[Any, Tensor],
    history: Mapping[Any, Tensor],
    steps: int,
) -> Result:
    like = next(iter(state.values()))
    batch = like.shape[1]
    weights = {name: program.links[name].kind.prepare(weights[name]) for name in program.weight_shapes}
    constants = {
        name: {k: v.to(like) for k, v in group.fixed.items()} | {k: learned[k] for k in group.learned}
        for name, group in program.groups.items()
    }
    states = {name: dict(zip(group.states, state[name], strict=True)) for name, group in program.groups.items()}
    past = {signal: list(values) for signal, values in history.items()}
    recorded: dict[Any, list[Tensor]] = {signal: [] for signal in program.recorded}

    def advance(now: Tensors) -> None:
        for name in (name for stage in program.stages for name in stage):
            group, drives = program.groups[name], {}
            for key in program.incoming[name]:
                link = program.links[key]
                source = past[link.source][-link.delay] if link.delay else now[link.source]
                drives[key] = fitted(key, "product", link.kind.product(source, weights.get(key)), (batch, group.size))
                drives[key] = drives[key].expand(batch, group.size)
            states[name], signals = group.step(dict(states[name]), drives, dict(constants[name]))
            states[name] = {k: states[name][k].to(like).expand(batch, group.size) for k in group.states}
            now |= {k: signals[k].to(like).expand(batch, group.size) for k in group.signals}
        for signal, values in past.items():
            values[:] = [*values[1:], now[signal]]
        for signal, values in recorded.items():
            values.append(now[signal])

    for start in range(0, steps, _READ_STEPS):
        stop = min(start + _READ_STEPS, steps)
        pieces = {
            name: (x[start:stop] if isinstance(x, Tensor) else x.read(start, stop, like.device)).to(like).unbind()
            for name, x in inputs.items()
        }
        for t in range(stop - start):
            advance({name: piece[t] for name, piece in pieces.items()})

    return Result(
        {signal: torch.stack(values) for signal, values in recorded.items()},
        {name: tuple(x.clone() for x in values.values()) for name, values in states.items()},
        {signal: torch.stack(values) for signal, values in past.items()},
    )
