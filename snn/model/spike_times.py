"""A population's spikes as events, and their statistics. Time and memory follow the number of spikes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph.elements import PopulationSlice
from snn.model import spike_export, spike_statistics
from snn.settings import whole_number
from snn.storage import check_size
from snn.units import as_regular, nearest_steps, scalar


class PSTH(NamedTuple):
    """A peristimulus time histogram, as two float64 tensors with an entry for each bin."""

    times_ms: Tensor
    """The start of each bin."""
    rates_hz: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class SpikeTimes:
    """The spikes of one population in one run.

    `steps`, `samples` and `cells` are int32 CPU tensors with an entry for each spike, sorted by step, then sample, then
    cell. A cell that fires n spikes in a step appears n times.
    """

    steps: Tensor
    """Counted from the start of this run."""
    samples: Tensor
    cells: Tensor
    dt_ms: float
    size: int
    """The number of cells, with the silent ones."""
    batch: int
    first_step: int
    """The steps that a continued state had completed before this run."""
    duration_steps: int

    def __repr__(self) -> str:
        span = f"from {self.first_step * self.dt_ms:g} to {(self.first_step + self.duration_steps) * self.dt_ms:g} ms"
        return f"SpikeTimes({len(self.steps):,} spikes of {self.size:,} cells in a batch of {self.batch:,}, {span})"

    @property
    def times_ms(self) -> Tensor:
        """The start of each spike's step, as float64. A continued run carries on from where its state stopped."""
        return (self.steps.double() + self.first_step) * self.dt_ms

    def window(self, start_ms: Any = None, stop_ms: Any = None) -> "SpikeTimes":
        """The part of the run from `start_ms` up to, but not including, `stop_ms`, on the clock of `times_ms`.

        Both round to the nearest step, and default to the run's ends. `window(500)` leaves out a settling time.
        """
        start, stop = self._step_at(start_ms, "start_ms", 0), self._step_at(stop_ms, "stop_ms", self.duration_steps)
        if start >= stop:
            raise SnnError(f"window(start_ms={start_ms}, stop_ms={stop_ms}) holds no step of {self}")
        kept = slice(*torch.searchsorted(self.steps, self.steps.new_tensor([start, stop])).tolist())
        spikes = self.steps[kept] - start, self.samples[kept], self.cells[kept]
        return SpikeTimes(*spikes, self.dt_ms, self.size, self.batch, self.first_step + start, stop - start)

    def select(self, *, cells: Any = slice(None), samples: Any = slice(None)) -> "SpikeTimes":
        """The spikes of some cells and samples, which keep their order and are numbered again from 0.

        Each is a slice, one index, a list of indices or a boolean mask, such as `cells=slice(None, None, 20)`.
        `cells` may also be a slice of the population that fired, such as `e[20:40]`.
        """
        if isinstance(cells, PopulationSlice):
            if cells.population.size != self.size:
                raise SnnError(f"select(cells=): {cells.id} is not a slice of a population of {self.size:,} cells")
            cells = cells.cells.indices
        (new_cells, size), (new_samples, batch) = (
            _renumbered("cells", cells, self.cells, self.size),
            _renumbered("samples", samples, self.samples, self.batch),
        )
        kept = (new_cells >= 0) & (new_samples >= 0)
        return replace(
            self, steps=self.steps[kept], samples=new_samples[kept], cells=new_cells[kept], size=size, batch=batch
        )

    def rates_hz(self, *, mask: Any = None) -> Tensor:
        """Each cell's number of spikes over the duration, as (batch, size) float64.

        Args:
            mask: (time, batch), true at the steps to count, as for padded samples. A sample with none gives NaN.
        """
        trains, steps = self._trains(), torch.tensor(self.duration_steps)
        if mask is not None:
            valid = self._checked_mask(mask)
            trains, steps = trains[valid[self.steps, self.samples]], valid.sum(0)[:, None]
        return self._sum_by_train(trains).view(self.batch, self.size) / (steps.double() * self.dt_ms / 1000)

    def cv_isi(self, *, min_intervals: int = 2, mask: Any = None) -> Tensor:
        """The coefficient of variation of each cell's interspike intervals, as (batch, size) float64.

        That is their standard deviation, without Bessel's correction, over their mean: 0 for a regular train, and near
        1 for a long Poisson train. Average it over cells with `.nanmean()`.

        Args:
            min_intervals: A cell with fewer gives NaN.
            mask: (time, batch), true at the steps to count. An interval that touches any other step is left out.
        """
        min_intervals = whole_number(min_intervals, "cv_isi(min_intervals=)")
        trains, order = self._trains().sort(stable=True)  # within a train, the spikes stay in order of time
        steps = self.steps[order]
        is_interval = trains[1:] == trains[:-1]
        if mask is not None:
            valid, at = self._checked_mask(mask), (steps, self.samples[order])
            masked_so_far = (~valid).cumsum(0)[at]
            is_interval &= valid[at][:-1] & (masked_so_far.diff() == 0)
        trains, intervals = trains[1:][is_interval], steps.diff()[is_interval].double()
        count = self._sum_by_train(trains)
        mean = self._sum_by_train(trains, intervals) / count
        variance = self._sum_by_train(trains, (intervals - mean[trains]).square_()) / count
        return torch.where(count >= min_intervals, variance.sqrt() / mean, torch.nan).view(self.batch, self.size)

    def fano_factor(self, bin_ms: Any = None) -> Tensor:
        """The variance of each cell's spike count, without Bessel's correction, over its mean. NaN for a silent cell.

        By default the samples are repeated trials, each gives one count, and the result is (size,) float64. With
        `bin_ms`, the counts are those of successive bins within each sample, and the result is (batch, size).
        """
        if bin_ms is not None:
            counts = self._binned_counts(bin_ms, "fano_factor")
            return torch.from_numpy(spike_statistics.fano_factors(counts)).view(self.batch, self.size)
        if self.batch < 2:
            raise SnnError("fano_factor() compares samples, and this run has one; pass bin_ms= to compare bins of time")
        counts = spike_statistics.count_matrix(self.cells.numpy(), self.samples.numpy(), (self.size, self.batch))
        return torch.from_numpy(spike_statistics.fano_factors(counts))

    def psth(self, bin_ms: Any) -> PSTH:
        """The rate in each bin of time, averaged over cells and samples. Use `select` first for fewer of them."""
        width, bins = self._bins(bin_ms, "psth", fewest=1)
        counts = torch.bincount(self.steps // width, minlength=bins)[:bins]
        times_ms = (torch.arange(bins, dtype=torch.float64) * width + self.first_step) * self.dt_ms
        return PSTH(times_ms, counts.double() / (self.batch * self.size * width * self.dt_ms / 1000))

    def correlation(self, bin_ms: Any, *, pairs: Any = None, other: "SpikeTimes | None" = None) -> Tensor:
        """Pearson's correlation of two cells' binned counts in each sample, as (batch, size, size) float64.

        It is NaN where either cell has the same count in every bin, as a silent one has.

        Args:
            pairs: (pairs, 2) cell numbers. Only these are computed, and the result is (batch, pairs).
            other: Another population of the same run, which then gives the second cell of each pair.
        """
        other = self if other is None else other
        self.check_same_run(other, "correlation(other=)")
        if pairs is None:
            shape = self.batch, self.size, other.size
            # One sample's matrix needs about four more of its size while it is computed.
            size = 8 * (self.batch + 4) * self.size * other.size
            check_size(f"correlation: every pair, as {shape}, where pairs= or select() could choose some,", size)
        else:
            pairs = _checked_pairs(pairs, self.size, other.size)
            check_size(f"correlation: {len(pairs):,} pairs in {self.batch:,} samples", 80 * self.batch * len(pairs))
        first = self._binned_counts(bin_ms, "correlation")
        second = first if other is self else other._binned_counts(bin_ms, "correlation")
        if pairs is not None:
            samples = np.arange(self.batch)[:, None]
            rows, other_rows = samples * self.size + pairs[:, 0], samples * other.size + pairs[:, 1]
            values = spike_statistics.pair_correlations(first, second, rows.ravel(), other_rows.ravel())
            return torch.from_numpy(values).view(self.batch, len(pairs))
        matrices = np.empty(shape)
        for k in range(self.batch):
            own = first[k * self.size : (k + 1) * self.size], second[k * other.size : (k + 1) * other.size]
            matrices[k] = spike_statistics.correlation_matrix(*own)
        return torch.from_numpy(matrices)

    def to_neo(self) -> Any:
        """A `neo.Block`, with a segment for each sample and a spike train for each cell. This needs `snnfuse[neo]`.

        `block.segments[sample].spiketrains[cell]` is in ms, on the clock of `times_ms`. Silent cells have empty trains.
        """
        return spike_export.to_neo(self)

    def check_same_run(self, other: Any, what: str) -> None:
        """Refuse `other` unless it holds spike times for the same steps and samples. `what` starts the message."""
        axes = ("dt_ms", "batch", "first_step", "duration_steps")
        if not isinstance(other, SpikeTimes):
            raise SnnError(f"{what}: expected a population's spike times, got {type(other).__name__}")
        if differing := [name for name in axes if getattr(self, name) != getattr(other, name)]:
            raise SnnError(f"{what}: expected the same run and window, but {self} and {other} differ in {differing}")

    def _bins(self, bin_ms: Any, method: str, fewest: int) -> tuple[int, int]:
        """The steps in a bin, and the number of whole bins in the run.

        Spikes are binned by their step, so rounding cannot move one across an edge. A bin of 2.5 steps would hold two
        steps and three in turn, which would look like a rhythm, so it is refused.
        """
        what = f"{method}(bin_ms=)"
        bin_ms = scalar(bin_ms, "ms", what, bare=True)
        width = float(nearest_steps(bin_ms, self.dt_ms))
        if width < 1 or not math.isclose(width * self.dt_ms, bin_ms, rel_tol=1e-6):
            raise SnnError(
                f"{what}: expected a positive, whole number of steps of {self.dt_ms:g} ms, got {bin_ms:g} ms"
            )
        if fewest * width > self.duration_steps:
            raise SnnError(f"{what}: expected room for {fewest} or more bins of {bin_ms:g} ms in {self}")
        return int(width), self.duration_steps // int(width)

    def _binned_counts(self, bin_ms: Any, method: str) -> Any:
        """The spikes of each train in each whole bin, as a sparse matrix with a row for each train."""
        width, bins = self._bins(bin_ms, method, fewest=2)
        kept = self.steps < bins * width
        trains, columns = self._trains()[kept].numpy(), (self.steps[kept] // width).numpy()
        return spike_statistics.count_matrix(trains, columns, (self.batch * self.size, bins))

    def _trains(self) -> Tensor:
        """Each spike's train, which is its place in a flattened (batch, size) table."""
        return self.samples.long() * self.size + self.cells

    def _sum_by_train(self, trains: Tensor, values: Tensor | None = None) -> Tensor:
        return torch.bincount(trains, values, self.batch * self.size).double()

    def _step_at(self, time_ms: Any, name: str, default: int) -> int:
        """The nearest step of this run, or its nearest end."""
        if time_ms is None:
            return default
        step = nearest_steps(scalar(time_ms, "ms", f"window({name}=)", bare=True), self.dt_ms) - self.first_step
        return int(np.clip(step, 0, self.duration_steps))

    def _checked_mask(self, mask: Any) -> Tensor:
        shape = self.duration_steps, self.batch
        if not isinstance(mask, Tensor | np.ndarray) or mask.shape != shape:
            got = f"shape {tuple(mask.shape)}" if hasattr(mask, "shape") else type(mask).__name__
            raise SnnError(f"mask: expected a (time, batch) array of shape {shape}, got {got}")
        return torch.as_tensor(mask != 0).cpu()


def _checked_pairs(pairs: Any, size: int, other_size: int) -> np.ndarray:
    what = "correlation(pairs=)"
    pairs = as_regular(pairs, what)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs) or pairs.dtype.kind not in "iu":
        raise SnnError(
            f"{what}: expected cell numbers such as [(0, 1), (0, 2)], got {pairs.dtype} of shape {pairs.shape}"
        )
    if (outside := ((pairs < 0) | (pairs >= (size, other_size))).any(1)).any():
        raise SnnError(f"{what}: {pairs[outside][0].tolist()} is out of range for {size:,} and {other_size:,} cells")
    return pairs.astype(np.int64)


def _renumbered(what: str, choice: Any, indices: Tensor, count: int) -> tuple[Tensor, int]:
    """Each of `indices` as its rank among the chosen ones of `count`, or -1; and how many are chosen."""
    chosen = np.zeros(count, dtype=bool)
    try:
        chosen[choice if isinstance(choice, slice) else np.asarray(choice)] = True
    except (IndexError, TypeError, ValueError) as error:
        raise SnnError(f"select({what}=): expected a slice, indices or a mask for {count:,} {what} ({error})") from None
    if not chosen.any():
        raise SnnError(f"select({what}=) chooses none of the {count:,} {what}")
    ranks = torch.from_numpy(np.where(chosen, chosen.cumsum() - 1, -1).astype(np.int32))
    return ranks[indices], int(chosen.sum())


def join_batches(parts: Sequence[SpikeTimes]) -> SpikeTimes:
    """The spikes of batches that ran for the same steps, as one batch with their samples in that order."""
    firsts = np.cumsum([0, *(part.batch for part in parts)]).tolist()
    steps, order = torch.cat([part.steps for part in parts]).sort(stable=True)
    samples = torch.cat([part.samples + first for part, first in zip(parts, firsts, strict=False)])[order]
    cells = torch.cat([part.cells for part in parts])[order]
    return replace(parts[0], steps=steps, samples=samples, cells=cells, batch=firsts[-1])
