"""Describes how a program will run: its stages, each link's algorithm, its memory and its generated source."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch

from snn.kernels.cache import saved_source
from snn.kernels.fused.padding import ceil_div, padded
from snn.kernels.fused.passes import Pass, Stage, WeightGradient
from snn.kernels.fused.run import FusedScan
from snn.kernels.fused.schedule import Needs
from snn.kernels.program import Key, Name, Program, Role, Tensors
from snn.kernels.scan import engine_of, schedule_of


def explain(
    program: Program,
    weights: Tensors,
    learned: Tensors,
    *,
    steps: int,
    batch: int,
    device: torch.device,
    backend: str,
    memory_budget: int | None = None,
) -> Iterator[str]:
    """Lines of text on a scan of this size. Its backward pass is that of the tensors that require gradients."""
    if backend == "reference":
        for number, groups in enumerate(program.stages, 1):
            yield from ("", _heading(program, number, groups))
            yield from (f"  {_link(program, name)}" for group in groups for name in program.incoming[group])
        yield from ("", "Every step runs in PyTorch, and autograd keeps all its values. No source is generated.")
        return

    # The scan is never run, so it needs only the shapes of its inputs and the device of its state.
    arguments: dict[Key, torch.Tensor] = {(Role.WEIGHT, name): x for name, x in weights.items()}
    arguments |= {(Role.LEARNED, name): x for name, x in learned.items()}
    arguments |= {(Role.STATE, name): torch.empty(0, device=device) for name in program.groups}
    for name, width in program.inputs.items():
        arguments[Role.INPUT, name] = torch.empty(steps, batch, width, dtype=torch.bool, device="meta")
    scan = FusedScan(schedule_of(program), engine_of(backend), arguments, memory_budget)
    needs = scan.schedule.needs(tuple(key for key, x in arguments.items() if x.requires_grad))
    passes = scan.schedule.forward(needs), scan.schedule.backward(needs, frozenset(program.recorded))

    for number, groups in enumerate(program.stages, 1):
        yield from ("", _heading(program, number, groups))
        for name in (name for group in groups for name in program.incoming[group]):
            yield f"  {_link(program, name)}"
            yield from (f"    {line}" for work in passes for line in _algorithms(scan, work, name))
        for work in passes:
            for stage in (stage for stage in work.stages if stage.updates and stage.updates[0].group in groups):
                direction = "backward" if work.backward else "forward"
                yield f"  GPU scheme, {direction}: {_scheme(work, stage, device)}"
                for source in dict.fromkeys(scan.engine.sources(work, stage)):
                    yield f"  Source, {direction}: {_saved(source)}"
    yield from ("", *_memory(scan, needs))


def _heading(program: Program, number: int, groups: tuple[Name, ...]) -> str:
    recurrent = any(name in program.recurrent for group in groups for name in program.incoming[group])
    sizes = ", ".join(f"{group} ({program.groups[group].size:,})" for group in groups)
    return f"Stage {number}, {'recurrent' if recurrent else 'feed-forward'}: {sizes}"


def _link(program: Program, name: Name) -> str:
    link = program.links[name]
    shape = " " + " x ".join(map(str, program.weight_shapes[name])) if name in program.weight_shapes else ""
    delay = f", delay of {link.delay} step{'s' * (link.delay > 1)}" if link.delay else ""
    if link.kind.spread:
        delay = f", delays of {link.delay} to {link.longest_delay} steps"
    return f"Link {name}: {link.source} -> {link.target}, {type(link.kind).__name__}{shape}{delay}"


def _algorithms(scan: FusedScan, work: Pass, link: Name) -> Iterator[str]:
    for stage in work.stages:
        for operation in stage.link_operations:
            if operation.name == link:
                product = "transpose" if work.backward else "product"
                method = "weight gradient" if isinstance(operation, WeightGradient) else product
                yield f"{method}: {scan.engine.algorithm(work, stage, operation)}"


def _scheme(work: Pass, stage: Stage, device: torch.device) -> str:
    if find_spec("triton") is None:
        return "unknown, since Triton is not installed"
    from snn.kernels.gpu.sweep import Sweep

    scheme = Sweep(work, stage, device).tiling.scheme
    return f"{scheme.name.capitalize()}{' on an H100' * (device.type != 'cuda')} ({scheme.value})"


def _saved(source: str) -> str:
    try:
        return str(saved_source(source))
    except OSError as error:
        return f"it cannot be written to the cache folder ({error.strerror})"


def _memory(scan: FusedScan, needs: Needs) -> Iterator[str]:
    program, schedule, steps, batch = scan.program, scan.schedule, scan.steps, scan.engine.batch

    def in_words(each_sample: int) -> str:
        size = batch * each_sample
        return f"{size / 1e6:,.2f} MB" if size >= 1e5 else f"{size / 1e3:,.1f} kB"

    def signals(length: int) -> int:
        rows = {s: scan.engine.signal_row(s, s in schedule.binary) for s in program.owners}
        return sum((program.lags[s] + length) * width * dtype.itemsize for s, (width, dtype) in rows.items())

    def chunks(length: int) -> str:
        return "in one chunk" if length >= steps else f"in chunks of {length:,} steps"

    state = 4 * sum(len(group.states) * padded(group.size) for group in program.groups.values())
    yield "Memory for signals, state and the tape, besides inputs, weights and the products' working space:"
    length = min(scan.chunk_steps(keep=False), steps)
    yield f"  Without gradients: {in_words(state + signals(length))}, {chunks(length)}"
    if needs.groups:
        length = min(scan.chunk_steps(keep=True), steps)
        tape = 4 * sum(schedule.rules[name].tape * padded(program.groups[name].size) for name in needs.groups)
        total = ceil_div(steps, length) * state + signals(length) + length * tape
        again = ", each run again in the backward pass" * (length < steps)
        yield f"  With gradients: {in_words(total)}, {chunks(length)}{again}"
    if program.recorded:
        yield f"  Recorded signals: {in_words(4 * steps * sum(program.widths[s] for s in program.recorded))}"
