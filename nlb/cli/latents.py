"""`snn nlb latents`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.errors import SnnError
from snn.execution import flags
from snn.nlb.cli.arguments import Actions, Arguments, add_action, add_training_flags, given_settings
from snn.nlb.models.settings import Settings
from snn.nlb.recordings.recording import TIME_UNITS

if TYPE_CHECKING:
    from snn.nlb.recordings.binning import BinnedSpikes


def add_actions(actions: Actions) -> None:
    sub = add_action(
        actions,
        "latents",
        _latents,
        "session.nwb --trials trials --align go_time --window -500 1000 --color-by target --out-dir runs/session",
        "kilosort_folder --units group=good --out-dir runs/whole_recording",
        "session.nwb --trials new_trials.csv --run runs/session --out-dir runs/new_trials",
    )
    add = sub.add_argument
    text = "an NWB file, a Kilosort or phy folder, or a CSV or NPZ file with each spike's time and unit"
    add("recording", type=Path, metavar="RECORDING", help=text)
    flags.add_output_flags(sub)
    add("--latents", dest="count", type=int, metavar="N", help="how many latents to write (default: 8)")
    add("--bin-ms", type=float, metavar="MS", help="default: 20")
    add("--color-by", "--colour-by", metavar="COLUMN", help="the column of the trials that colours the pictures")
    add("--run", type=Path, metavar="DIR", help="apply this earlier run to new trials, instead of fitting")

    add = sub.add_argument_group("spikes").add_argument
    text = "keep the units that meet it, such as group=good,mua or 'snr>=3' (repeatable)"
    add("--units", action="append", default=[], metavar="CONDITION", help=text)
    add("--time-unit", choices=TIME_UNITS, help="of the spike times (default: s, or samples for Kilosort)")
    add("--sample-rate", type=float, metavar="HZ", help="for times in samples (default: from params.py)")

    add = sub.add_argument_group("trials", "Without any of these, the recording is fitted as a whole.").add_argument
    add("--trials", metavar="TABLE_OR_CSV", help="an interval table of the NWB file, or a CSV file (default: trials)")
    add("--align", metavar="COLUMN", help="the event that is time 0 (default: start_time)")
    text = "around the event (default: from the event to --end)"
    add("--window", type=float, nargs=2, metavar=("FROM_MS", "TO_MS"), help=text)
    text = "ends trials of unequal length; TO_MS then counts from it (default without --window: stop_time)"
    add("--end", metavar="COLUMN", help=text)
    text = "keep the trials that meet it, such as correct=1 (repeatable)"
    add("--where", action="append", default=[], metavar="CONDITION", help=text)
    add("--trial-time-unit", choices=TIME_UNITS, default="s", help="of the trials' times (default: s)")
    add_training_flags(sub, default="chosen from held-out trials", without=["latents"])


def _latents(arguments: Arguments) -> None:
    """write the latents and rates of your own recording"""
    settings = (Settings.read(arguments.config) if arguments.config else {}) | given_settings(arguments)
    if arguments.run and (settings or arguments.count is not None):
        raise SnnError("--run applies a finished fit, so --latents and the settings cannot be changed")
    spikes = _read_spikes(arguments)

    from snn.nlb.fitting.runs import Options
    from snn.nlb.latents.runs import apply_latents, fit_latents

    options = Options(arguments.seed, arguments.device, arguments.backend, progress=True)
    shared = {"color_by": arguments.color_by, "options": options, "overwrite": arguments.overwrite}
    if arguments.run:
        result = apply_latents(arguments.run, spikes, arguments.out_dir, **shared)
    else:
        result = fit_latents(spikes, arguments.out_dir, arguments.count, settings=settings, **shared)
    print(f"When {arguments.run} was fitted: {result.verdict}" if arguments.run else result.verdict)
    count, share = result.latents.shape[2], result.axes.explained_variance.sum()
    print(f"{arguments.out_dir / 'latents.npz'}: {count} latents, with {share:.0%} of the fitted log rates' variance")


def _read_spikes(arguments: Arguments) -> "BinnedSpikes":
    """Read and bin the recording, and say what was found. This comes before PyTorch loads, so that errors are quick."""
    from snn.nlb.recordings.binning import LeftOutWarning, bin_spikes
    from snn.nlb.recordings.reading import read_recording

    recording = read_recording(
        arguments.recording, units=arguments.units, time_unit=arguments.time_unit, sample_rate=arguments.sample_rate
    )
    cutting = _cutting(arguments) | {"where": arguments.where, "time_unit": arguments.trial_time_unit}
    with warnings.catch_warnings(action="ignore", category=LeftOutWarning):  # The same notes are printed below.
        spikes = bin_spikes(recording, arguments.trials, **cutting)
    trials, bins, units = spikes.counts.shape
    what = "The whole recording has" if spikes.align is None else f"{trials} trials have up to"
    print(f"{what} {bins} bins of {spikes.bin_ms:g} ms, and {units} units.", *spikes.notes, sep="\n", flush=True)
    if spikes.align is None and recording.tables:
        print(f"To fit trials instead, give --trials one of: {', '.join(recording.tables)}.", flush=True)
    return spikes


def _cutting(arguments: Arguments) -> dict[str, Any]:
    """How to cut and bin the trials. With --run, what the flags leave open is as it was in that run."""
    from snn.nlb.latents.results import read_summary

    names = ("bin_ms", "align", "window", "end")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.run is None:
        return given
    inherited = ["bin_ms"]
    if arguments.trials or arguments.where or given.keys() - {"bin_ms"}:
        inherited += ["align"] if given.keys() & {"window", "end"} else ["align", "window", "end"]
    summary = read_summary(arguments.run)
    return {name: summary[name] for name in inherited} | given
