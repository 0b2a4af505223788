"""Two plastic networks in Brian2, as standalone C++ programs in float32, built with its default optimisations.

    python -m benchmarks.plasticity.brian2_standalone vogels --plastic-s 9 --threads 2
    python -m benchmarks.plasticity.brian2_standalone song

Each prints one line of JSON. Times are Brian2's own measure of its time loop, so they leave out building the network.
On one thread that is processor time, which equals wall time only on an idle machine.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.brian_import import brian2

DT_MS = 0.1
SONG_W_MAX = 0.01
ms, second = brian2.ms, brian2.second

_TRACES = """
w : 1
dsource_trace/dt = -source_trace / (20 * ms) : 1 (event-driven)
dtarget_trace/dt = -target_trace / (20 * ms) : 1 (event-driven)
"""
_FIRST_TIME = """
std::ofstream times("times.txt");
times << Network::_last_run_time << std::endl;
"""
# Calling `Network.run` again from Python would generate and compile all of its code again.
_MORE_SECONDS = """
for (int window = 0; window < {windows}; window++) {{
    circuit.run(1.0, NULL, 10.0);
    times << Network::_last_run_time << std::endl;
}}
"""


class Vogels(NamedTuple):
    frozen_s: float
    """The wall time of the first simulated second, in which no weight changes."""
    plastic_s: list[float]
    """The wall time of each later simulated second."""
    rates_hz: list[float]
    """The mean excitatory rate in each simulated second, starting with the frozen one."""
    mean_weight_ns: float
    """Of the plastic connections, at the end."""


class Song(NamedTuple):
    wall_s: float
    rates_hz: list[float]
    """The cell's rate in each simulated second."""
    weights: list[float]
    """At the end, as fractions of their upper bound."""


def vogels(plastic_s: int = 9, threads: int = 1, seed: int = 0) -> Vogels:
    """Vogels et al. (2011): 8,000 + 2,000 cells, for one frozen second and then `plastic_s` plastic ones.

    Values are in mV, nS, pA and pF. Voltages start uniform between rest and threshold, no cell reaches itself, and a
    spike acts on the next update.
    """
    _start(threads, seed)
    cells = brian2.NeuronGroup(
        10_000,
        """
        dv/dt = (10 * (-60 - v) + ge * (0 - v) + gi * (-80 - v) + 200) / (200 * ms) : 1 (unless refractory)
        dge/dt = -ge / (5 * ms) : 1
        dgi/dt = -gi / (10 * ms) : 1
        """,
        threshold="v >= -50",
        reset="v = -60",
        refractory=(5 + DT_MS) * ms,  # Brian2 counts the step of the spike
        method="euler",
    )
    cells.v = "-60 + 10 * rand()"
    e, i = cells[:8000], cells[8000:]
    excitation = brian2.Synapses(e, cells, on_pre="ge += 0.3")
    inhibition = brian2.Synapses(i, i, on_pre="gi += 3")
    for synapses in (excitation, inhibition):
        synapses.connect("i != j", p=0.02)
    plastic = brian2.Synapses(
        i,
        e,
        _TRACES + "eta : 1 (shared)",
        on_pre="gi += w\nsource_trace += 1\nw = clip(w + eta * (target_trace - 0.12), 0, 100)",
        on_post="target_trace += 1\nw = clip(w + eta * source_trace, 0, 100)",
    )
    plastic.connect(p=0.02)
    plastic.w = 1e-10
    monitor = brian2.SpikeMonitor(e)
    brian2.Network(cells, excitation, inhibition, plastic, monitor, name="circuit").run(1 * second, namespace={})
    brian2.device.insert_code("main", _FIRST_TIME)
    plastic.eta = 0.01
    brian2.device.insert_code("main", _MORE_SECONDS.format(windows=plastic_s))
    with _built() as (frozen_s, *later_s):
        rates_hz = _counts_each_second(monitor, 1 + plastic_s) / len(e)
        return Vogels(frozen_s, later_s, rates_hz.tolist(), float(np.mean(plastic.w[:], dtype=float)))


def song(duration_s: int = 100, seed: int = 0) -> Song:
    """Song, Miller and Abbott (2000): 1,000 Poisson inputs onto one cell. Conductances are in units of its leak."""
    _start(1, seed)
    inputs = brian2.PoissonGroup(1000, 15 * brian2.Hz)
    cell = brian2.NeuronGroup(
        1,
        "dv/dt = (-74 - v + ge * (0 - v)) / (10 * ms) : 1\ndge/dt = -ge / (5 * ms) : 1",
        threshold="v >= -54",
        reset="v = -60",
        method="euler",
    )
    cell.v = -74
    synapses = brian2.Synapses(
        inputs,
        cell,
        _TRACES,
        on_pre="ge += w\nsource_trace += 1\nw = clip(w - 0.0105 * w_max * target_trace, 0, w_max)",
        on_post="target_trace += 1\nw = clip(w + 0.01 * w_max * source_trace, 0, w_max)",
        namespace={"w_max": SONG_W_MAX},
    )
    synapses.connect()
    synapses.w = "rand() * w_max"
    monitor = brian2.SpikeMonitor(cell)
    brian2.Network(inputs, cell, synapses, monitor).run(duration_s * second, namespace={})
    brian2.device.insert_code("main", _FIRST_TIME)
    with _built() as (wall_s,):
        weights = np.clip(synapses.w[:] / SONG_W_MAX, 0, 1)
        return Song(wall_s, _counts_each_second(monitor, duration_s).astype(float).tolist(), weights.tolist())


def _start(threads: int, seed: int) -> None:
    brian2.set_device("cpp_standalone", build_on_run=False)
    brian2.device.reinit()  # This forgets any network that the process has built before.
    brian2.device.activate(build_on_run=False)
    brian2.prefs.core.default_float_dtype = np.float32
    brian2.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0
    brian2.prefs.devices.cpp_standalone.extra_make_args_unix = ["-j2"]
    brian2.defaultclock.dt = DT_MS * ms
    brian2.seed(seed)


@contextmanager
def _built() -> Iterator[list[float]]:
    """Compile and run the program, and yield its times. Its other results can be read only inside the block."""
    with tempfile.TemporaryDirectory() as folder:
        with np.errstate(over="ignore"):  # its check for divergence compares float32 values with 1e50
            brian2.device.build(directory=folder, with_output=False)
        yield np.loadtxt(Path(folder) / "times.txt", ndmin=1).tolist()


def _counts_each_second(monitor: brian2.SpikeMonitor, seconds: int) -> np.ndarray:
    steps = np.rint(monitor.t_[:].astype(float) * 1000 / DT_MS).astype(int)
    return np.bincount(steps // round(1000 / DT_MS), minlength=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=("vogels", "song"))
    parser.add_argument("--plastic-s", type=int, help="simulated seconds with plasticity (default 9, or 100 for song)")
    parser.add_argument("--threads", type=int, default=1, help="OpenMP threads, for vogels")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.model == "vogels":
        print(json.dumps(vogels(args.plastic_s or 9, args.threads, args.seed)._asdict()))
    else:
        print(json.dumps(song(args.plastic_s or 100, args.seed)._asdict()))


if __name__ == "__main__":
    main()
