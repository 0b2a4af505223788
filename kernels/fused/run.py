"""A fused scan as one autograd node: chunks of time, checkpoints, delay histories and gradients, for any engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from snn.kernels.fused.engine import Buffers, Engine, with_taps
from snn.kernels.fused.padding import fill, padded, unpadded
from snn.kernels.fused.passes import Buffer, Holds
from snn.kernels.fused.schedule import Needs, Schedule
from snn.kernels.links import Identity
from snn.kernels.private.pytorch import retains_graph
from snn.kernels.program import Key, Name, Result, Role, Stream, Tensors, fitted, read_stream

_READ_TYPES = (torch.bool, torch.uint8, torch.float32)


def autocasts_to_bfloat16(device: torch.device) -> bool:
    return torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.bfloat16


@dataclass
class _Chunk:
    """Steps `[start, stop)`, what they start from, and their tape if it was kept."""

    start: int
    stop: int
    state: Tensors
    history: Tensors
    weights: Tensors
    """Those of the plastic links."""
    buffers: Buffers | None = None


class FusedScan:
    """One call of a scan. A history that is not given is silence."""

    def __init__(
        self,
        schedule: Schedule,
        engine: type[Engine],
        arguments: dict[Key, Any],
        budget: int | None,
        bfloat16: bool = False,
    ) -> None:
        self.schedule, self.program, self.arguments = schedule, schedule.program, arguments
        self.steps, batch, _ = arguments[Role.INPUT, next(iter(self.program.inputs))].shape
        weights = {name: x for (role, name), x in arguments.items() if role is Role.WEIGHT}
        self.plastic = {name: weights.pop(name) for name in self.program.plastic}
        """The plastic links' weights: at first those that were given, and after the run those that it left."""
        device = arguments[Role.STATE, next(iter(self.program.groups))].device
        self.engine = engine(self.program, weights, self.steps, batch, device)
        self.engine.bfloat16 = bfloat16 or autocasts_to_bfloat16(device)
        self.budget = budget
        self.wanted: tuple[Key, ...] = ()
        self.needs = Needs()
        self.spare = schedule.spare if self.engine.keeps_tape else None
        self.chunks: list[_Chunk] = []
        self.tables: Buffers = {}
        self.events: dict[Name, list[Tensor]] = {signal: [] for signal in self.program.listed}
        self.progress: Callable[[int], None] | None = None
        self.sample_after: Sequence[int] = ()
        self.sampled: Tensors = {}

    def __call__(self, progress: Callable[[int], None] | None = None, sample_after: Sequence[int] = ()) -> Result:
        self.progress, self.sample_after = progress, sample_after
        if torch.is_grad_enabled():
            self.wanted = tuple(key for key, x in self.arguments.items() if isinstance(x, Tensor) and x.requires_grad)
        if self.wanted:
            self.needs = self.schedule.needs(self.wanted)
            outputs = iter(_Node.apply(self, *(self.arguments[key] for key in self.wanted)))
        else:
            with torch.no_grad():
                outputs = iter(self.forward(keep=False))
        return Result(
            {signal: next(outputs) for signal in self.program.recorded},
            {name: tuple(islice(outputs, len(group.states))) for name, group in self.program.groups.items()},
            dict(zip(self.program.delayed, outputs, strict=True)),
            {signal: torch.cat(self.events.pop(signal), 1) for signal in self.program.listed},
            self.plastic,
            self.sampled,
        )

    def result_keys(self) -> list[Key]:
        program = self.program
        keys: list[Key] = [(Role.RECORDED, signal) for signal in program.recorded]
        keys += [(Role.STATE, (name, i)) for name, group in program.groups.items() for i in range(len(group.states))]
        return keys + [(Role.HISTORY, signal) for signal in program.delayed]

    def chunk_steps(self, keep: bool) -> int:
        """How many steps run at a time. `keep` means that a backward pass may follow."""
        engine, step = self.engine, self.engine.batch * self.program.step_bytes
        # Each chunk works through a link's spread again, and keeps a history that long. Shorter chunks would save
        # little memory, and their time would grow with the longest delay.
        least = 1 + 4 * self.program.spread if self.budget is None else 1
        if not keep:
            inputs, lags = self.program.inputs, self.program.lags
            copied = sum(
                n for name, n in inputs.items() if lags.get(name) or not _readable(self.arguments[Role.INPUT, name])
            )
            fitting = engine.chunk_bytes // (engine.batch * engine.untaped_bytes(copied, self.schedule.binary))
            return max(fitting if self.budget is None else min(fitting, self.budget // step), least)
        budget = engine.memory_budget if self.budget is None else self.budget
        if step * self.steps <= budget:
            return self.steps
        # Checkpoints grow with the number of chunks, so the least memory is near the square root.
        return max(min(engine.recompute_bytes, budget) // step, int(self.steps**0.5), least)

    def read_again(self) -> list[Tensor]:
        """The arguments that must not change before the backward pass.

        An input that is only passed on as a drive may, as in `h += layer(h)`, unless chunks will be run again.
        """
        multiplied = {link.source for link in self.program.links.values() if type(link.kind) is not Identity}
        return [
            x
            for (role, name), x in self.arguments.items()
            if isinstance(x, Tensor) and not x.is_inference()
            if role is not Role.INPUT or name in multiplied or len(self.chunks) > 1
        ]

    def _learned(self, group: Name) -> Tensors:
        return {name: self.arguments[Role.LEARNED, name] for name in self.program.groups[group].learned}

    def _read(self, name: Name, start: int, stop: int) -> Tensor:
        source: Tensor | Stream = self.arguments[Role.INPUT, name]
        if not isinstance(source, Tensor):
            x = read_stream(name, source, start, stop, self.engine.device)
        else:
            x = source if stop - start == self.steps else source[start:stop]
        return x if _readable(x) else (x if x.dtype in _READ_TYPES else x.float()).contiguous()

    def _carry(self, planes: int, size: int) -> Tensor:
        return self.engine.empty(planes, self.engine.batch, padded(size) if self.engine.pads_cells else size)

    def _advance(self, chunk: _Chunk, needs: Needs, spare: Mapping[Buffer, Tensor], recordings: Tensors) -> Buffers:
        """Run a chunk. `spare` is a finished chunk's buffers, whose memory is already mapped and in the cache.

        The chunk writes its steps of `recordings` itself.
        """

        def allocate(buffer: Buffer, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            old = spare.get(buffer)
            if old is None and self.spare is not None:
                old = self.spare.pop(buffer, None)
            make: Any = engine.sequence if buffer.holds is Holds.SIGNAL else engine.empty
            buffers[buffer] = old if old is not None and old.shape == shape else make(*shape, dtype=dtype)
            return buffers[buffer]

        program, engine, steps = self.program, self.engine, chunk.stop - chunk.start
        buffers = dict(self.tables)
        for name, group in program.groups.items():
            if (carry := chunk.state[name]) is not spare.get(Buffer(Holds.CARRY, name)):
                carry = self._carry(len(group.states), group.size)
                fill(carry, chunk.state[name])
            buffers[Buffer(Holds.CARRY, name)] = carry
            if name in needs.groups and (planes := self.schedule.rules[name].tape):
                allocate(Buffer(Holds.TAPE, name), planes, steps, engine.batch, padded(group.size))
        for name, weights in chunk.weights.items():
            if weights is not spare.get(Buffer(Holds.PLASTIC, name)):
                weights = engine.empty(engine.batch, weights.shape[1]).copy_(weights)
            buffers[Buffer(Holds.PLASTIC, name)] = weights
        for signal, lag in program.lags.items():
            past = chunk.history.get(signal)
            if signal in program.inputs:
                rows = self._read(signal, chunk.start, chunk.stop)
                if lag:
                    rows = torch.cat([rows.new_zeros(lag, *rows.shape[1:]) if past is None else past, rows])
            elif signal in recordings:
                rows = recordings[signal][chunk.start : chunk.stop]
            else:
                length, dtype = engine.signal_row(signal, signal in self.schedule.binary)
                rows = allocate(Buffer(Holds.SIGNAL, signal), lag + steps, engine.batch, length, dtype=dtype)
                if lag:
                    engine.write_signal(rows[:lag], past)
            buffers[Buffer(Holds.SIGNAL, signal)] = rows
        in_place = frozenset(s for s in self.schedule.drive_inputs if _is_aligned(buffers[Buffer(Holds.SIGNAL, s)]))
        engine.run(self.schedule.forward(needs, in_place), buffers, chunk.start, chunk.stop)
        for signal in recordings:  # a result that its own autograd node held would never be freed
            del buffers[Buffer(Holds.SIGNAL, signal)]
        return buffers

    def forward(self, keep: bool) -> list[Tensor]:
        """The results, in the order of `result_keys`. `keep` prepares for a backward pass."""
        program, engine, widths, lags = self.program, self.engine, self.program.widths, self.program.lags
        for name, table in self.schedule.tables.items():
            self.tables[Buffer(Holds.TABLE, name)] = table.values(self._learned(name), engine.device, engine.pads_cells)
        for buffer, table in self.schedule.rule_tables.items():
            self.tables[buffer] = table.values({}, engine.device, engine.pads_cells)
        state = {name: self.arguments[Role.STATE, name] for name in program.groups}
        history = {s: self.arguments[Role.HISTORY, s] for s in program.delayed if (Role.HISTORY, s) in self.arguments}
        recorded = [engine.empty(self.steps, engine.batch, widths[s]) for s in program.recorded]
        direct = {s: x for s, x in zip(program.recorded, recorded, strict=True) if s in self.schedule.written_in_place}
        length = self.chunk_steps(keep)
        buffers: Buffers = {}
        samples = {step: i for i, step in enumerate(self.sample_after)}
        for name, weights in self.plastic.items() if samples else ():
            self.sampled[name] = engine.empty(len(samples), engine.batch, weights.shape[1])
        for start, stop in pairwise(sorted({*range(0, self.steps, length), *samples, self.steps})):
            chunk = _Chunk(start, stop, state, history, self.plastic)
            last = chunk.stop == self.steps
            buffers = self._advance(chunk, self.needs if last else Needs(), buffers, direct)
            for signal, values in zip(program.recorded, recorded, strict=True):
                if signal in direct:
                    continue
                rows = engine.read_signal(buffers[Buffer(Holds.SIGNAL, signal)][lags[signal] :], widths[signal])
                # PyTorch converts bytes several times as fast as booleans.
                values[start : chunk.stop] = rows.view(torch.uint8) if rows.dtype == torch.bool else rows
            for signal, events in self.events.items():
                events.append(
                    engine.events(buffers[Buffer(Holds.SIGNAL, signal)][lags[signal] :], widths[signal], start)
                )
            state = {name: buffers[Buffer(Holds.CARRY, name)] for name in program.groups}
            self.plastic = {name: buffers[Buffer(Holds.PLASTIC, name)] for name in self.plastic}
            for name, sampled in self.sampled.items() if stop in samples else ():
                sampled[samples[stop]] = self.plastic[name]
            if keep:  # a backward pass may start from this state, so the next chunk must not advance it in place
                buffers = {k: x for k, x in buffers.items() if k.holds not in (Holds.CARRY, Holds.PLASTIC)}
            history = {
                s: engine.read_signal(buffers[Buffer(Holds.SIGNAL, s)][-lags[s] :], widths[s]) for s in program.delayed
            }
            history = {s: _copy(x, torch.float32 if last else x.dtype) for s, x in history.items()}
            if keep:
                chunk.buffers = buffers if last else None
                self.chunks.append(chunk)
            if self.progress:
                self.progress(chunk.stop)
        final = (
            unpadded(x, group.size).clone() for name, group in program.groups.items() for x in state[name].unbind()
        )
        return [*recorded, *final, *history.values()]

    def _d_result(self, cotangents: Mapping[Key, Tensor], signal: Name, start: int, stop: int) -> Tensor:
        """The cotangent of steps `[start, stop)` of a signal from its recording and from the history we returned."""
        recorded, tail = cotangents.get((Role.RECORDED, signal)), cotangents.get((Role.HISTORY, signal))
        if recorded is not None and tail is None and start >= 0:
            rows = recorded[start:stop]
            return rows if _is_aligned(rows) else self.engine.empty(*rows.shape).copy_(rows)
        total = self.engine.empty(stop - start, self.engine.batch, self.program.widths[signal]).zero_()
        if recorded is not None and start >= 0:
            total += recorded[start:stop]
        if tail is not None and (overlap := stop - (first := self.steps - len(tail))) > 0:
            piece = tail[max(start - first, 0) : overlap]
            total[-len(piece) :] += piece
        return total

    def backward(self, cotangents: Mapping[Key, Tensor], retain: bool) -> list[Tensor | None]:
        """The gradients of `wanted`. A tape in one piece stays for as long as autograd retains its graph."""
        retained = len(self.chunks) == 1 and retain
        program, engine, needs = self.program, self.engine, self.needs
        results = frozenset(name for role, name in cotangents if role is not Role.STATE)
        work = self.schedule.backward(needs, results)
        carry = {}
        for name in needs.groups:
            carry[name] = self._carry(len(self.schedule.rules[name].backward.carry), program.groups[name].size).zero_()
        for (role, name), cotangent in cotangents.items():
            if role is Role.STATE and name[0] in carry:
                unpadded(carry[name[0]][name[1]], cotangent.shape[1]).copy_(cotangent)
        d_inputs = {s: engine.empty(self.steps, engine.batch, padded(program.widths[s])) for s in needs.inputs}
        buffers: Buffers = {}
        for chunk in reversed(self.chunks):
            buffers = dict(chunk.buffers or self._advance(chunk, needs, buffers, {}))
            chunk.buffers = chunk.buffers if retained else None
            buffers |= {Buffer(Holds.CARRY, name): x for name, x in carry.items()}
            buffers |= {Buffer(Holds.D_INPUT, s): x[chunk.start : chunk.stop] for s, x in d_inputs.items()}
            buffers |= {
                Buffer(Holds.D_RESULT, s): self._d_result(cotangents, s, chunk.start, chunk.stop) for s in results
            }
            engine.run(work, buffers, chunk.start, chunk.stop)
        if self.spare is not None and not retained:
            self.spare |= {buffer: x for buffer, x in buffers.items() if buffer.holds is Holds.TAPE}

        found: dict[Key, Tensor | None] = {}
        for name, sums in carry.items():
            group = program.groups[name]
            if (Role.STATE, name) in self.wanted:
                d_state = unpadded(sums[: len(group.states)], group.size)
                found[Role.STATE, name] = d_state.sum_to_size(self.arguments[Role.STATE, name].shape)
            if len(sums) > len(group.states) and any((Role.LEARNED, k) in self.wanted for k in group.learned):
                d_rows = unpadded(sums[len(group.states) :], group.size).sum(1)
                gradients = self.schedule.tables[name].gradients(self._learned(name), d_rows)
                found |= {(Role.LEARNED, k): gradient for k, gradient in gradients.items()}
        for role, name in self.wanted:
            if role is Role.INPUT and Buffer(Holds.D_INPUT, name) in work.widths:
                found[role, name] = unpadded(d_inputs[name], program.widths[name])
            elif role is Role.HISTORY:
                found[role, name] = self._history_gradient(cotangents, name)
        found |= {(Role.WEIGHT, link): gradient for link, gradient in engine.weight_gradients().items()}
        return [found.get(key) for key in self.wanted]

    def _history_gradient(self, cotangents: Mapping[Key, Tensor], signal: Name) -> Tensor:
        total = self._d_result(cotangents, signal, -self.program.lags[signal], 0)
        for name, link in self.program.links.items():
            if link.source == signal and (lag := link.longest_delay):
                size, spread = self.program.groups[link.target].size, link.kind.spread
                d_drive = unpadded(self.engine.first_steps(self.schedule.d_drives[name], lag), size)
                if spread:  # what a quicker connection delivered before the run began has no gradient here
                    d_drive = torch.cat([d_drive.new_zeros(spread, *d_drive.shape[1:]), d_drive])
                d_drive = with_taps(d_drive, spread, later=True)
                weight = self.engine.prepared_weight(name)
                if link.kind.linear:
                    d_past = link.kind.transpose(d_drive, weight)
                else:
                    past = self.arguments[Role.HISTORY, signal][-lag:].flatten(0, 1)
                    d_past = link.kind.transpose_at(past, d_drive, weight)
                d_past = fitted(name, "transpose", d_past, (len(d_drive), total.shape[-1]))
                total[-lag:] += d_past.unflatten(0, (lag, -1))
        return total


def _readable(x: Tensor | Stream) -> bool:
    """Whether the kernels can read an input where it is."""
    return isinstance(x, Tensor) and x.dtype in _READ_TYPES and x.stride(2) == 1


def _is_aligned(x: Tensor) -> bool:
    """Whether an update can read a tensor as it would one of the engine's own buffers."""
    return x.dtype == torch.float32 and x.is_contiguous() and x.data_ptr() % 16 == 0


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: FusedScan, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.scan, results = scan, scan.forward(keep=True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*scan.read_again())
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Sequence[Tensor | None]:
        ctx.saved_tensors  # noqa: B018  (reading them raises if one has changed since the forward pass)
        scan: FusedScan = ctx.scan
        d_results = {key: g for key, g in zip(scan.result_keys(), cotangents, strict=True) if g is not None}
        if not d_results:
            return [None] * (1 + len(scan.wanted))
        if not (retain := retains_graph()):
            del ctx.scan  # a loss that is kept must not keep the inputs
        device, creates_graph = scan.engine.device.type, torch.is_grad_enabled()
        if not creates_graph and not torch.is_autocast_enabled(device):
            return None, *scan.backward(d_results, retain)
        with torch.no_grad(), torch.autocast(device, enabled=False):
            gradients = scan.backward(d_results, retain)
        if creates_graph:
            sources = *(scan.arguments[key] for key in scan.wanted), *d_results.values()
            gradients = [None if g is None else _FirstOrder.apply(g, *sources) for g in gradients]
        return None, *gradients


class _FirstOrder(torch.autograd.Function):
    """Ties a gradient to what it depends on. Differentiating it is then an error, rather than silently zero."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "the fused kernels cannot differentiate twice; use backend='reference', and accelerate=False in OverTime"
        )
