"""A population's spikes as a list of events."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class SpikeTimes:
    """One entry for each spike, in order of step, sample and cell. The tensors are int32, on the CPU."""

    steps: Tensor
    """Counted from the start of the run."""
    samples: Tensor
    cells: Tensor
    dt_ms: float
    size: int
    """The population's."""
    batch: int
    first_step: int
    """The steps that had been completed before the run."""
    duration_steps: int

    @property
    def times_ms(self) -> Tensor:
        """In float64, counted from the start of the first run if this one continued it."""
        return (self.first_step + self.steps.double()) * self.dt_ms
