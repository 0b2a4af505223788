"""The scan as a plain PyTorch loop over the step functions, on any device and in any float type.

Autograd differentiates it, products included. So it also checks each kind's own `transpose` and `weight_gradient`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from snn.kernels.events import events_in
from snn.kernels.program import Link, Name, Program, Result, Stream, Tensors, fitted

_READ_STEPS = 64  # how much of a stream is in memory at once


def reference_scan(
    program: Program,
    inputs: Mapping[Any, Tensor | Stream],
    weights: Mapping[Any, Tensor],
    learned: Mapping[Any, Tensor],
    state: Mapping[Any, Tensor],
    history: Mapping[Any, Tensor],
    steps: int,
    progress: Callable[[int], None] | None,
    sample_after: Sequence[int] = (),
) -> Result:
    like = next(iter(state.values()))
    batch = like.shape[1]
    weights = {name: program.links[name].kind.prepare(weights[name]) for name in program.weight_shapes}
    weights |= {name: weights[name].expand(batch, -1).clone() for name in program.plastic}
    sampled: dict[Any, list[Tensor]] = {name: [] for name in program.plastic if sample_after}
    sample_steps = set(sample_after)
    constants = {
        name: {k: v.to(like) for k, v in group.fixed.items()} | {k: learned[k] for k in group.learned}
        for name, group in program.groups.items()
    }
    states = {name: dict(zip(group.states, state[name], strict=True)) for name, group in program.groups.items()}
    past = {signal: list(values) for signal, values in history.items()}
    recorded: dict[Any, list[Tensor]] = {signal: [] for signal in program.recorded}
    listed: dict[Any, list[Tensor]] = {signal: [] for signal in program.listed}

    def delayed(link: Link, signal: Name, now: Tensors) -> Tensor:
        taps = [past[signal][-d] if d else now[signal] for d in range(link.delay, link.longest_delay + 1)]
        return torch.stack(taps, 1) if link.kind.spread else taps[0]

    def advance(now: Tensors, step: int) -> None:
        for name in (name for stage in program.stages for name in stage):
            group, drives = program.groups[name], Tensors()
            for key in program.incoming[name]:
                link, drive, shape = program.links[key], program.drive_of(key), (batch, group.size)
                term = fitted(
                    key, "product", link.kind.product(delayed(link, link.source, now), weights.get(key)), shape
                )
                drives[drive] = drives[drive] + term if drive in drives else term.expand(shape)
            states[name], signals = group.step(dict(states[name]), drives, dict(constants[name]))
            states[name] = {k: states[name][k].to(like).expand(batch, group.size) for k in group.states}
            now |= {k: signals[k].to(like).expand(batch, group.size) for k in group.signals}
        for key, kind in program.plastic.items():
            link = program.links[key]
            source = {signal: delayed(link, signal, now) for signal in kind.source_signals}
            weights[key] = kind.changed(weights[key], source, delayed(link, link.source, now), now)
        for key, values in sampled.items() if step + 1 in sample_steps else ():
            values.append(weights[key])
        for signal, values in past.items():
            values[:] = [*values[1:], now[signal]]
        for signal, values in recorded.items():
            values.append(now[signal])
        for signal, values in listed.items():
            values.append(events_in(now[signal][None], step))

    for start in range(0, steps, _READ_STEPS):
        stop = min(start + _READ_STEPS, steps)
        pieces = {
            name: (x[start:stop] if isinstance(x, Tensor) else x.read(start, stop, like.device)).to(like).unbind()
            for name, x in inputs.items()
        }
        for t in range(stop - start):
            advance({name: piece[t] for name, piece in pieces.items()}, start + t)
        if progress:
            progress(stop)

    return Result(
        {signal: torch.stack(values) for signal, values in recorded.items()},
        {name: tuple(x.clone() for x in values.values()) for name, values in states.items()},
        {signal: torch.stack(values) for signal, values in past.items()},
        {signal: torch.cat(values, 1) for signal, values in listed.items()},
        {name: weights[name] for name in program.plastic},
        {name: torch.stack(values) for name, values in sampled.items()},
    )
