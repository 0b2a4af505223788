"""Time shift and channel dropout, drawn afresh for each sample in each epoch."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from snn.errors import SnnError
from snn.inputs import checks
from snn.inputs.bindings import DatasetSnapshotBinding
from snn.inputs.draws import DROPOUT, TIME_SHIFT, uniforms
from snn.inputs.sample_events import SampleEvents
from snn.inputs.streams import AugmentedArray, PoissonStream, Value


@dataclass(frozen=True)
class Augmentation:
    """What is shifted past either end is lost. What survives dropout is not rescaled, so spikes stay binary."""

    max_shift_steps: int
    channel_dropout: float
    seed: int

    @classmethod
    def of(cls, binding: DatasetSnapshotBinding, dt_ms: float, steps: int) -> "Augmentation | None":
        shift_ms = checks.amount("time_shift_ms", binding.time_shift_ms)
        dropout, shift = checks.amount("channel_dropout", binding.channel_dropout), round(shift_ms / dt_ms)
        if dropout >= 1:
            raise SnnError(f"channel_dropout must be a probability below 1, got {dropout}")
        if shift_ms and not 0 < shift < steps:
            raise SnnError(f"time_shift_ms must be 1 to {steps - 1} steps of {dt_ms} ms, got {shift_ms} ms")
        if shift and binding.step_targets and not binding.mask_key:
            raise SnnError("time_shift_ms leaves some steps without their per-step target; mark those with a mask_key")
        if shift and binding.encoder.kind == "rate_poisson":
            raise SnnError("time_shift_ms does not apply to rate_poisson, whose rates are constant in time")
        seed = checks.whole("augmentation_seed", binding.augmentation_seed)
        return cls(shift, dropout, seed) if shift or dropout else None

    def shifts(self, samples: np.ndarray, epoch: int, mask: np.ndarray | None) -> np.ndarray:
        """How many steps later each sample comes. Given their (time, batch) `mask`, each keeps a valid step."""
        if not self.max_shift_steps:
            return np.zeros(len(samples), np.int64)
        draws = uniforms(self.seed, epoch, TIME_SHIFT, samples, 1)[:, 0]
        shifts = (draws * (2 * self.max_shift_steps + 1)).astype(np.int64) - self.max_shift_steps
        if mask is None:
            return shifts
        first, last = mask.argmax(0), len(mask) - 1 - mask[::-1].argmax(0)
        return shifts.clip(-last, len(mask) - 1 - first)

    def apply(self, value: Value, samples: np.ndarray, epoch: int, shifts: np.ndarray) -> Value:
        if isinstance(value, PoissonStream):  # it draws only for the channels that could fire
            return replace(value, dropout=(self.seed, self.channel_dropout))
        if isinstance(value, SampleEvents):
            return replace(value, offsets=value.offsets + shifts, dropout=(self.seed, self.channel_dropout))
        assert isinstance(value, Tensor)
        kept = uniforms(self.seed, epoch, DROPOUT, samples, value.shape[2]) >= self.channel_dropout
        return AugmentedArray(value, shifts, kept, tuple(value.shape))
