"""Brian2 in its fastest form: a standalone C++ program in float32. Only its simulation loop is timed."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.brian_import import brian2
from benchmarks.runner import Outcome, Runner
from benchmarks.workloads import Balanced

_EQUATIONS = """
dv/dt = (leak * (rest - v) - ge * v + gi * (reversal - v)) / capacitance : volt (unless refractory)
dge/dt = -ge / tau_ampa : siemens
dgi/dt = -gi / tau_gaba : siemens
fired : integer
"""


class _BrianRunner(Runner):
    def __init__(self, workload: Balanced, variant: str) -> None:
        ms, mV, uS, cell = brian2.ms, brian2.mV, brian2.uS, workload.e_cell
        threads = 1 if variant == "serial" else int(os.environ.get("OMP_NUM_THREADS", 1))
        brian2.set_device("cpp_standalone", build_on_run=False)
        brian2.device.reinit()  # forget any earlier network
        brian2.device.activate(build_on_run=False)
        self.folder = Path(tempfile.gettempdir()) / f"snnfuse-bench-brian2{variant}"
        brian2.prefs.core.default_float_dtype = np.float32
        brian2.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0
        brian2.defaultclock.dt = dt = workload.dt_ms * ms
        constants = {
            "leak": cell.leak * uS,
            "capacitance": cell.capacitance * brian2.nF,
            "rest": cell.rest * mV,
            "theta": cell.threshold * mV,
            "reversal": cell.inhibitory_reversal * mV,
            "tau_ampa": workload.tau_ampa_ms * ms,
            "tau_gaba": workload.tau_gaba_ms * ms,
            "excitation": workload.excitation * uS,
            "inhibition": workload.inhibition * uS,
        }
        cells = brian2.NeuronGroup(
            workload.size,
            _EQUATIONS,
            threshold="v >= theta",
            reset="v = rest; fired += 1",
            refractory=(cell.held_steps + 1) * dt,  # Brian counts the step of the spike
            method="exponential_euler",
        )
        cells.v = constants["rest"]
        steps, channels = np.nonzero(workload.x[:, 0])
        source = brian2.SpikeGeneratorGroup(workload.inputs, channels, steps * dt, when="start")
        network = brian2.Network(cells, source)
        for origin, matrix, effect in (
            (source, workload.input_matrix, "ge += excitation"),
            (cells[: workload.n_e], workload.matrix[: workload.n_e], "ge += excitation"),
            (cells[workload.n_e :], workload.matrix[workload.n_e :], "gi += inhibition"),
        ):
            synapses = brian2.Synapses(origin, cells, on_pre=effect)
            i, j = np.nonzero(matrix)
            synapses.connect(i=i, j=j)
            if origin is source:
                synapses.pre.when = "before_groups"  # input acts within its own step
            network.add(synapses)
        network.run(workload.steps * dt, namespace=constants)
        self.cells, self.duration, self.built, self.note = cells, workload.seconds, False, "C++ standalone"

    def call(self) -> Outcome:
        if not self.built:
            brian2.device.build(directory=str(self.folder), run=False)
            self.built = True
        with np.errstate(over="ignore"):  # its check for divergence compares float32 values with 1e50
            brian2.device.run(with_output=False)
        return Outcome(np.mean(self.cells.fired[:]) / self.duration, {})

    def seconds(self) -> float:
        self.call()
        return brian2.device._last_run_time

    def peak_bytes(self) -> None:
        """Not measured: the simulation is another process."""


def build(workload: Balanced, mode: str, device: str, variant: str) -> Runner:
    return _BrianRunner(workload, variant)
