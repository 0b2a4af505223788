"""Brian2 as a standalone C++ program in float32, built with its default `-O3 -ffast-math -march=native`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.brian_import import brian2
from benchmarks.circuits.models import DT_MS, Brunel, TwoPopulations, VogelsAbbott, steps_in
from benchmarks.circuits.simulation import Schedule, Simulated, Stopwatch
from benchmarks.runner import status_bytes

ms = brian2.ms

# Calling `Network.run` again from Python would generate and compile all of its code again.
_WINDOWS = """
std::ofstream times("times.txt");
times << Network::_last_run_time << std::endl;
for (int window = 0; window < {windows}; window++) {{
    circuit.run({seconds}, NULL, 10.0);
    times << Network::_last_run_time << std::endl;
}}
std::ofstream("status.txt") << std::ifstream("/proc/self/status").rdbuf();
"""


def _synapses(model: TwoPopulations, cells: brian2.NeuronGroup, effects: dict[str, str], delay_ms: float) -> list:
    """Weights are constants in the code. A spike acts on the next update, so Brian2's delay is one step shorter."""
    groups = []
    for name, sources in (("E", cells[: model.sizes["E"]]), ("I", cells[model.sizes["E"] :])):
        synapses = brian2.Synapses(sources, cells, on_pre=effects[name], delay=(delay_ms - DT_MS) * ms)
        i, j = model.connections(name).tocoo().coords
        synapses.connect(i=i, j=j)
        groups.append(synapses)
    return groups


def _brunel(model: Brunel) -> list:
    cells = brian2.NeuronGroup(
        model.cells,
        "v : 1",
        threshold=f"v >= {model.threshold}",
        reset=f"v = {model.reset}",
        refractory=(model.refractory + DT_MS) * ms,  # Brian2 counts the step of the spike
    )
    # This update is twice as fast as an equation with `PoissonInput`. It draws Poisson counts by inverting their
    # distribution, and it holds a refractory cell itself, so that the synapses need not check.
    count = " + ".join(f"int(chance > {bound})" for bound in model.background_bounds)
    free = f"{np.exp(-DT_MS / model.tau_mem)} * v + {model.jump} * ({count})"
    update = f"v = {model.reset} + int(not_refractory) * ({free} - {model.reset})"
    cells.run_regularly(f"chance = rand()\n{update}", when="after_groups")
    effects = {name: f"v += {jump}" for name, jump in model.jumps.items()}
    return [cells, *_synapses(model, cells, effects, model.delay)]


def _vogels_abbott(model: VogelsAbbott) -> list:
    """Forward Euler gives the same rate at this step as the exponential method, and is faster."""
    synaptic = " + ".join(f"g{name} * ({reversal} - v)" for name, reversal in model.reversals.items())
    current = f"{model.leak} * ({model.rest} - v) + {synaptic} + {model.current}"
    equations = [f"dv/dt = ({current}) / ({model.capacitance} * ms) : 1 (unless refractory)"]
    equations += [f"dg{name}/dt = -g{name} / ({tau} * ms) : 1" for name, tau in model.taus.items()]
    cells = brian2.NeuronGroup(
        model.cells,
        "\n".join(equations),
        threshold=f"v >= {model.threshold}",
        reset=f"v = {model.rest}",
        refractory=(model.refractory + DT_MS) * ms,
        method="euler",
    )
    cells.v = model.starting_voltages()
    effects = {name: f"g{name} += {weight}" for name, weight in model.weights.items()}
    return [cells, *_synapses(model, cells, effects, DT_MS)]


def simulate(model: Brunel | VogelsAbbott, schedule: Schedule, threads: int, device: str) -> Simulated:
    watch = Stopwatch()
    brian2.set_device("cpp_standalone", build_on_run=False)
    brian2.prefs.core.default_float_dtype = np.float32
    brian2.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0
    brian2.prefs.devices.cpp_standalone.extra_make_args_unix = ["-j2"]
    brian2.defaultclock.dt = DT_MS * ms
    brian2.seed(model.seed)
    cells, *others = _brunel(model) if isinstance(model, Brunel) else _vogels_abbott(model)
    monitor = brian2.SpikeMonitor(cells)
    brian2.Network(cells, monitor, others, name="circuit").run(schedule.settle_ms * ms, namespace={})
    brian2.device.insert_code("main", _WINDOWS.format(windows=schedule.windows, seconds=schedule.window_ms / 1000))
    with tempfile.TemporaryDirectory() as folder:
        with np.errstate(over="ignore"):  # its check for divergence compares float32 values with 1e50
            brian2.device.build(directory=folder, with_output=False)
        settle_s, *window_s = np.loadtxt(Path(folder) / "times.txt").tolist()
        build_s = watch.read() - settle_s - sum(window_s)
        timed = np.round(monitor.t_[:] * 1000 / DT_MS) >= steps_in(schedule.settle_ms)
        counts = np.bincount(monitor.i[:][timed] >= model.sizes["E"], minlength=2)
        peak = status_bytes("VmHWM", Path(folder) / "status.txt")
    return Simulated("C++ standalone, spikes recorded", build_s, window_s, counts, peak)
