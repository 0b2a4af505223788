"""Short-term plasticity: each source scales its own spikes, by how much it has fired lately."""

from typing import ClassVar

from torch import Tensor

from snn.dynamics.base import Dynamics, Values, approach
from snn.dynamics.constants import Value, constant
from snn.units import Quantity, ms


class TsodyksMarkram(Dynamics, name="tsodyks_markram"):
    """Depression and facilitation. A spike raises `u` by `U (1 - u)`, delivers `weight * u * x`, and uses up `u * x`.

    Between spikes `u` decays to 0 and the resources `x` recover to 1. Without `tau_fac`, `u` is `U` at every spike.
    A constant has one value, or one for each source.
    """

    role: ClassVar[str] = "short_term"
    U: Value = constant(0.5, sign="fraction")
    tau_rec: Value = constant(800 * ms)
    tau_fac: Value = constant(None, "ms")

    def __post_init__(self) -> None:
        if isinstance(self.tau_fac, Quantity) and self.tau_fac.to("ms") == 0:
            object.__setattr__(self, "tau_fac", None)
        super().__post_init__()

    @property
    def states(self) -> tuple[str, ...]:
        """They start at 0. `used` is `1 - x`, since in float32 a slow `x` would stall short of 1."""
        return ("used",) if self.tau_fac is None else ("used", "u")

    def step(self, state: Values, spikes: Tensor, c: Values) -> tuple[dict[str, Tensor], Tensor]:
        """The next state, and the share of its weight that each source delivers.

        Several spikes in one step raise `u` once, and together use at most all of `x`.
        """
        used, new, raised = state.used - state.used * approach(c.dt / c.tau_rec), {}, c.U
        if self.tau_fac is not None:
            u = state.u - state.u * approach(c.dt / c.tau_fac)
            raised = u + c.U * (1 - u)
            new["u"] = u + (raised - u) * spikes.clamp(max=1)
        released = (raised * spikes).clamp(max=1) * (1 - used)
        return new | {"used": used + released}, released
