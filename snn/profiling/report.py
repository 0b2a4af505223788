"""The result of profiling, and its table."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

ACCUMULATE_PJ, MULTIPLY_ACCUMULATE_PJ = 0.9, 4.6
"""The costs that papers on spiking networks usually assume, for 32-bit floats in a 45 nm process."""

_TOTALS = ("accumulates", "multiply_accumulates", "dense_operations", "activation_sparsity", "connection_sparsity")


@dataclass(frozen=True)
class ProjectionProfile:
    """One projection, readout weight or weighted layer. Operations and energy are means for one sample."""

    accumulates: float
    """How often a weight that is not zero met a value that is not zero, if all values were -1, 0 or 1."""
    multiply_accumulates: float
    """The same count, if the source had any other value."""
    dense_operations: float
    """The count if no value and no weight were zero, and every source reached every target of a matrix."""
    activation_sparsity: float
    """The share of zeros among the values of its source."""
    connections: int
    """The weights that are not zero."""
    possible_connections: int
    """Sources times targets, or the size of a convolution's kernel."""
    footprint_bytes: int
    energy_pj: float

    @property
    def connection_sparsity(self) -> float:
        return share_of_zeros(self.connections, self.possible_connections)


@dataclass(frozen=True)
class PopulationProfile:
    """One spiking population or layer, or an activation function. Both counts are means for one sample."""

    activations: float
    """Outputs that were not zero, such as spikes."""
    possible_activations: float
    """Cells times steps."""

    @property
    def activation_sparsity(self) -> float:
        return share_of_zeros(self.activations, self.possible_activations)


@dataclass(frozen=True, repr=False)
class Profile:
    """What `snn.profile` found. It prints as a table, and has the whole network's figures as attributes."""

    projections: Mapping[str, ProjectionProfile]
    populations: Mapping[str, PopulationProfile]
    samples: int
    steps: float
    """The mean number of a sample's steps that were counted."""
    footprint_bytes: int
    accumulate_pj: float
    multiply_accumulate_pj: float
    not_counted: tuple[str, ...] = ()
    """Modules that have a matrix of weights, but whose operations are unknown or were never seen."""

    @property
    def accumulates(self) -> float:
        return self._sum("accumulates")

    @property
    def multiply_accumulates(self) -> float:
        return self._sum("multiply_accumulates")

    @property
    def dense_operations(self) -> float:
        return self._sum("dense_operations")

    @property
    def energy_pj(self) -> float:
        return self._sum("energy_pj")

    @property
    def connection_sparsity(self) -> float:
        return share_of_zeros(self._sum("connections"), self._sum("possible_connections"))

    @property
    def activation_sparsity(self) -> float:
        """The share of zeros among the outputs of all `populations`."""
        parts = self.populations.values()
        return share_of_zeros(sum(p.activations for p in parts), sum(p.possible_activations for p in parts))

    def _sum(self, figure: str) -> float:
        return sum(getattr(projection, figure) for projection in self.projections.values())

    def to_json(self) -> dict[str, Any]:
        """Every figure, as plain data."""
        data = asdict(self) | {name: getattr(self, name) for name in (*_TOTALS, "energy_pj")}
        for name, projection in self.projections.items():
            data["projections"][name]["connection_sparsity"] = projection.connection_sparsity
        for name, population in self.populations.items():
            data["populations"][name]["activation_sparsity"] = population.activation_sparsity
        return data

    def __repr__(self) -> str:
        header = ["projection", "ACs", "MACs", "dense ops", "zero inputs", "zero weights", "footprint", "energy"]
        rows = [_row(name, part, _percent(part.activation_sparsity)) for name, part in self.projections.items()]
        lines = [
            f"Means for one sample of {_number(self.steps)} steps, from {self.samples:,} in all",
            "",
            *_table([header, *rows, _row("total", self, "")]),
        ]
        if self.populations:
            rows = [[k, _number(p.activations), _percent(p.activation_sparsity)] for k, p in self.populations.items()]
            total = _number(sum(p.activations for p in self.populations.values()))
            header = ["population", "activations", "activation sparsity"]
            lines += ["", *_table([header, *rows, ["total", total, _percent(self.activation_sparsity)]])]
        lines += [
            "",
            f"Energy is that of the synapses, at {self.accumulate_pj:g} pJ for an accumulate (AC) "
            f"and {self.multiply_accumulate_pj:g} pJ for a multiply-accumulate (MAC).",
        ]
        if self.not_counted:
            lines.append(f"The operations of these modules are not counted: {', '.join(map(repr, self.not_counted))}.")
        return "\n".join(lines)


def share_of_zeros(nonzero: float, total: float) -> float:
    return 1 - nonzero / total if total else 0.0


def _row(name: str, part: ProjectionProfile | Profile, zero_inputs: str) -> list[str]:
    return [
        name if name.isprintable() else repr(name),
        *map(_number, (part.accumulates, part.multiply_accumulates, part.dense_operations)),
        zero_inputs,
        _percent(part.connection_sparsity),
        _with_unit(part.footprint_bytes, ("B", "kB", "MB", "GB")),
        _with_unit(part.energy_pj, ("pJ", "nJ", "uJ", "mJ", "J")),
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _percent(share: float) -> str:
    """Only a share that is whole shows as 100%, so that a few spikes or connections are not taken for none."""
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def _with_unit(value: float, units: Sequence[str]) -> str:
    """`value` is in the first unit, and each unit is a thousand times the one before."""
    power = sum(value >= 999.5 * 1000**i for i in range(len(units) - 1))
    return f"{_number(value / 1000**power)} {units[power]}"


def _table(rows: list[list[str]]) -> list[str]:
    """Names to the left and figures to the right of their columns."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, figures, widths)]) for name, *figures in rows]
