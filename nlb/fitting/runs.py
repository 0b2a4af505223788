"""Fitting an ensemble of rate models, scoring it, and the run folder that keeps it."""

import hashlib
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.nlb.data.datasets import BinnedDataset
from snn.nlb.data.files import PathLike, write_h5
from snn.nlb.data.rates import submission
from snn.nlb.data.reaching import generate_reaching
from snn.nlb.data.trials import Data, Trials, read_data
from snn.nlb.fitting.ensembles import Options, assemble, finished_members, read_members, train_members, write_members
from snn.nlb.fitting.examples import TrainingSet
from snn.nlb.fitting.member import Member, plan_ensemble
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Ensemble
from snn.nlb.scoring.evaluation import report
from snn.nlb.scoring.scores import Report
from snn.storage import OutputFolder, check_format, provenance, read_checkpoint, read_json, write_json

FORMAT = 1


def fit(
    data: Data,
    out_dir: PathLike,
    settings: Settings | None = None,
    options: Options | None = None,
    *,
    refit: bool = False,
    overwrite: bool = False,
    save_data: bool = False,
) -> Report | None:
    """Train on the training trials, then score the evaluation trials if their held-out spikes are known.

    The default settings are the dataset's recipe. With `refit`, a second ensemble then trains on both sets of trials,
    for predicting new ones; the scores stay those of the first. With `save_data`, the folder also gets `data.h5` and
    `target.h5`. An earlier run in the folder stays whole until the first ensemble is trained and scored. A fit that was
    killed resumes from the members that finished, if it is given the same data, settings and folder.
    """
    settings, train = settings or Settings.recipe(data.dataset.name), data.training_trials()
    scorable = data.eval.heldout is not None
    if refit and not scorable:
        raise SnnError("refitting needs 'eval_spikes_heldout'; test-phase data trains on the validation trials anyway")
    if not np.nansum(train.heldin):
        raise SnnError("there are no spikes in train_spikes_heldin")
    options = options or Options()
    device, bin_ms = resolve_device(options.device, options.backend), data.dataset.bin_ms
    members = _plan(train, bin_ms, settings, options)
    refitted = _plan(train.join(data.eval), bin_ms, settings, options) if refit else []
    request = hashlib.sha256("".join(member.digest for member in members + refitted).encode()).hexdigest()
    arrays = train.arrays("train") | data.eval.arrays("eval")
    made = provenance(seeds={"fit": options.seed}, dt_ms=members[0].data.layout.step_ms, data=arrays)
    run: dict[str, Any] = {"format": FORMAT, "group": str(data.dataset), "settings": asdict(settings)}
    run |= {"request": request, "provenance": made}
    names = ["member-*/*", "refit-*/*", *(f"member-{index}/last.ckpt" for index in range(len(members)))]
    names += [f"refit-{index}/last.ckpt" for index in range(len(refitted))]
    names += [*(("data.h5", "target.h5") if save_data else ()), "submission.h5", "metrics.json", "run.json"]

    overwrite = overwrite or (refit and _awaits_refit(out_dir, request))
    claim = OutputFolder(out_dir, names, overwrite=overwrite, recognise=_part_of_a_fit)
    with claim as folder, finished_members(out_dir) as store:
        checkpoints = train_members(members, options, store, "members")
        rates = submission(assemble(checkpoints, bin_ms, options.backend).to(device), data)
        scores = report(data.target, rates) if scorable else None
        with folder.writing() as draft:
            if save_data:
                data.write(draft / "data.h5")
                write_h5(draft / "target.h5", data.target)
            run["members"] = write_members(checkpoints, draft, "member")
            write_json(draft / "run.json", run)
            write_h5(draft / "submission.h5", rates)
            if scores is not None:
                values = {name: score["value"] for name, score in scores.to_json()["scores"][str(data.dataset)].items()}
                write_json(draft / "metrics.json", values | scores.to_json())
        if refit:
            checkpoints = train_members(refitted, options, store, "refit")
            seen = sorted(_fingerprints(train.heldin) | _fingerprints(data.eval.heldin))
            with folder.writing() as draft:
                run |= {"refit": write_members(checkpoints, draft, "refit"), "refit_trials": seen}
                write_json(draft / "run.json", run)
    return scores


def _plan(trials: Trials, bin_ms: int, settings: Settings, options: Options) -> list[Member]:
    return plan_ensemble(TrainingSet.of(trials, bin_ms, settings.step_ms), settings, options.seed)


def _awaits_refit(out_dir: PathLike, request: str) -> bool:
    """Whether the folder holds the first ensemble of this very request, whose refit was killed."""
    with suppress(SnnError):
        stored = read_json(Path(out_dir, "run.json"))
        return isinstance(stored, dict) and stored.get("request") == request and "refit" not in stored
    return False


def _part_of_a_fit(file: Path) -> bool:
    """Whether `fit` wrote a file, judging by its folder, for the runs of release 0.1."""
    if (checkpoint := file.with_name("last.ckpt")).exists():
        trained = file.name in ("best.ckpt", "last.ckpt", "metrics.csv", "metrics.json")
        return trained and "nlb" in read_checkpoint(checkpoint)
    Run.load(file.parent)  # This refuses any folder but that of a finished run.
    if file.name in ("data.h5", "target.h5"):  # They are the user's own, unless they hold the generated reaches.
        return np.array_equal(read_data(file.with_name("data.h5")).eval.heldin, generate_reaching()[0].eval.heldin)
    return True


def cross_validate(
    data: Data,
    folds: int = 5,
    settings: Settings | None = None,
    options: Options | None = None,
) -> list[Report]:
    """Fit and score each fold of the training trials, for choosing settings. The evaluation trials are not used."""
    with tempfile.TemporaryDirectory() as scratch:
        reports = [fit(fold, Path(scratch, str(k)), settings, options) for k, fold in enumerate(data.folds(folds))]
    return [each for each in reports if each is not None]


def _fingerprints(heldin: np.ndarray) -> set[str]:
    """One for each trial with spikes, from its neurons' totals."""
    totals = np.nansum(heldin, 1, dtype=float).astype("<i8")
    return {hashlib.sha256(row.tobytes()).hexdigest()[:16] for row in totals if row.any()}


@dataclass(frozen=True)
class Run:
    """A folder that `fit` wrote."""

    folder: Path
    dataset: BinnedDataset
    members: Mapping[str, str]
    refit: Mapping[str, str]
    refit_trials: frozenset[str]

    @classmethod
    def load(cls, folder: PathLike) -> "Run":
        path = Path(folder, "run.json")
        if not path.is_file():
            raise SnnError(f"{folder} is not a finished run of `snn nlb fit`: it has no run.json")
        stored = read_json(path)
        check_format(path, stored.get("format") if isinstance(stored, dict) else None, FORMAT)
        if not (stored.get("members") and "group" in stored):
            raise SnnError(f"{path} is altered: it lacks 'group' or 'members'")
        seen = frozenset(stored.get("refit_trials", ()))
        return cls(Path(folder), BinnedDataset.parse(stored["group"]), stored["members"], stored.get("refit", {}), seen)

    @property
    def files(self) -> list[Path]:
        """What predicting reads."""
        return [self.folder / name for name in ("run.json", *self.members, *self.refit)]

    def uses_refit(self, data: Data) -> bool:
        """Whether there is a refitted ensemble that has not seen the held-out spikes of these evaluation trials."""
        return bool(self.refit) and not self.refit_trials & _fingerprints(data.eval.heldin)

    def ensemble(self, refit: bool = False, bin_ms: int | None = None, backend: str = "auto") -> Ensemble:
        """The first or the refitted ensemble, on the CPU, for bins of `bin_ms`: by default those it was fitted on."""
        if refit and not self.refit:
            raise SnnError(f"{self.folder} was not refitted")
        checkpoints = read_members(self.folder / "run.json", self.refit if refit else self.members)
        return assemble(checkpoints, bin_ms or self.dataset.bin_ms, backend)

    def predict(self, data: Data, device: torch.device | str = "cpu") -> dict[str, dict[str, np.ndarray]]:
        """The submission for `data`, from the refitted ensemble if `uses_refit`, and otherwise from the first."""
        if data.dataset.name != self.dataset.name:
            raise SnnError(f"{self.folder} was fitted on {self.dataset.name}, not {data.dataset.name}")
        return submission(self.ensemble(self.uses_refit(data), data.dataset.bin_ms).to(device), data)
