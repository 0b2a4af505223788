"""Executes passes on the CPU: one job of the machine for each chunk, or for each segment of it."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from snn.kernels.cpu import memory, spikes
from snn.kernels.cpu.assemble import Assembly, CpuHolds, Limits, image_limits
from snn.kernels.cpu.division import Division, divide, strips_for
from snn.kernels.cpu.emit import update_source
from snn.kernels.cpu.gating import with_gates
from snn.kernels.cpu.links import FAST_FORMS
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.machine import STRIP_BYTES
from snn.kernels.cpu.records import BITS, BOOLEANS, PACKED, BufferRecord, Job
from snn.kernels.cpu.segments import Compiled, Segment, Stepwise
from snn.kernels.cpu.sharing import OFFER_BYTES
from snn.kernels.cpu.threads import launcher, sharing_functions
from snn.kernels.fused.engine import PYTORCH_FORM, Buffers, Engine, rows_of, source_rows
from snn.kernels.fused.padding import ceil_div, padded
from snn.kernels.fused.passes import Buffer, Holds, LinkOperation, Pass, Stage, View, WeightGradient, windows
from snn.kernels.links import Identity
from snn.kernels.native import MOVABLE_BYTES, may_be_repeated, run_native
from snn.kernels.program import Link, Name, Program, Tensors

_THREAD_START = 1 << 18  # as bytes of state that a thread could advance in that time
_WORTH_HELPERS = 1 << 22  # multiply-adds, if the sources are dense
_SIGNALS_SHARE = 3  # longer chunks run no faster, so signals get only a third of a chunk's bytes


_fast_links: WeakKeyDictionary[Program, dict[Name, CpuLink]] = WeakKeyDictionary()
_bit_signals: WeakKeyDictionary[Program, frozenset[Name] | None] = WeakKeyDictionary()
_gated_passes: WeakKeyDictionary[Pass, dict[frozenset[Name], Pass]] = WeakKeyDictionary()
_divisions: WeakKeyDictionary[Pass, dict[tuple[object, ...], Division]] = WeakKeyDictionary()


class CpuEngine(Engine):
    spike_dtype = torch.bool
    pads_cells = True
    memory_budget = 512 << 20
    chunk_bytes = recompute_bytes = 24 << 20

    def __init__(self, program: Program, weights: Tensors, steps: int, batch: int, device: torch.device) -> None:
        super().__init__(program, weights, steps, batch, device)
        self.keeps_tape = not may_be_repeated()
        self._links = _fast_links.setdefault(program, {})
        self._lasting: dict[Buffer, tuple[Tensor, BufferRecord]] = {}
        """The engine's own buffers that last from chunk to chunk."""
        self._arena: Tensor | None = None
        """The threads' own memory, which each job reuses."""
        self._rings_ready_for: int | None = None
        """The step whose delayed input the drives' ring buffers hold."""
        # Each slice of the batch costs a thread's start and a copy of the gradients, so it must have more work than
        # that. Threads without a slice can still help with large products.
        threads, rows, size = torch.get_num_threads(), steps * batch, sum(map(Tensor.numel, weights.values()))
        self._slices = min(threads, batch, 1 + rows * program.step_bytes // (4 * size + _THREAD_START))
        self._threads = threads if rows * size > _WORTH_HELPERS else self._slices
        # Or threads can take strips of the cells, which needs no copy of anything.
        self._most_strips = min(threads, 1 + rows * program.step_bytes // (4 * _THREAD_START))
        self._limits = Limits()
        images = {k for k, link in program.links.items() if FAST_FORMS.get(type(link.kind), CpuLink).by_image}
        if images or all(type(link.kind) is Identity for link in program.links.values()):
            others = sum(weight.nbytes for name, weight in weights.items() if name not in images)
            self._limits = image_limits(program.step_bytes, others, bool(program.recurrent - images))

    def untaped_bytes(self, copied: int, binary: frozenset[Name]) -> int:
        """Only signals and copied inputs last a whole chunk, unless PyTorch runs a link."""
        if self._bits is None:
            return self.program.step_bytes
        rows = (self.signal_row(signal, signal in binary) for signal in self.program.owners)
        return max(_SIGNALS_SHARE * sum(length * dtype.itemsize for length, dtype in rows) + copied, 1)

    @property
    def _bits(self) -> frozenset[Name] | None:
        """The signals that are stored as bits if they are binary, or None if a link runs outside the machine."""
        if self.program not in _bit_signals:
            links = self.program.links.items()
            is_compiled = all(type(link.kind) in FAST_FORMS and not self._on_chunks(name, link) for name, link in links)
            _bit_signals[self.program] = spikes.read_as_events(self.program) if is_compiled else None
        return _bit_signals[self.program]

    def _cell_bits(self, work: Pass) -> dict[Buffer, int]:
        return {b: 1 if b.holds is Holds.SIGNAL and b.name in (self._bits or ()) else 8 for b in work.binary}

    def signal_row(self, signal: Name, binary: bool) -> tuple[int, torch.dtype]:
        if binary and signal in (self._bits or ()):
            return spikes.words_in(self.program.widths[signal]), spikes.WORDS
        return super().signal_row(signal, binary)

    def write_signal(self, rows: Tensor, values: Tensor | None) -> None:
        if rows.dtype == spikes.WORDS and values is not None:
            return spikes.pack(rows, values)
        return super().write_signal(rows, values)

    def read_signal(self, rows: Tensor, width: int) -> Tensor:
        return spikes.unpack(rows, width) if rows.dtype == spikes.WORDS else super().read_signal(rows, width)

    def events(self, rows: Tensor, width: int, first_step: int) -> Tensor:
        list_events = super().events if rows.is_floating_point() else spikes.spike_events
        return list_events(rows, width, first_step)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return memory.empty(*shape, dtype=dtype)

    def sequence(self, steps: int, batch: int, width: int, *, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._slices == 1:
            return super().sequence(steps, batch, width, dtype=dtype)
        return self.empty(batch, steps, width, dtype=dtype).transpose(0, 1)  # which keeps the slices apart

    def algorithm(self, work: Pass, stage: Stage, operation: LinkOperation) -> str:
        routine = self._routine(work, operation)
        return routine.description if routine else self._on_chunks(operation.name, operation.link) or PYTORCH_FORM

    def sources(self, work: Pass, stage: Stage) -> list[str]:
        return [update_source(update, self._cell_bits(work)) for update in stage.updates]

    def run(self, work: Pass, buffers: Buffers, start: int, stop: int) -> None:
        work = self._gated(work)
        division = self._divide(work)
        buffers = buffers | {buffer: self.whole_chunk(work, buffer, stop - start) for buffer in division.shared}
        if division.prologue and not work.backward and start != self._rings_ready_for:
            self._run_prologue(work, division.prologue, buffers, start)
        self._run_segments(work, division, division.segments, buffers, start, (0, stop - start))
        if division.prologue and work.backward and start == 0:
            self._run_prologue(work, division.prologue, buffers, start)
        self._rings_ready_for = None if work.backward else stop
        if (start == 0) if work.backward else (stop == self.steps):
            self._arena = None
        self.keep_first_steps(work, buffers)

    def _run_prologue(self, work: Pass, prologue: Assembly, buffers: Buffers, start: int) -> None:
        self._run_job(work, prologue, buffers, start, start - int(prologue.operations["spread"].max()), start)

    def _run_segments(
        self,
        work: Pass,
        division: Division,
        segments: Iterable[Segment],
        buffers: Buffers,
        chunk_start: int,
        rows: tuple[int, int],
    ) -> None:
        """Runs segments for a range of the chunk's rows."""
        for segment in segments:
            if isinstance(segment, Compiled):
                start, stop = chunk_start + rows[0], chunk_start + rows[1]
                self._run_job(work, division.assemblies[id(segment)], buffers, chunk_start, start, stop)
            elif isinstance(segment, Stepwise):
                for window in windows(rows[1], segment.window, work.backward):
                    self._run_segments(work, division, segment.segments, buffers, chunk_start, window)
            elif self._on_chunks(segment.name, segment.link):
                self._run_on_chunk(work, segment, buffers, *rows)
            else:
                self.run_in_pytorch(work, segment, buffers, *rows)

    def _run_on_chunk(self, work: Pass, operation: LinkOperation, buffers: Buffers, start: int, stop: int) -> None:
        name, x = operation.name, source_rows(work, buffers, operation, start, stop)
        fast, prepared = self._links[name], self.prepared_weight(name)
        if isinstance(operation, WeightGradient):
            d_drive = rows_of(work, buffers, View(operation.d_drive), start, stop)
            self.add_gradient(name, fast.chunk_gradient(x, d_drive, prepared, self.weights[name]))
        else:
            out = rows_of(work, buffers, View(operation.target), start, stop)
            fast.chunk_product(x, prepared, out, work.backward, operation.add)

    def first_steps(self, d_drive: Buffer, count: int) -> Tensor:
        return self._lasting[d_drive][0][:count] if d_drive in self._lasting else super().first_steps(d_drive, count)

    def weight_gradients(self) -> Tensors:
        lasting, self._lasting = self._lasting, {}
        sums = {buffer.name: x for buffer, (x, _) in lasting.items() if buffer.holds is CpuHolds.GRADIENT_SUMS}
        found = {name: self._links[name].gradient(x, self.weights[name]) for name, x in sums.items()}
        return super().weight_gradients() | found

    def _on_chunks(self, name: Name, link: Link) -> str | None:
        """What `CpuLink.on_chunks` says of a link, whose fast form this makes if need be."""
        program = self.program
        if name not in self._links:
            sources = program.widths[link.source]
            cells = program.groups[link.target].size if name in program.links else sources
            # Another thread may have been first, and its job may be reading that form's memory.
            self._links.setdefault(name, FAST_FORMS.get(type(link.kind), CpuLink)(link.kind, sources, cells))
        return self._links[name].on_chunks(name in program.recurrent)

    def _routine(self, work: Pass, operation: LinkOperation) -> Routine | None:
        """The compiled routine for an operation, if its kind of link has one."""
        if self._on_chunks(name := operation.name, operation.link):
            return None
        if isinstance(operation, WeightGradient):
            return self._links[name].weight_gradient()
        if not work.backward:
            return self._links[name].product()
        steps_at_once = 1 if name in self.program.recurrent else self.steps
        routine = self._links[name].transpose(ceil_div(self.batch, self._slices) * steps_at_once)
        return routine and self._links[name].cheaper_transpose(routine, operation.target in work.gated, self.bfloat16)

    def _gated(self, work: Pass) -> Pass:
        """The pass, with the gates that its routines read."""
        operations = work.link_operations if work.gated else ()
        links = frozenset(op.name for op in operations if (routine := self._routine(work, op)) and routine.gated)
        if links and links not in _gated_passes.setdefault(work, {}):
            _gated_passes[work][links] = with_gates(work, links)
        return _gated_passes[work][links] if links else work

    def _divide(self, work: Pass) -> Division:
        choice = [self._routine(work, operation) for operation in work.link_operations]
        known, key = _divisions.setdefault(work, {}), (*choice, self._most_strips, min(self.batch, self._most_strips))
        if key not in known:
            routines = dict(zip(work.link_operations, choice, strict=True))
            strips = strips_for(work, routines, self.batch, self._most_strips)
            known[key] = divide(work, routines, self._cell_bits(work), strips)
        return known[key]

    def _run_job(
        self, work: Pass, assembly: Assembly, buffers: Buffers, chunk_start: int, start: int, stop: int
    ) -> None:
        strips = assembly.strips
        slices = self._slices if strips == 1 else 1
        layout = assembly.layout(self.steps, self.batch, slices, self._limits)
        if self._arena is None or len(self._arena) < slices * strips * layout.part_bytes:
            self._arena = self.empty(slices * strips * layout.part_bytes, dtype=torch.uint8)
        arena = self._arena
        records, inputs = [], {}
        for place, buffer in enumerate(assembly.buffers):
            if buffer in buffers:
                records.append(_record_of(buffer, buffers[buffer]))
                is_input = buffer.holds is Holds.SIGNAL and buffer.name in self.program.inputs
                if is_input and buffers[buffer].nbytes >= MOVABLE_BYTES:
                    inputs[place] = buffer, buffers[buffer]
            elif private := layout.private.get(buffer):
                records.append(BufferRecord(arena.data_ptr() + private.address, *private[1:]))
            else:
                if buffer not in self._lasting:
                    self._lasting[buffer] = self._make(work, assembly, buffer, layout.block)
                records.append(self._lasting[buffer][1])
        table = np.array([*chain(*records)], np.int64).reshape(len(records), -1)
        offers = np.zeros(slices * strips * OFFER_BYTES, np.uint8)
        rounds = np.zeros(strips * STRIP_BYTES, np.uint8) if strips > 1 else None
        words = np.empty(len(Job._fields), np.int64)
        multiply, give_way, sleep = sharing_functions()
        words[:] = Job(
            slices_taken=0,
            slices_finished=0,
            idle_threads=0,
            address=words.ctypes.data,
            chunk_start=chunk_start,
            start=start,
            stop=stop,
            backward=work.backward,
            first_gradients=stop == self.steps,
            batch=self.batch,
            slices=slices,
            strips=strips,
            rounds=0 if rounds is None else rounds.ctypes.data,
            longest_wait=_longest_wait(layout.window * self.batch * self.program.step_bytes // strips),
            sleep=sleep,
            tile=layout.tile,
            block=layout.block,
            window=layout.window,
            buffers=table.ctypes.data,
            views=assembly.views.ctypes.data,
            view_count=assembly.views.shape[1],
            operations=assembly.operations.ctypes.data,
            operation_count=assembly.operations.shape[1],
            phases=assembly.phases.ctypes.data,
            phase_count=len(assembly.phases),
            workspace=arena.data_ptr(),
            workspace_bytes=layout.part_bytes,
            most_rows=layout.needed.rows,
            most_events=layout.needed.events,
            offers=offers.ctypes.data,
            multiply=multiply,
            give_way=give_way,
        )
        launch = launcher(words, self._threads if strips == 1 else strips, rounds)
        uses = table, offers, arena, assembly, self._links, {**buffers}, {**self._lasting}
        run_native(_following(table, inputs, launch) if inputs and may_be_repeated() else launch, uses)

    def _make(self, work: Pass, assembly: Assembly, buffer: Buffer, block: int) -> tuple[Tensor, BufferRecord]:
        """One of the engine's lasting buffers."""
        if buffer.holds is Holds.D_DRIVE:  # a ring of one block of steps, and of the later steps that delays read
            lead = work.scratch[buffer]
            ring = block + lead
            rows, end = self.sequence(ring, self.batch, memory.odd_pitch(work.widths[buffer])), self.steps % ring
            for past_the_end in rows[end : end + lead], rows[: max(end - block, 0)]:
                if len(past_the_end):
                    past_the_end.zero_()
            return rows, _record_of(buffer, rows)._replace(ring=ring)
        if buffer.holds is Holds.DRIVE:  # a ring of the present step, and of the later steps that delays add to
            rows = memory.scattered(self.batch, 1 + assembly.own[buffer], memory.odd_pitch(work.widths[buffer]))
            rows = rows.transpose(0, 1)
            return rows, _record_of(buffer, rows)._replace(ring=len(rows))
        if buffer.holds is CpuHolds.STRUCTURE:
            structure = self._links[buffer.name].structure(assembly.strips, self.weights.get(buffer.name))
            return (
                (_zeros(1), BufferRecord(0)) if structure is None else (structure, BufferRecord(structure.data_ptr()))
            )
        if buffer.holds is CpuHolds.GRADIENT_SUMS:
            sums = self._links[buffer.name].gradient_sums(self._slices)
            return sums, BufferRecord(sums.data_ptr(), row_stride=4 * sums.stride(1), thread_stride=4 * sums.stride(0))
        if buffer.holds is CpuHolds.ZEROS or buffer.name not in self.weights:
            zeros = _zeros(padded(max(work.widths.values())))
            return zeros, BufferRecord(zeros.data_ptr())
        weight, routine = self.weights[buffer.name].detach(), assembly.weight_routines[buffer]
        packed = self._links[buffer.name].packed_weight(routine, weight, self.steps * self.batch)
        return packed, BufferRecord(packed.data_ptr(), row_stride=packed.itemsize * packed.stride(0))


def _longest_wait(round_bytes: int) -> int:
    """In turns: about a millisecond, plus what a round on so many bytes of state may well take."""
    return (1 << 15) + round_bytes // 64


@cache
def _zeros(cells: int) -> Tensor:
    return torch.zeros(cells, dtype=torch.float32, device="cpu")


def _record_of(buffer: Buffer, x: Tensor) -> BufferRecord:
    """The record of a tensor, whose axes are those that `Holds` lists."""
    address, size, strides = x.data_ptr(), x.itemsize, x.stride()
    first, second = size * strides[0], size * strides[1]
    if buffer.holds is Holds.TABLE:
        return BufferRecord(address, plane_stride=first)
    if buffer.holds is Holds.PLASTIC:
        return BufferRecord(address, row_stride=first, sample_stride=first)
    if buffer.holds is Holds.CARRY:
        return BufferRecord(address, plane_stride=first, row_stride=second, sample_stride=second)
    if buffer.holds is Holds.TAPE:  # only the machine reads it, so it may order the rows as it likes
        row = size * x.shape[3]
        return BufferRecord(
            address, plane_stride=first, time_stride=PACKED, row_stride=row, sample_stride=x.shape[1] * row
        )
    element = BOOLEANS if x.dtype == torch.bool else BITS if x.dtype == spikes.WORDS else size
    return BufferRecord(address, element, time_stride=first, row_stride=second, sample_stride=second)


def _following(
    table: np.ndarray, inputs: dict[int, tuple[Buffer, Tensor]], launch: Callable[[], None]
) -> Callable[[], None]:
    """`launch`, after finding the inputs anew: by the time of a repeat, those tensors may have other memory."""

    def follow_and_launch() -> None:
        for place, (buffer, x) in inputs.items():
            table[place] = _record_of(buffer, x)
        launch()

    return follow_and_launch
