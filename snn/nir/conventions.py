"""What import and export agree on: how NIR's continuous equations become steps, and how names carry over.

In one step, `tau dx/dt = target - x` closes a share of the gap to its target. Here that share is `1 - exp(-dt / tau)`;
under forward Euler it is `dt / tau`. Two simulators give the same spikes when their shares are equal.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from snn.errors import SnnError
from snn.units import Quantity, scalar

Method = Literal["euler", "exact"]

INSTANT = 1 / 40
"""A time constant, in steps, that leaves nothing of the previous step, even in float64."""

_ROUNDING = 1e-5  # NIR files usually hold float32


def step_ms(value: Quantity, what: str) -> float:
    """A time step in ms."""
    step = scalar(value, "ms", what)
    if step <= 0:
        raise SnnError(f"{what}: expected a positive time, got {value!r}")
    return step


@dataclass(frozen=True)
class Clock:
    """How the other simulator steps through a graph. One of its steps is one step here."""

    dt_s: float
    method: Method

    def __post_init__(self) -> None:
        if self.method not in ("euler", "exact"):
            raise SnnError(f"method: expected 'euler' or 'exact', got {self.method!r}")

    def share(self, tau_s: np.ndarray, what: str) -> np.ndarray:
        """The share of the gap that one step closes."""
        if (tau_s <= 0).any():
            raise SnnError(f"{what}: expected positive time constants, got {tau_s.min():g} s")
        ratio = self.dt_s / tau_s
        if self.method == "exact":
            return -np.expm1(-ratio)
        if ratio.max() > 1 + _ROUNDING:
            raise SnnError(
                f"{what}: {tau_s.min():g} s is shorter than the step of {self.dt_s:g} s, so forward Euler would "
                "overshoot; use the step that the graph was made for (dt= or peer_dt=), or method='exact'"
            )
        return ratio.clip(max=1)

    def tau_s(self, tau_steps: np.ndarray) -> np.ndarray:
        """The time constant with which the other simulator follows one of ours."""
        if self.method == "exact":
            return self.dt_s * tau_steps
        share = share_of(tau_steps)
        # Without memory it is just under a step, since rounding it up to float32 would leave a little.
        return self.dt_s * np.where(share == 1, 1 - 2**-23, 1 / share)

    def steps(self, delay_s: np.ndarray, what: str) -> np.ndarray:
        """Delays as whole steps."""
        exact = delay_s / self.dt_s
        steps = np.rint(exact)
        wrong = (steps < 0) | (abs(exact - steps) > _ROUNDING * np.maximum(steps, 1))
        if wrong.any():
            raise SnnError(f"{what}: {delay_s[wrong][0]:g} s is not a whole number of steps of {self.dt_s:g} s")
        return steps.astype(np.int64)


def share_of(tau_steps: np.ndarray) -> np.ndarray:
    """The share of the gap that one step closes here."""
    return -np.expm1(-1 / tau_steps)


def tau_steps_of(share: np.ndarray) -> np.ndarray:
    """The inverse of `share_of`."""
    with np.errstate(divide="ignore"):
        return np.maximum(-1 / np.log1p(-share), INSTANT)


def nudged(threshold: np.ndarray, direction: Literal[1, -1]) -> np.ndarray:
    """The next float32 up or down. NIR's cells fire above their threshold, and ours from it."""
    rounded = threshold.astype(np.float32)
    gap = abs(np.nextafter(rounded, np.float32(direction * np.inf)) - rounded)
    return rounded + direction * np.maximum(gap, np.finfo(np.float32).tiny)


def by_channel(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The value of each channel, if all of its cells share one."""
    rows = values.reshape(shape[0], -1)
    return rows[:, 0] if (rows == rows[:, :1]).all() else None


@dataclass
class Names:
    """Hands out distinct names that a network, an HDF5 file and a PyTorch module all accept."""

    taken: set[str] = field(default_factory=set)

    def claim(self, wanted: str) -> str:
        name = stem = re.sub(r"\W", "_", wanted) or "_"
        number = 1
        while name in self.taken:
            number += 1
            name = f"{stem}_{number}"
        self.taken.add(name)
        return name
