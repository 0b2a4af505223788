"""Names in a kernel program for what a graph does not define. A graph's own names are strings, so none can clash."""

from collections.abc import Hashable
from enum import StrEnum, auto
from typing import NamedTuple


class Purpose(StrEnum):
    CLOCK = auto()
    COUNT_MASK = auto()
    NOISE = auto()
    """An input, and its link, of a population."""
    KEYS = auto()
    COUNTS = auto()
    """The input of a background whose counts are drawn before the kernels run."""
    STIMULUS = auto()
    """An input, and its link, of an (injection, term) pair; or the drive of a population's injected currents."""
    RECORDED_PART = auto()
    """A second link of a projection that shares its synapse, for recording that projection alone."""
    SPIKE_EDIT = auto()
    """An input, and its link, of an intervention by its index."""
    DROPOUT = auto()
    """An input, and its link, of a projection."""
    MASK = auto()
    """The link of a (mask, group) pair."""
    TALLY = auto()
    """A state that follows a signal over time."""
    ROUNDING_ERROR = auto()
    """A state that compensates a tally."""
    MODULATOR = auto()
    """The link that brings a plastic projection's modulator to its target."""
    RULE = auto()
    """A constant of a plasticity rule, by (projection, name)."""
    RELAYED = auto()
    """The link that brings an input to a group which keeps a projection's traces of it."""
    DT = auto()
    SMOOTHING = auto()
    SLOPE = auto()
    SURROGATE = auto()
    """A constant of the surrogate, by its name."""


class Internal(NamedTuple):
    purpose: Purpose
    of: Hashable = None

    def __str__(self) -> str:
        parts = self.of if type(self.of) is tuple else () if self.of is None else (self.of,)
        return f"<{' '.join(map(str, (self.purpose, *parts)))}>"


CLOCK = Internal(Purpose.CLOCK)
"""The input of a program that reads no other: it gives the run its length and batch size."""
COUNT_MASK = Internal(Purpose.COUNT_MASK)
"""The input that says at which steps spikes are counted, in a call that has a `count_mask`."""
KEYS = Internal(Purpose.KEYS)
"""The input that brings Poisson backgrounds a random key for each step and sample."""
DT = Internal(Purpose.DT)
"""The constant that holds the time step, in ms."""
SMOOTHING = Internal(Purpose.SMOOTHING)
"""The constant, supplied by each call, that sets how widely learned delays are smoothed."""
SLOPE = Internal(Purpose.SLOPE)
"""The constant that multiplies the surrogate's slope. Each call supplies it, once `Model.slope_factor` is set."""
ANNEALED = (SMOOTHING, SLOPE)
"""The constants that may change from call to call, without being parameters. New values compile nothing."""


def is_internal(name: Hashable) -> bool:
    return isinstance(name, Internal)
