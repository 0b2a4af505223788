"""Writes spike times as an NWB file, through pynwb."""

from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from snn import __version__
from snn.errors import SnnError
from snn.model import SpikeTimes
from snn.model.spike_export import grouped, optional_library
from snn.storage import atomic_write, output_file


def write_nwb(
    path: str | Path, spike_times: SpikeTimes | Mapping[str, SpikeTimes], *, overwrite: bool = False, **metadata: Any
) -> Path:
    """Write spike times as an NWB file. This needs the extra `snnfuse[nwb]`.

    Each cell is a row of the units table, with its `population` and its `cell` number. NWB has one clock, in seconds,
    so the samples of a batch follow each other without a gap, as the rows of the trials table.

    Args:
        spike_times: One population's, or several of one run by name, such as `result.spike_times`.
        metadata: Arguments of `pynwb.NWBFile`, such as `session_description` or `experimenter`.
    """
    pynwb = optional_library("pynwb", "nwb", "write_nwb")
    populations = _of_one_run(spike_times)
    run = next(iter(populations.values()))
    defaults = {
        "session_description": f"Simulated by snnfuse {__version__}",
        "identifier": str(uuid4()),
        "session_start_time": datetime.now(UTC),
    }
    try:
        file = pynwb.NWBFile(**defaults | metadata)
    except (TypeError, ValueError) as error:
        raise SnnError(f"write_nwb: pynwb refuses the metadata ({error})") from None
    edges = _seconds(run, np.arange(run.batch + 1) * run.duration_steps)
    for start, stop in pairwise(edges):
        file.add_trial(start_time=start, stop_time=stop)
    file.units = _units_table(pynwb, populations, run.dt_ms, edges[[0, -1]])
    with output_file(path, overwrite=overwrite), atomic_write(path) as draft, pynwb.NWBHDF5IO(draft, "w") as io:
        io.write(file)
    return Path(path)


def _of_one_run(spike_times: Any) -> Mapping[str, SpikeTimes]:
    populations = spike_times if isinstance(spike_times, Mapping) else {"cells": spike_times}
    if not populations:
        raise SnnError("write_nwb: there are no spike times; simulate with spike_times=")
    for name, spikes in populations.items():
        if not isinstance(spikes, SpikeTimes):
            raise SnnError(f"write_nwb: expected result.spike_times or one of its values, got {type(spikes).__name__}")
        spikes.check_same_run(next(iter(populations.values())), f"write_nwb: population {name!r}")
    return populations


def _seconds(spikes: SpikeTimes, steps: np.ndarray) -> np.ndarray:
    """One formula serves spikes and trials, so a spike in a trial's first step has exactly the trial's start time."""
    return (spikes.first_step + steps) * spikes.dt_ms / 1000


def _units_table(pynwb: Any, populations: Mapping[str, SpikeTimes], dt_ms: float, span: np.ndarray) -> Any:
    """The table is made from whole columns, because adding a large circuit's cells one by one is slow."""
    seconds, rows, cells = [], [], []
    names: list[str] = []
    for name, x in populations.items():
        seconds.append(_seconds(x, x.samples.numpy().astype(np.int64) * x.duration_steps + x.steps.numpy()))
        rows.append(x.cells.numpy().astype(np.int64) + len(names))
        names += [str(name)] * x.size
        cells.append(np.arange(x.size))
    times, ends = grouped(np.concatenate(seconds), np.concatenate(rows), len(names))
    column = pynwb.core.VectorData
    spike_column = column(name="spike_times", description="The start of each spike's step, in seconds", data=times)
    # These tell a reader that a silent stretch at either end of the run was observed.
    observed = column(name="obs_intervals", description="The whole run", data=np.tile(span, (len(names), 1)))
    columns = [
        spike_column,
        pynwb.core.VectorIndex(name="spike_times_index", data=ends.astype(np.uint64), target=spike_column),
        observed,
        pynwb.core.VectorIndex(name="obs_intervals_index", data=np.arange(1, len(names) + 1), target=observed),
        column(name="population", description="The cell's population", data=np.array(names, dtype=object)),
        column(name="cell", description="The cell's number in its population", data=np.concatenate(cells)),
    ]
    return pynwb.misc.Units(
        name="units", description="Simulated cells", id=np.arange(len(names)), columns=columns, resolution=dt_ms / 1000
    )
