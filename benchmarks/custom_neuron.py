"""The LIF of the `rlif` workload, as a user would write it."""

import math

import torch
from torch import Tensor

import snn
from benchmarks.workloads import Lif
from snn.dynamics.base import Values
from snn.dynamics.constants import Value
from snn.dynamics.neuron import Spike


class CopiedLif(snn.Neuron, name="copied_lif"):
    tau_mem: Value = snn.constant(-Lif.dt_ms / math.log(Lif.decay) * snn.ms)
    resting_mv: Value = snn.constant(0.0, "mV")
    threshold_mv: Value = snn.constant(1.0, "mV")
    reset_mv: Value = snn.constant(0.0, "mV")

    def step(self, state: Values, drive: snn.Drive, c: Values, spike: Spike) -> dict[str, Tensor]:
        v = c.resting_mv + (state.voltage - c.resting_mv) * torch.exp(-c.dt / c.tau_mem) + drive.jump
        spikes = spike(v - c.threshold_mv)
        return {"voltage": torch.where(spikes > 0, c.reset_mv, v), "spikes": spikes}
