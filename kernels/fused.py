"""A fused scan as one autograd node: chunks of time, checkpoints, delay histories and gradients, for any engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snn.kernels.engine import Engine, padded
from snn.kernels.program import Result, Stream, Tensors
from snn.kernels.schedule import Buffer, Needs, Schedule

Key = tuple[str, str]
"""A tensor that autograd sees: its role (input, weight, table, state, history or recorded) and its name."""


@dataclass
class _Chunk:
    """Steps `[start, stop)`, what they start from, and their tape if it was kept."""

    start: int
    stop: int
    state: Tensors
    history: Tensors
    buffers: dict[Buffer, Tensor] | None = None


class FusedScan:
    """One call of a scan. Tables and states are padded, and a history that is absent is silence."""

    def __init__(
        self, schedule: Schedule, engine: Engine, given: dict[Key, Any], steps: int, memory_budget: int | None
    ) -> None:
        self.schedule, self.program, self.engine, self.given, self.steps = (
            schedule,
            schedule.program,
            engine,
            given,
            steps,
        )
        self.budget = engine.memory_budget if memory_budget is None else memory_budget
        self.needs = Needs()
        self.chunks: list[_Chunk] = []
        self.delayed = [signal for signal, lag in self.program.lags.items() if lag]
        self.results: list[Key] = [("recorded", signal) for signal in self.program.recorded]
        self.results += [("state", name) for name in self.program.groups] + [("history", s) for s in self.delayed]

    def __call__(self) -> Result:
        wanted = [key for key, x in self.given.items() if isinstance(x, Tensor) and x.requires_grad]
        if wanted and torch.is_grad_enabled():
            self.wanted, owners = wanted, self.program.owners
            groups = {name for role, name in wanted if role in ("table", "state")}
            groups |= {k.target for k in self.program.links.values() if ("history", k.source) in wanted}
            groups |= {owners[name] for role, name in wanted if role == "history" and name in owners}
            links, inputs = ({name for role, name in wanted if role == kind} for kind in ("weight", "input"))
            self.needs = self.schedule.needs(groups, links, inputs)
            outputs = _Node.apply(self, *(self.given[key] for key in wanted))
        else:
            outputs = self.forward(keep=False)
        result = Result({}, {}, {})
        for (role, name), value in zip(self.results, outputs, strict=True):
            getattr(result, role)[name] = value
        return result

    def _chunk_steps(self, keep: bool) -> int:
        """The whole run if it fits the budget. Recordings play no part, so they cannot change a sum's order."""
        program, engine = self.program, self.engine
        floats = sum(padded(g.size) * (len(g.states) + 1) for g in program.groups.values())
        step = engine.batch * (4 * floats + sum(program.inputs.values()))
        if keep and step * self.steps <= self.budget:
            return self.steps
        # Checkpoints grow with the number of chunks, so the least memory is near the square root.
        return max(min(engine.chunk_bytes, self.budget) // step, int(self.steps**0.5) if keep else 1)

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        source: Tensor | Stream = self.given["input", name]
        if not isinstance(source, Tensor):
            x = source.read(start, stop, self.engine.device)
        else:
            x = source if stop - start == self.steps else source[start:stop]
        if x.dtype == torch.bool:
            x = x.view(torch.uint8)
        elif x.dtype not in (torch.uint8, torch.float32):
            x = x.float()
        return x if x.stride(2) == 1 else x.contiguous()

    def _carry(self, planes: int, size: int, values: Tensor | None) -> Tensor:
        carry = self.engine.empty(planes, self.engine.batch, padded(size))
        if values is not None and values.shape[::2] == carry.shape[::2]:
            return carry.copy_(values)
        carry.zero_()
        if values is not None:
            carry[: len(values), :, : values.shape[2]] = values
        return carry

    def _advance(self, chunk: _Chunk, needs: Needs) -> dict[Buffer, Tensor]:
        program, engine, steps = self.program, self.engine, chunk.stop - chunk.start
        buffers = {}
        for name, group in program.groups.items():
            buffers[Buffer("table", name)] = self.given["table", name]
            buffers[Buffer("carry", name)] = self._carry(len(group.states), group.size, chunk.state[name])
            if name in needs.groups and (planes := self.schedule.rules[name].tape):
                buffers[Buffer("tape", name)] = engine.empty(planes, steps, engine.batch, padded(group.size))
        for signal, lag in program.lags.items():
            past, width = chunk.history.get(signal), program.widths[signal]
            if signal in program.inputs:
                rows = self._read(signal, chunk.start, chunk.stop)
                if lag:
                    rows = torch.cat([rows.new_zeros(lag, *rows.shape[1:]) if past is None else past, rows])
            else:
                binary = signal in program.groups[program.owners[signal]].binary
                dtype = engine.spike_dtype if binary else torch.float32
                rows = engine.empty(lag + steps, engine.batch, padded(width), dtype=dtype)
                if lag and (past is None or past.shape[2] < rows.shape[2]):
                    rows[:lag] = 0
                if lag and past is not None:
                    rows[:lag, :, : past.shape[2]] = past
            buffers[Buffer("signal", signal)] = rows
        engine.run(self.schedule.forward(needs), buffers, chunk.start, chunk.stop)
        return buffers

    def forward(self, keep: bool) -> list[Tensor]:
        program, widths, lags = self.program, self.program.widths, self.program.lags
        state = {name: self.given["state", name] for name in program.groups}
        history = {s: self.given["history", s] for s in self.delayed if ("history", s) in self.given}
        recorded = [self.engine.empty(self.steps, self.engine.batch, widths[s]) for s in program.recorded]
        length = self._chunk_steps(keep)
        for start in range(0, self.steps, length):
            chunk = _Chunk(start, min(start + length, self.steps), state, history)
            last = chunk.stop == self.steps
            buffers = self._advance(chunk, self.needs if last else Needs())
            for signal, values in zip(program.recorded, recorded, strict=True):
                values[start : chunk.stop] = buffers[Buffer("signal", signal)][lags[signal] :, :, : widths[signal]]
            state = {name: buffers.pop(Buffer("carry", name)) for name in program.groups}
            history = {s: buffers[Buffer("signal", s)][-lags[s] :, :, : widths[s]] for s in self.delayed}
            history = {s: x.to(torch.float32 if last else x.dtype, copy=True) for s, x in history.items()}
            if keep:
                chunk.buffers = buffers if last else None
                self.chunks.append(chunk)
            del buffers
        final = (
            x if x.shape[2] == g.size else x[:, :, : g.size].contiguous()
            for x, g in zip(state.values(), program.groups.values(), strict=True)
        )
        return [*recorded, *final, *history.values()]

    def _outside(self, cotangents: Mapping[Key, Tensor], signal: str, start: int, stop: int) -> Tensor:
        """The cotangent of steps `[start, stop)` of a signal from its recording and from the history we returned."""
        recorded, tail = cotangents.get(("recorded", signal)), cotangents.get(("history", signal))
        if recorded is not None and tail is None and start >= 0:
            return recorded[start:stop].contiguous()
        total = self.engine.empty(stop - start, self.engine.batch, self.program.widths[signal]).zero_()
        if recorded is not None and start >= 0:
            total += recorded[start:stop]
        if tail is not None and (overlap := stop - (first := self.steps - len(tail))) > 0:
            piece = tail[max(start - first, 0) : overlap]
            total[-len(piece) :] += piece
        return total

    def backward(self, cotangents: Mapping[Key, Tensor]) -> list[Tensor | None]:
        program, engine, needs = self.program, self.engine, self.needs
        outside = frozenset(name for role, name in cotangents if role != "state")
        work = self.schedule.backward(needs, outside)
        carry = {}
        for name in needs.groups:
            planes = len(self.schedule.rules[name].backward.carry)
            carry[name] = self._carry(planes, program.groups[name].size, cotangents.get(("state", name)))
        d_inputs = {s: engine.empty(self.steps, engine.batch, padded(program.widths[s])) for s in needs.inputs}
        for chunk in reversed(self.chunks):
            buffers = chunk.buffers or self._advance(chunk, needs)
            chunk.buffers = None  # a second backward pass recomputes it
            buffers |= {Buffer("carry", name): x for name, x in carry.items()}
            buffers |= {Buffer("d_input", s): x[chunk.start : chunk.stop] for s, x in d_inputs.items()}
            buffers |= {Buffer("given", s): self._outside(cotangents, s, chunk.start, chunk.stop) for s in outside}
            engine.run(work, buffers, chunk.start, chunk.stop)
            del buffers

        found: dict[Key, Tensor] = {}
        for role, name in self.wanted:
            if role == "input" and Buffer("d_input", name) in work.widths:
                found[role, name] = d_inputs[name][:, :, : program.widths[name]]
            elif role == "state":
                found[role, name] = carry[name][: len(program.groups[name].states), :, : program.groups[name].size]
            elif role == "table":
                sums = carry[name][len(program.groups[name].states) :].sum(1)
                found[role, name] = torch.nn.functional.pad(sums, (0, 0, 0, len(self.given[role, name]) - len(sums)))
            elif role == "history":
                found[role, name] = self._history_gradient(cotangents, name)
        found |= {("weight", link): gradient for link, gradient in engine.weight_gradients().items()}
        return [found.get(key) for key in self.wanted]

    def _history_gradient(self, cotangents: Mapping[Key, Tensor], signal: str) -> Tensor:
        total = self._outside(cotangents, signal, -self.program.lags[signal], 0)
        for name, link in self.program.links.items():
            if link.source == signal and link.delay:
                size = self.program.groups[link.target].size
                push = self.engine.first_steps(self.schedule.pushes[name], link.delay)[:, :, :size]
                total[-link.delay :] += push @ self.engine.weights[name].T if link.weighted else push
        return total


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: FusedScan, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.scan = scan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*_versioned(scan.given.values()))
        return tuple(scan.forward(keep=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> Sequence[Tensor | None]:
        ctx.saved_tensors  # noqa: B018  (reading them raises if one has changed since the forward pass)
        scan: FusedScan = ctx.scan
        given = {key: g for key, g in zip(scan.results, cotangents, strict=True) if g is not None}
        with torch.autocast(scan.engine.device.type, enabled=False):
            return None, *scan.backward(given)


def _versioned(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor) and not x.is_inference()]
