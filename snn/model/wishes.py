"""What a call asks for that changes its program. A model keeps one plan for each such kind of call."""

from typing import NamedTuple


class Edit(NamedTuple):
    """What a program must know of an intervention on spikes."""

    population: str
    adds: bool
    cells: tuple[int, ...] | None


class Wishes(NamedTuple):
    """The options of a call that change its program."""

    record: str | tuple[str, ...] = "observables"
    count: tuple[str, ...] = ()  # type: ignore[assignment]  # it hides a method of tuples
    masked_count: bool = False
    edits: tuple[Edit, ...] = ()
    no_grad: bool = False
    """Whether a user's step runs without gradients. Built-in steps do the same either way, so they share one plan."""
    spike_times: tuple[str, ...] = ()
    dropout: bool = False
    """Whether projections drop their sources. A network without dropout has one plan for both modes."""
    annealed_slope: bool = False
    """Whether each call supplies a factor for the surrogate's slope."""
    frozen: tuple[str, ...] = ()
    """The plastic projections whose weights stay as they are."""
