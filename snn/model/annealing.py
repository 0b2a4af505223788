"""The part of a `Model` that holds what training changes from call to call, besides the parameters."""

from typing import Any

from torch import Tensor

from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.model.delays import checked_smoothing, smoothing_decay
from snn.model.names import SLOPE, SMOOTHING
from snn.model.network_parameters import NetworkParameters
from snn.model.planner import Planner
from snn.units import Quantity, ms, scalar


class AnnealedSettings(NetworkParameters):
    """The slope of the surrogate and the smoothing of learned delays. Each call reads them as inputs."""

    _planner: Planner
    _smoothing_ms = 0.0
    _slope: float | None = None

    @property
    def surrogate(self) -> Surrogate | None:
        """The surrogate in use, or None where each population has its default."""
        return self._planner.surrogate

    @property
    def slope_factor(self) -> float:
        """Multiplies the slope of every population's surrogate; by default 1.

        Once it has been set, changing it compiles nothing. It is not stored with the weights.
        """
        return 1.0 if self._slope is None else self._slope

    @slope_factor.setter
    def slope_factor(self, factor: float) -> None:
        if (factor := scalar(factor, "1", "slope_factor")) <= 0:
            raise SnnError(f"slope_factor: expected a positive number, got {factor:g}")
        if self.surrogate and "slope" not in self.surrogate.rules:
            raise SnnError(f"slope_factor: {type(self.surrogate).__name__} has no constant called slope")
        self._slope = factor

    @property
    def delay_smoothing(self) -> Quantity:
        """The standard deviation in time over which each projection with learned delays spreads a spike; by default 0.

        A wide one lets a delay feel spikes that are far away. The filter is causal, and so also delays the whole
        projection, by up to 1.73 times the width. Changing it compiles nothing. It is not stored with the weights.
        """
        return self._smoothing_ms * ms

    @delay_smoothing.setter
    def delay_smoothing(self, width: Quantity) -> None:
        self._smoothing_ms = checked_smoothing(self.bundle.graph, width)

    def _annealed(self, like: Tensor) -> dict[Any, Tensor]:
        """The present value of each constant in `ANNEALED` that this model's calls supply."""
        graph, numbers = self.bundle.graph, {} if self._slope is None else {SLOPE: self._slope}
        if graph.learned_delays:
            numbers[SMOOTHING] = smoothing_decay(self._smoothing_ms / graph.dt_ms)
        return {name: like.new_full((), number) for name, number in numbers.items()}
