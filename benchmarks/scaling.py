"""How our memory and time scale, and how long a first result takes. Every figure comes from a fresh process.

Example: python -m benchmarks.scaling memory threads
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import Settings
from benchmarks.report import figure
from benchmarks.systems import OURS, SYSTEMS
from benchmarks.timing import seconds_of, time_calls
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS, Workload

PING, RLIF = WORKLOADS["ping"], WORKLOADS["rlif"]


def _fresh(settings: Settings, function: Callable, *arguments: Any, **environment: str) -> Any:
    with Worker(settings.device, settings.threads, environment) as worker:
        return worker.submit(function, settings, *arguments).result(settings.timeout)


def _peak_mb(settings: Settings, system: str, workload: Workload, mode: str) -> float:
    """A short run compiles first, so buffers that the long one allocates and keeps are counted."""
    SYSTEMS[system].build(replace(workload, steps=20), mode, settings.device).call()
    return SYSTEMS[system].build(workload, mode, settings.device).peak_bytes() / 1e6


def _train_ms(settings: Settings, workloads: Sequence[Workload], backend: str = "auto") -> list[float]:
    from benchmarks.systems.ours import OurRunner

    medians = []
    for workload in workloads:
        runner = OurRunner(replace(workload), "train", settings.device, backend=backend)
        runner.call()
        medians.append(1000 * statistics.median(runner.times(settings.seconds)))
    return medians


def _first_result_s(settings: Settings, workload: Workload) -> float:
    import torch  # noqa: F401  (the clock starts once torch has loaded)

    _ = workload.x, workload.weights
    return seconds_of(lambda: SYSTEMS[OURS].build(workload, "train", settings.device).call())


def _custom_ms(settings: Settings) -> list[float]:
    from benchmarks.custom_neuron import CopiedLif
    from benchmarks.systems.ours import OurRunner

    runners = [OurRunner(RLIF, "train", settings.device, neuron=neuron) for neuron in (None, CopiedLif())]
    built_in, custom = (float(runner.call().loss) for runner in runners)
    if abs(custom / built_in - 1) > RLIF.tolerance:
        raise RuntimeError(f"the custom neuron's loss is {custom}, and the built-in one's {built_in}")
    rounds = [[runner.times(settings.seconds / 4) for runner in runners] for _ in range(4)]  # in turns, against drift
    return [1000 * statistics.median(t for times in own for t in times) for own in zip(*rounds, strict=True)]


def _threads_ms(settings: Settings, workload: Workload) -> list[float]:
    import torch

    runner = SYSTEMS[OURS].build(workload, "train", "cpu")
    times: dict[int, list[float]] = {1: [], 2: []}
    for count in [*times] * 6:  # in turns, against drift
        torch.set_num_threads(count)
        times[count] += runner.times(settings.seconds / 2)
    return [1000 * statistics.median(own) for own in times.values()]


def memory(settings: Settings) -> Iterator[str]:
    """Peak training memory of ping at T = 10,000, beyond its input and weights."""
    ours, loop = (_fresh(settings, _peak_mb, s, replace(PING, steps=10_000), "train") for s in (OURS, "pytorch"))
    yield f"ours {figure(ours)} MB, PyTorch loop {figure(loop)} MB: 1/{figure(loop / ours)}"


def inference(settings: Settings) -> Iterator[str]:
    """Peak inference memory of ping against T, beyond its input and weights."""
    for steps in (2000, 6000, 20_000):
        yield f"T {steps}: {figure(_fresh(settings, _peak_mb, OURS, replace(PING, steps=steps), 'infer'))} MB"


def linearity(settings: Settings) -> Iterator[str]:
    """Training time at 1, 3 and 10 times the usual T and batch size."""
    for workload in (PING, RLIF):
        sizes = [(axis, getattr(workload, axis) * factor) for axis in ("steps", "batch") for factor in (3, 10)]
        usual, *others = _fresh(settings, _train_ms, [workload, *(replace(workload, **{k: n}) for k, n in sizes)])
        yield f"{workload.name}, steps {workload.steps}, batch {workload.batch}: {figure(usual)} ms"
        for (axis, n), ms in zip(sizes, others, strict=True):
            yield f"{workload.name}, {axis} {n}: {figure(ms)} ms, {figure(ms / usual)}x"


def threads(settings: Settings) -> Iterator[str]:
    """Training on two CPU threads against one, at batch 32."""
    for name in ("ping", "rlif", "lif", "wide"):
        one, two = _fresh(replace(settings, device="cpu", threads=2), _threads_ms, replace(WORKLOADS[name], batch=32))
        yield f"{name}: {figure(one)} ms on one, {figure(two)} ms on two: {figure(one / two)}x"


def startup(settings: Settings) -> Iterator[str]:
    """From the end of `import torch` to the first gradients of a new graph."""
    for workload in (PING, RLIF):
        resized = replace(workload, steps=workload.steps + 7, batch=workload.batch + 3)
        with tempfile.TemporaryDirectory() as folder:
            caches = {"SNN_CACHE_DIR": folder, "TRITON_CACHE_DIR": str(Path(folder) / "triton")}
            cold, warm, other = [_fresh(settings, _first_result_s, w, **caches) for w in (workload, workload, resized)]
        yield f"{workload.name}: {figure(cold)} s cold, {figure(warm)} s cached, {figure(other)} s at a new T and batch"


def reference(settings: Settings) -> Iterator[str]:
    """Training ping on the fused backend against the reference backend."""
    (fused,), (eager,) = (_fresh(settings, _train_ms, [PING], backend) for backend in ("auto", "reference"))
    yield f"fused {figure(fused)} ms, reference {figure(eager)} ms: {figure(eager / fused)}x"


def custom(settings: Settings) -> Iterator[str]:
    """Training rlif with a user's copy of the LIF against the built-in one."""
    built_in, copy = _fresh(settings, _custom_ms)
    yield f"built-in {figure(built_in)} ms, custom {figure(copy)} ms: {figure(copy / built_in)} of the time"


def usage(settings: Settings) -> Iterator[str]:
    """`snn --help`, from starting Python to its exit."""
    command = [sys.executable, "-m", "snn", "--help"]
    times = time_calls(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), least=7)
    yield f"{figure(statistics.median(times))} s"


CHECKS = {f.__name__: f for f in (memory, inference, linearity, threads, startup, reference, custom, usage)}


def main() -> int:
    listing = "\n".join(f"  {name:10} {check.__doc__}" for name, check in CHECKS.items())
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"names:\n{listing}", formatter_class=style)
    parser.add_argument("names", nargs="*", help="default: all")
    Settings.add_flags(parser, seconds=1.0)
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(CHECKS):
        parser.error(f"unknown name {min(unknown)!r}; choose from {', '.join(CHECKS)}")
    settings, failures = Settings.from_flags(flags), 0
    print(settings.machine.title)
    for name in flags.names or CHECKS:
        print(f"\n{name}: {CHECKS[name].__doc__}", flush=True)
        try:
            for line in CHECKS[name](settings):
                print(f"  {line}", flush=True)
        except Exception as error:
            failures += 1
            print(f"  failed: {type(error).__name__}: {error}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
