"""Counts a recording's spikes in the bins of its trials, straight from the spike times."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.nwb.session import Stretches
from snn.nlb.recordings.recording import Recording, ticks_per_second
from snn.nlb.recordings.tables import Conditions, Table, listing, plain_name
from snn.nlb.recordings.text import FIRST_UNNAMED, read_table
from snn.storage import check_size
from snn.storage.files import PathLike

_TRIAL_IDS = ("trial_id", "id", "trial", FIRST_UNNAMED)
_ENOUGH_TRIALS = 5
_LONGEST_LEAD_S = 2.0
"""An event, such as the start of a baseline, may well come this long before its trial's `start_time`."""
_ROUNDING_S = 1e-9
"""Two times that are this close differ only by rounding."""


class LeftOutWarning(UserWarning):
    """Some units, trials or bins were left out. The text is also among the result's `notes`."""


@dataclass(frozen=True)
class BinnedSpikes:
    """What `bin_spikes` returns. Trials and units keep the order of their tables."""

    counts: np.ndarray = field(repr=False)
    """(trial, bin, unit). A bin is NaN after its trial's end, and where the unit was not observed throughout it."""
    bin_ms: float
    times_ms: np.ndarray = field(repr=False)
    """The centre of each bin, from the trial's event."""
    event_times_s: np.ndarray = field(repr=False)
    """The time of each trial's event in the recording."""
    lengths: np.ndarray = field(repr=False)
    """The number of bins in each trial."""
    trials: Table = field(repr=False)
    units: Table = field(repr=False)
    align: str | None = None
    """The column of the event. It is None for a continuous recording, which is one trial with its event at 0 s."""
    window: tuple[float, float] | None = None
    end: str | None = None
    files: tuple[Path, ...] = ()
    """The files that the spikes and trials were read from."""
    notes: tuple[str, ...] = ()
    """What was left out, and why."""


def bin_spikes(
    recording: Recording,
    trials: PathLike | Mapping[str, Any] | None = None,
    *,
    align: str | None = None,
    window: Sequence[float] | None = None,
    end: str | None = None,
    bin_ms: float = 20,
    where: Conditions = (),
    time_unit: str = "s",
) -> BinnedSpikes:
    """Count spikes in each trial or, if no argument describes trials, throughout the recording.

    Args:
        trials: The name of an interval table, a CSV file, or columns as a mapping or a data frame. The default is the
            table "trials".
        align: The column of the event that is time 0. The default is "start_time".
        window: From and to, in ms from the event. Without it, a trial runs from its event to `end`.
        end: The column that ends trials of unequal length. The window's second number then counts from it. Without a
            window, the default is "stop_time".
        bin_ms: The width of a bin. A trial has as many whole bins as fit in it.
        where: Conditions that the trials must meet, such as "correct=1".
        time_unit: The unit of the trials' times: "s", "ms" or "samples".
    """
    if not isinstance(recording, Recording):
        raise SnnError(f"expected the result of read_recording, got {type(recording).__name__}")
    if not (isinstance(bin_ms, Real) and 0 < bin_ms < np.inf):
        raise SnnError(f"the bin width must be a positive number of ms, got {bin_ms!r}")
    if trials is None and align is None and window is None and end is None and not where:
        spikes = _continuous(recording, float(bin_ms))
    else:
        table, files = _trial_table(recording, "trials" if trials is None else trials)
        if not len(table):
            raise SnnError(f"{table.name} has no trials")
        table, end = table.take(table.matching(where)), end or ("stop_time" if window is None else None)
        scale = ticks_per_second(time_unit, recording.sample_rate)
        spikes = _in_trials(recording, table, scale, align or "start_time", window, end, float(bin_ms))
        spikes = replace(spikes, files=(*recording.files, *files))
    for note in spikes.notes:
        warnings.warn(note, LeftOutWarning, stacklevel=2)
    return spikes


def _in_trials(
    recording: Recording,
    table: Table,
    scale: float,
    align: str,
    window: Sequence[float] | None,
    end: str | None,
    bin_ms: float,
) -> BinnedSpikes:
    """The counts of the table's trials. Its times are divided by `scale` to give seconds."""
    before, after = _window(window, has_end=end is not None)
    notes = list(recording.notes)
    event, last = table.numbers(align) / scale, table.numbers(end or align) / scale

    def leave_out(rows: np.ndarray, reason: str) -> np.ndarray:
        """Report the trials in the mask `rows`, and return the mask of the others."""
        if rows.all():
            raise SnnError(f"{table.name}: no trial is left, because {reason}")
        if rows.any():
            notes.append(f"Left out {rows.sum()} trial(s) because {reason}: id {listing(table.ids[rows])}.")
        return ~rows

    columns = repr(align) if end in (None, align) else f"{align!r} or {end!r}"
    kept = leave_out(np.isnan(event) | np.isnan(last), f"{columns} is NaN or empty")
    table, event, last = table.take(kept), event[kept], last[kept]
    if (starts := _starts(table)) is not None:
        _check_one_clock(table, starts / scale, {align: event, end or align: last})
        # Tables that began as zeros, as MATLAB's do, keep a 0 or a -1 where an event never happened.
        unset = (np.minimum(event, last) <= 0) & (np.minimum(event, last) + _LONGEST_LEAD_S < starts / scale)
        kept = leave_out(unset, f"{columns} is 0 or less, long before the trial starts")
        table, event, last = table.take(kept), event[kept], last[kept]
    # A file that says when its units were observed may list trials from other times. They are left out below.
    is_own = table.name in (each.name for each in recording.tables.values())
    if not is_own or any(each is None for each in recording.observed):
        _check_inside(recording, table, event + before / 1000, last + after / 1000, np.maximum(event, last))
    lengths = np.floor((1000 * (last - event) + after - before) / bin_ms + 1e-6)
    kept = leave_out(lengths < 1, f"the window is shorter than one bin of {bin_ms:g} ms")
    table, event, lengths = table.take(kept), event[kept], lengths[kept]

    counts = _count(recording, event, before, lengths, bin_ms, recording.span)
    kept = leave_out(np.isnan(counts).all((1, 2)), "no unit was observed in the window")
    if not kept.all():
        table, event, lengths = table.take(kept), event[kept], lengths[kept]
        counts = counts[kept, : int(lengths.max())]
    if not (counts > 0).any():
        stop = f"{after:g} ms from {end or align!r}"
        raise SnnError(f"there are no spikes in the window from {before:g} ms from {align!r} to {stop}, in any trial")
    overhanging = (event + before / 1000 < recording.span[0] - _ROUNDING_S) | (
        event + (before + lengths * bin_ms) / 1000 > recording.span[1] + _ROUNDING_S
    )
    if overhanging.any():
        notes.append(f"Some bins are outside the recording, and so NaN, in trial {listing(table.ids[overhanging])}.")
    return BinnedSpikes(
        counts=counts,
        bin_ms=bin_ms,
        times_ms=before + (np.arange(counts.shape[1]) + 0.5) * bin_ms,
        event_times_s=event,
        lengths=lengths.astype(np.int64),
        trials=table,
        units=recording.units,
        align=align,
        window=(before, after),
        end=end,
        notes=tuple(notes),
    )


def _trial_table(recording: Recording, trials: PathLike | Mapping[str, Any]) -> tuple[Table, tuple[Path, ...]]:
    """The table, and its file if it has one of its own."""
    if not isinstance(trials, str | os.PathLike):
        if not hasattr(trials, "keys"):
            raise SnnError("trials must be a table's name, a CSV file, or columns such as {'start_time': [...]}")
        return Table.of("the table of trials", trials, _TRIAL_IDS), ()
    if str(trials) not in recording.tables and Path(trials).exists():
        return read_table(trials, _TRIAL_IDS), (Path(trials),)
    return recording.table(str(trials)), ()


def _window(window: Sequence[float] | None, has_end: bool) -> tuple[float, float]:
    if window is None:
        return 0.0, 0.0
    is_pair = np.shape(window) == (2,) and all(isinstance(ms, Real) and np.isfinite(ms) for ms in window)
    if not is_pair or not (has_end or window[0] < window[1]):
        raise SnnError(f"the window must be two times in ms, from and to, with the earlier first; got {window!r}")
    return float(window[0]), float(window[1])


def _starts(table: Table) -> np.ndarray | None:
    """When the trials start, if the table has numbers that say so."""
    found = [values for name, values in table.columns.items() if plain_name(name) in ("start_time", "start")]
    return found[0].astype(float) if len(found) == 1 and found[0].dtype.kind != "U" else None


def _check_one_clock(table: Table, starts: np.ndarray, events: Mapping[str, np.ndarray]) -> None:
    """Refuse events that stay put while the trials move on. Every window would hold the recording's first seconds."""
    for name, times in events.items():
        known = np.isfinite(starts) & np.isfinite(times)
        if known.sum() >= _ENOUGH_TRIALS and np.abs(times[known]).max() < np.ptp(starts[known]) / 2:
            raise SnnError(
                f"{table.name}: the times in {name!r} seem to count from the start of each trial. They end at "
                f"{times[known].max():.6g} s, and the last trial starts at {starts[known].max():.6g} s. "
                "Give times on the recording's clock, by adding each trial's start to them"
            )


def _check_inside(recording: Recording, table: Table, start: np.ndarray, stop: np.ndarray, times: np.ndarray) -> None:
    """Refuse trials that miss the recording, or outlast it twice over. `times` are the latest that the table gave."""
    first, last = recording.span
    outside = (stop <= first) | (start >= last) | (stop - start > 2 * (last - first))
    if not outside.any():
        return
    advice = "check the window, and that both use the same clock, or leave those trials out with --where"
    if 10 * last < times.max() < np.inf:
        unit = "milliseconds" if times.max() <= 1000 * last else "samples"
        advice = f"their times look like {unit}, not seconds; say so with --trial-time-unit ms or samples"
    raise SnnError(
        f"{table.name}: {outside.sum()} of {len(table)} trials are outside the recording (id "
        f"{listing(table.ids[outside])}). The recording runs from {first:.6g} to {last:.6g} s, and the trials from "
        f"{start.min():.6g} to {stop.max():.6g} s: {advice}"
    )


def _continuous(recording: Recording, bin_ms: float) -> BinnedSpikes:
    """One trial, on a grid of bins from 0 s, that ends with the last spike or the last observed interval."""
    stop = recording.span[1] - _ROUNDING_S
    if all(each is None for each in recording.observed):
        stop = max((times[-1] + _ROUNDING_S for times in recording.spike_times if len(times)), default=stop)
    first = np.floor(1000 * recording.span[0] / bin_ms)
    lengths = np.array([np.floor(1000 * stop / bin_ms) + 1 - first])
    counts = _count(recording, np.zeros(1), first * bin_ms, lengths, bin_ms, (-np.inf, np.inf))
    if not (counts > 0).any():
        raise SnnError(f"{recording.name}: the units have no spikes while they are observed")
    return BinnedSpikes(
        counts=counts,
        bin_ms=bin_ms,
        times_ms=(first + np.arange(counts.shape[1]) + 0.5) * bin_ms,
        event_times_s=np.zeros(1),
        lengths=lengths.astype(np.int64),
        trials=Table("a continuous recording", np.arange(1), {}),
        units=recording.units,
        files=recording.files,
        notes=recording.notes,
    )


def _count(
    recording: Recording,
    events: np.ndarray,
    from_ms: float,
    lengths: np.ndarray,
    bin_ms: float,
    span: tuple[float, float],
) -> np.ndarray:
    """(trial, bin, unit) counts. A unit with no observed intervals of its own is observed during `span`."""
    trials, bins, units = len(events), lengths.max(), len(recording.units)
    check_size(f"counts of {trials} trial(s), {bins:.0f} bins and {units} units", trials * bins * (4 * units + 32))
    edges = events[:, None] + (from_ms + np.arange(bins + 1) * bin_ms) / 1000
    in_trial, ends = np.arange(bins) < lengths[:, None], (np.arange(trials), lengths.astype(int))
    counts = np.empty((trials, int(bins), units), np.float32)
    valid = in_trial & ~overlaps(edges[:, :-1], edges[:, 1:], recording.invalid)
    throughout = valid & _covered(edges, np.array([span]))
    for unit, (times, intervals) in enumerate(zip(recording.spike_times, recording.observed, strict=True)):
        observed = throughout if intervals is None else valid & _covered(edges, intervals)
        if recording.converted:  # Our own rounding must not move a spike out of the bin that starts at its sample.
            before = np.searchsorted(times, edges - _ROUNDING_S)
        else:  # As in numpy.histogram, times are compared as they are, and a trial's last bin includes its end.
            before = np.searchsorted(times, edges)
            before[ends] = np.searchsorted(times, edges[ends], side="right")
        counts[..., unit] = np.where(observed, np.diff(before), np.nan)
    return counts


def overlaps(start: np.ndarray, stop: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """Whether the time from each start to its stop overlaps any of the (interval, 2) times, all in seconds."""
    started = np.searchsorted(np.sort(intervals[:, 0]), stop - _ROUNDING_S)
    already_over = np.searchsorted(np.sort(intervals[:, 1]), start + _ROUNDING_S)
    return started > already_over


def _covered(edges: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """Which bins lie wholly within the intervals. Intervals that touch count as one."""
    stretches = Stretches.merged(intervals + np.array([-_ROUNDING_S, _ROUNDING_S]))
    index = stretches.index(edges[:, :-1])
    return (index >= 0) & (edges[:, 1:] <= stretches.stop[index])
