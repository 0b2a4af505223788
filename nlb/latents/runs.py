"""Fits latents to binned spikes, and applies a fitted run to new trials."""

import warnings
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.nlb.fitting.counts import CountsFit, fit_counts
from snn.nlb.fitting.ensembles import Options, finished_members
from snn.nlb.latents.axes import LatentAxes
from snn.nlb.latents.plots import PICTURES, write_pictures
from snn.nlb.latents.results import ARRAYS_FILE, SUMMARY_FILE, Latents, read_axes, read_summary
from snn.nlb.latents.segments import Segments, is_long, segment_bins
from snn.nlb.models.settings import Settings
from snn.nlb.recordings.binning import BinnedSpikes, LeftOutWarning
from snn.nlb.recordings.tables import listing, plain_name
from snn.settings import whole_number
from snn.storage import OutputFolder, provenance
from snn.storage.files import PathLike

DEFAULT_LATENTS = 8
_FILES = [*CountsFit.FILES, *PICTURES, ARRAYS_FILE, SUMMARY_FILE]
_LARGEST_DIGESTED = 2**30
"""An NWB file may also hold hours of raw voltage. For a file that large, the digest of the counts has to do."""


def fit_latents(
    spikes: BinnedSpikes,
    out_dir: PathLike,
    latents: int | None = None,
    *,
    color_by: str | None = None,
    settings: Mapping[str, Any] | None = None,
    options: Options | None = None,
    overwrite: bool = False,
) -> Latents:
    """Fit an ensemble that reads every unit, and write its latents, rates, pictures and networks to `out_dir`.

    Args:
        latents: How many latents to return. The default is 8, or the number of units if that is smaller.
        color_by: The column of the trials that colours the pictures.
        settings: Values for fields of `Settings`. The others are chosen from held-out trials.
    """
    _check_request(spikes, color_by)
    options = options or Options()
    spikes = _keep_units(spikes, ~np.isnan(spikes.counts).all((0, 1)), "were never observed in these trials")
    units = len(spikes.units)
    count = min(DEFAULT_LATENTS, units) if latents is None else whole_number(latents, "the number of latents")
    if count > units:
        raise SnnError(f"{count} latents need at least as many units, but there are {units}")
    fixed = _fixed_settings(settings, count)
    resolve_device(options.device, options.backend)
    in_segments = _needs_segments(spikes)
    segments = Segments.of(spikes.counts, segment_bins(spikes.bin_ms) if in_segments else None)
    claim = OutputFolder(out_dir, _FILES, overwrite=overwrite, sources=spikes.files)
    with claim as folder, finished_members(out_dir) as store:
        fitted = fit_counts(
            segments.cut(),
            spikes.bin_ms,
            continuous=in_segments,
            spans=segments.spans(spikes),
            fixed=fixed,
            options=options,
            store=store,
        )
        rates = _rates(fitted, segments, options)
        axes = LatentAxes.fit(rates, count)
        result = Latents(spikes, rates, axes.project(rates), axes, fitted.co_bps, fitted.smoothing_co_bps)
        with folder.writing() as draft:
            fitted.save(draft)
            _write(result, draft, color_by, {"fit": options.seed}, segment_bins=segments.bins if in_segments else None)
    return result


def apply_latents(
    run: PathLike,
    spikes: BinnedSpikes,
    out_dir: PathLike | None = None,
    *,
    color_by: str | None = None,
    options: Options | None = None,
    overwrite: bool = False,
) -> Latents:
    """The rates of new trials of any length, and their latents on the axes of `run`, a folder of `fit_latents`.

    The spikes need the run's bin width and all of its units, which are matched by id. The scores are those of the fit.
    """
    _check_request(spikes, color_by)
    options = options or Options()
    if out_dir is None:
        return _apply(run, spikes, options)
    sources = [*spikes.files, Path(run, SUMMARY_FILE)]
    with OutputFolder(out_dir, _FILES, overwrite=overwrite, sources=sources) as folder:
        result = _apply(run, spikes, options)
        with folder.writing() as draft:
            _write(result, draft, color_by, {}, fitted_in=Path(run).resolve().name)
    return result


def _apply(run: PathLike, spikes: BinnedSpikes, options: Options) -> Latents:
    summary = read_summary(run)
    if "fitted_in" in summary:
        raise SnnError(f"{run} holds no networks: it was made by applying the run {summary['fitted_in']!r}; give that")
    if spikes.bin_ms != summary["bin_ms"]:
        raise SnnError(f"{run} was fitted on bins of {summary['bin_ms']:g} ms, not {spikes.bin_ms:g} ms")
    axes, fitted_ids = read_axes(run)
    spikes, order = _match_units(spikes, fitted_ids, run)
    fitted, counts = CountsFit.load(run), spikes.counts[..., order]
    if fitted.settings.clock and summary["segment_bins"] is None:
        late = _bins_after_fitted_start(spikes, summary, run)
        counts = np.pad(counts, ((0, 0), (late, 0), (0, 0)), constant_values=np.nan)
        rates = _rates(fitted, Segments.of(counts, None), options)[:, late:]
    else:
        length = summary["segment_bins"] or (segment_bins(spikes.bin_ms) if _needs_segments(spikes) else None)
        rates = _rates(fitted, Segments.of(counts, length), options)
    back = np.argsort(order)
    latents = axes.project(rates)
    return Latents(spikes, rates[..., back], latents, axes.for_units(back), fitted.co_bps, fitted.smoothing_co_bps)


def _needs_segments(spikes: BinnedSpikes) -> bool:
    return spikes.align is None or is_long(spikes.counts.shape[1], spikes.bin_ms)


def _check_request(spikes: BinnedSpikes, color_by: str | None) -> None:
    if not isinstance(spikes, BinnedSpikes):
        raise SnnError(f"expected the result of bin_spikes, got {type(spikes).__name__}")
    if color_by is not None:
        spikes.trials.column(color_by)


def _fixed_settings(settings: Mapping[str, Any] | None, latents: int) -> dict[str, Any]:
    """The user's settings, with networks that are wide enough to give `latents` dimensions."""
    fixed = dict(vars(settings) if isinstance(settings, Settings) else settings or {})
    names = [each.name for each in fields(Settings)]
    if unknown := [name for name in fixed if name not in names]:
        raise SnnError(f"there is no setting {unknown[0]!r}; the settings are {', '.join(names)}")
    width = Settings(**fixed).latents
    # Left to itself, the fit may choose networks as narrow as the default number of latents.
    if latents > (width if "latents" in fixed else DEFAULT_LATENTS):
        fixed["latents"] = max(latents, width)
    return fixed


def _rates(fitted: CountsFit, segments: Segments, options: Options) -> np.ndarray:
    device = "cpu" if options.device == "auto" else options.device
    return segments.rates(lambda counts: fitted.predict(counts, device).main)


def _keep_units(spikes: BinnedSpikes, kept: np.ndarray, reason: str) -> BinnedSpikes:
    if kept.all():
        return spikes
    note = f"Left out the units that {reason}: {listing(spikes.units.ids[~kept])}."
    warnings.warn(note, LeftOutWarning, stacklevel=3)
    return replace(spikes, counts=spikes.counts[..., kept], units=spikes.units.take(kept), notes=(*spikes.notes, note))


def _match_units(spikes: BinnedSpikes, fitted_ids: np.ndarray, run: PathLike) -> tuple[BinnedSpikes, np.ndarray]:
    """The spikes of the run's units alone, in their own order, and the position there of each unit of the run."""
    given, wanted = spikes.units.ids.astype(str), fitted_ids.astype(str)
    if len(missing := wanted[~np.isin(wanted, given)]):
        raise SnnError(f"{run} was fitted on units that these spikes lack: {listing(missing)}")
    known = np.isin(given, wanted)
    spikes = _keep_units(spikes, known, "the run was not fitted on")
    position = {unit: index for index, unit in enumerate(given[known])}
    return spikes, np.array([position[unit] for unit in wanted])


def _bins_after_fitted_start(spikes: BinnedSpikes, summary: Mapping[str, Any], run: PathLike) -> int:
    """Networks with a clock have learned what happens at each time from the event, so new trials must line up."""
    fitted_from, new_from = ((window or (0.0,))[0] for window in (summary["window"], spikes.window))
    if plain_name(spikes.align or "") != plain_name(summary["align"]) or new_from < fitted_from:
        raise SnnError(
            f"{run} has learned the time in the trial, from {fitted_from:g} ms after {summary['align']!r} on. "
            "Give trials with that event, whose window starts no earlier, or fit again with --clock 0"
        )
    return round((new_from - fitted_from) / spikes.bin_ms)


def _write(result: Latents, draft: Path, color_by: str | None, seeds: Mapping[str, int], **facts: Any) -> None:
    spikes = result.spikes
    files = {file.name: file for file in spikes.files if file.is_file() and file.stat().st_size <= _LARGEST_DIGESTED}
    made = provenance(seeds=seeds, dt_ms=spikes.bin_ms, data={"counts": spikes.counts, **files})
    result.write(draft, facts | {"provenance": made})
    write_pictures(result, draft, color_by)
