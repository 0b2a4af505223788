"""A fused scan as one autograd node: chunks of time, checkpoints, delay histories and gradients, for any engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snn.kernels.engine import Engine
from snn.kernels.padding import padded
from snn.kernels.program import Result, Stream, Tensors, read_stream
from snn.kernels.schedule import Buffer, Needs, Schedule

Key = tuple[str, Any]
"""A tensor that autograd sees: its role (input, weight, learned, state, history or recorded) and its name.
A state goes in by group, and comes out by (group, index)."""

_READ_TYPES = (torch.bool, torch.uint8, torch.float32)


@dataclass
class _Chunk:
    """Steps `[start, stop)`, what they start from, and their tape if it was kept."""

    start: int
    stop: int
    state: Tensors
    history: Tensors
    buffers: dict[Buffer, Tensor] | None = None


class FusedScan:
    """One call of a scan. A history that is not given is silence."""

    def __init__(self, schedule: Schedule, engine: type[Engine], given: dict[Key, Any], budget: int | None) -> None:
        self.schedule, self.program, self.given = schedule, schedule.program, given
        self.steps, batch, _ = given["input", next(iter(self.program.inputs))].shape
        weights = {name: x for (role, name), x in given.items() if role == "weight"}
        device = given["state", next(iter(self.program.groups))].device
        self.engine = engine(self.program, weights, self.steps, batch, device)
        self.budget = engine.memory_budget if budget is None else budget
        self.wanted: tuple[Key, ...] = ()
        self.needs = Needs()
        self.spare = schedule.spare if self.engine.keeps_tape else None
        self.chunks: list[_Chunk] = []
        self.tables: dict[Buffer, Tensor] = {}

    def __call__(self) -> Result:
        if torch.is_grad_enabled():
            self.wanted = tuple(key for key, x in self.given.items() if isinstance(x, Tensor) and x.requires_grad)
        if self.wanted:
            self.needs = self.schedule.needs(self.wanted)
            outputs = iter(_Node.apply(self, *(self.given[key] for key in self.wanted)))
        else:
            with torch.no_grad():
                outputs = iter(self.forward(keep=False))
        return Result(
            {signal: next(outputs) for signal in self.program.recorded},
            {name: tuple(islice(outputs, len(group.states))) for name, group in self.program.groups.items()},
            dict(zip(self.program.delayed, outputs, strict=True)),
        )

    def result_keys(self) -> list[Key]:
        program = self.program
        keys: list[Key] = [("recorded", signal) for signal in program.recorded]
        keys += [("state", (name, i)) for name, group in program.groups.items() for i in range(len(group.states))]
        return keys + [("history", signal) for signal in program.delayed]

    def chunk_steps(self, keep: bool) -> int:
        engine, step = self.engine, self.engine.batch * self.program.step_bytes
        if not keep:
            inputs, lags = self.program.inputs, self.program.lags
            copied = sum(n for name, n in inputs.items() if lags.get(name) or not _readable(self.given["input", name]))
            fitting = engine.chunk_bytes // (engine.batch * engine.untaped_bytes(copied, self.schedule.binary))
            return max(min(fitting, self.budget // step), 1)
        if step * self.steps <= self.budget:
            return self.steps
        # Checkpoints grow with the number of chunks, so the least memory is near the square root.
        return max(min(engine.recompute_bytes, self.budget) // step, int(self.steps**0.5))

    def _learned(self, group: str) -> Tensors:
        return {name: self.given["learned", name] for name in self.program.groups[group].learned}

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        source: Tensor | Stream = self.given["input", name]
        if not isinstance(source, Tensor):
            x = read_stream(name, source, start, stop, self.engine.device)
        else:
            x = source if stop - start == self.steps else source[start:stop]
        return x if _readable(x) else (x if x.dtype in _READ_TYPES else x.float()).contiguous()

    def _carry(self, planes: int, size: int) -> Tensor:
        return self.engine.empty(planes, self.engine.batch, padded(size) if self.engine.pads_cells else size)

    def _advance(self, chunk: _Chunk, needs: Needs, spare: Mapping[Buffer, Tensor]) -> dict[Buffer, Tensor]:
        """Run a chunk. `spare` is a finished chunk's buffers, whose memory is already mapped and in the cache."""

        def allocate(buffer: Buffer, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            old = spare.get(buffer)
            if old is None and self.spare is not None:
                old = self.spare.pop(buffer, None)
            make: Any = engine.sequence if buffer.kind == "signal" else engine.empty
            buffers[buffer] = old if old is not None and old.shape == shape else make(*shape, dtype=dtype)
            return buffers[buffer]

        program, engine, steps = self.program, self.engine, chunk.stop - chunk.start
        buffers = dict(self.tables)
        for name, group in program.groups.items():
            buffers[Buffer("carry", name)] = carry = self._carry(len(group.states), group.size)
            _fill(carry, chunk.state[name])
            if name in needs.groups and (planes := self.schedule.rules[name].tape):
                allocate(Buffer("tape", name), planes, steps, engine.batch, padded(group.size))
        for signal, lag in program.lags.items():
            past = chunk.history.get(signal)
            if signal in program.inputs:
                rows = self._read(signal, chunk.start, chunk.stop)
                if lag:
                    rows = torch.cat([rows.new_zeros(lag, *rows.shape[1:]) if past is None else past, rows])
            else:
                dtype = engine.spike_dtype if signal in self.schedule.binary else torch.float32
                rows = allocate(
                    Buffer("signal", signal), lag + steps, engine.batch, padded(program.widths[signal]), dtype=dtype
                )
                if lag:
                    _fill(rows[:lag], past)
            buffers[Buffer("signal", signal)] = rows
        engine.run(self.schedule.forward(needs), buffers, chunk.start, chunk.stop)
        return buffers

    def forward(self, keep: bool) -> list[Tensor]:
        """The results, in the order of `result_keys`. `keep` prepares for a backward pass."""
        program, engine, widths, lags = self.program, self.engine, self.program.widths, self.program.lags
        for name, table in self.schedule.tables.items():
            self.tables[Buffer("table", name)] = table.values(self._learned(name), engine.device, engine.pads_cells)
        state = {name: self.given["state", name] for name in program.groups}
        history = {s: self.given["history", s] for s in program.delayed if ("history", s) in self.given}
        recorded = [engine.empty(self.steps, engine.batch, widths[s]) for s in program.recorded]
        length = self.chunk_steps(keep)
        buffers: dict[Buffer, Tensor] = {}
        for start in range(0, self.steps, length):
            chunk = _Chunk(start, min(start + length, self.steps), state, history)
            last = chunk.stop == self.steps
            buffers = self._advance(chunk, self.needs if last else Needs(), buffers)
            for signal, values in zip(program.recorded, recorded, strict=True):
                rows = _cut(buffers[Buffer("signal", signal)][lags[signal] :], widths[signal])
                # PyTorch converts bytes several times as fast as booleans.
                values[start : chunk.stop] = rows.view(torch.uint8) if rows.dtype == torch.bool else rows
            state = {name: buffers.pop(Buffer("carry", name)) for name in program.groups}
            history = {s: _cut(buffers[Buffer("signal", s)][-lags[s] :], widths[s]) for s in program.delayed}
            history = {s: _copy(x, torch.float32 if last else x.dtype) for s, x in history.items()}
            if keep:
                chunk.buffers = buffers if last else None
                self.chunks.append(chunk)
        final = (_cut(x, group.size).clone() for name, group in program.groups.items() for x in state[name].unbind())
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
        """The gradients of `wanted`. A tape in one piece stays for as long as autograd retains its graph."""
        retained = len(self.chunks) == 1 and torch._C._autograd._get_current_graph_task_keep_graph()
        program, engine, needs = self.program, self.engine, self.needs
        outside = frozenset(name for role, name in cotangents if role != "state")
        work = self.schedule.backward(needs, outside)
        carry = {}
        for name in needs.groups:
            carry[name] = self._carry(len(self.schedule.rules[name].backward.carry), program.groups[name].size).zero_()
        for (role, name), cotangent in cotangents.items():
            if role == "state" and name[0] in carry:
                _cut(carry[name[0]][name[1]], cotangent.shape[1]).copy_(cotangent)
        d_inputs = {s: engine.empty(self.steps, engine.batch, padded(program.widths[s])) for s in needs.inputs}
        buffers: dict[Buffer, Tensor] = {}
        for chunk in reversed(self.chunks):
            buffers = dict(chunk.buffers or self._advance(chunk, needs, buffers))
            chunk.buffers = chunk.buffers if retained else None
            buffers |= {Buffer("carry", name): x for name, x in carry.items()}
            buffers |= {Buffer("d_input", s): x[chunk.start : chunk.stop] for s, x in d_inputs.items()}
            buffers |= {Buffer("given", s): self._outside(cotangents, s, chunk.start, chunk.stop) for s in outside}
            engine.run(work, buffers, chunk.start, chunk.stop)
        if self.spare is not None and not retained:
            self.spare |= {buffer: x for buffer, x in buffers.items() if buffer.kind == "tape"}

        found: dict[Key, Tensor | None] = {}
        for name, sums in carry.items():
            group = program.groups[name]
            if ("state", name) in self.wanted:
                d_state = _cut(sums[: len(group.states)], group.size)
                found["state", name] = d_state.sum_to_size(self.given["state", name].shape)
            if len(sums) > len(group.states) and any(("learned", k) in self.wanted for k in group.learned):
                d_rows = _cut(sums[len(group.states) :], group.size).sum(1)
                gradients = self.schedule.tables[name].gradients(self._learned(name), d_rows)
                found |= {("learned", k): gradient for k, gradient in gradients.items()}
        for role, name in self.wanted:
            if role == "input" and Buffer("d_input", name) in work.widths:
                found[role, name] = _cut(d_inputs[name], program.widths[name])
            elif role == "history":
                found[role, name] = self._history_gradient(cotangents, name)
        found |= {("weight", link): gradient for link, gradient in engine.weight_gradients().items()}
        return [found.get(key) for key in self.wanted]

    def _history_gradient(self, cotangents: Mapping[Key, Tensor], signal: str) -> Tensor:
        total = self._outside(cotangents, signal, -self.program.lags[signal], 0)
        for name, link in self.program.links.items():
            if link.source == signal and link.delay:
                size = self.program.groups[link.target].size
                push = _cut(self.engine.first_steps(self.schedule.pushes[name], link.delay), size)
                total[-link.delay :] += push @ self.engine.weight(name).T if link.weighted else push
        return total


def _readable(x: Tensor | Stream) -> bool:
    """Whether the kernels can read an input where it is."""
    return isinstance(x, Tensor) and x.dtype in _READ_TYPES and x.stride(2) == 1


def _cut(x: Tensor, width: int) -> Tensor:
    """`x` without its padding."""
    return x if x.shape[-1] == width else x[..., :width]


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _fill(target: Tensor, values: Tensor | None) -> None:
    """Copy `values`, with zeros for what they lack."""
    if values is None or values.shape[-1] < target.shape[-1]:
        target.zero_()
    if values is not None:
        _cut(target, values.shape[-1]).copy_(values)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: FusedScan, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.scan = scan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x for x in scan.given.values() if isinstance(x, Tensor) and not x.is_inference()))
        return tuple(scan.forward(keep=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> Sequence[Tensor | None]:
        ctx.saved_tensors  # noqa: B018  (reading them raises if one has changed since the forward pass)
        scan: FusedScan = ctx.scan
        given = {key: g for key, g in zip(scan.result_keys(), cotangents, strict=True) if g is not None}
        if not given:
            return [None] * (1 + len(scan.wanted))
        if not torch.is_autocast_enabled(scan.engine.device.type):
            return None, *scan.backward(given)
        with torch.autocast(scan.engine.device.type, enabled=False):
            return None, *scan.backward(given)
