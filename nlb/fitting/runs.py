"""Fitting an ensemble of rate models, scoring it, and the run folder that keeps it."""

import hashlib
import sys
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snn.errors import SnnError
from snn.nlb.data.datasets import BinnedDataset
from snn.nlb.data.files import PathLike, naming, write_h5
from snn.nlb.data.rates import submission
from snn.nlb.data.reaching import generate_reaching
from snn.nlb.data.trials import Data, Trials, read_data
from snn.nlb.fitting.examples import DrawnExamples, Examples
from snn.nlb.fitting.module import RateModule
from snn.nlb.models.networks import forward_network, reverse_network
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Ensemble, Layout, RateModel
from snn.nlb.scoring.evaluation import report
from snn.nlb.scoring.scores import Report
from snn.storage import OutputFolder, check_format, file_digest, read_checkpoint, read_json, write_json
from snn.training.trainer import Trainer, device_options

FORMAT = 1


@dataclass(frozen=True)
class Options:
    """How a fit runs, as opposed to what it fits."""

    seed: int = 0
    device: str = "auto"
    backend: str = "auto"
    progress: bool = False


def fit(
    data: Data,
    out_dir: PathLike,
    settings: Settings | None = None,
    options: Options = Options(),
    *,
    refit: bool = False,
    overwrite: bool = False,
    save_data: bool = False,
) -> Report | None:
    """Train on the training trials, then score the evaluation trials if their held-out spikes are known.

    The default settings are the dataset's recipe. With `refit`, a second ensemble then trains on both sets of trials,
    for predicting new ones; the scores stay those of the first. With `save_data`, the folder also gets `data.h5` and
    `target.h5`. An earlier run in the folder stays whole until the first ensemble is trained and scored.
    """
    settings, train = settings or Settings.recipe(data.dataset.name), data.training_trials()
    scorable = data.eval.heldout is not None
    if refit and not scorable:
        raise SnnError("refitting needs 'eval_spikes_heldout'; test-phase data trains on the validation trials anyway")
    if not np.nansum(train.heldin):
        raise SnnError("there are no spikes in train_spikes_heldin")
    device_options(options.device, options.backend)
    run: dict[str, Any] = {"format": FORMAT, "group": str(data.dataset), "settings": asdict(settings)}
    bin_ms, prefixes = data.dataset.bin_ms, ("member", "refit") if refit else ("member",)
    members = range(settings.members + settings.template_members)
    names = ["member-*/*", "refit-*/*", *(f"{prefix}-{index}/last.ckpt" for prefix in prefixes for index in members)]
    names += [*(("data.h5", "target.h5") if save_data else ()), "submission.h5", "metrics.json", "run.json"]

    with OutputFolder(out_dir, names, overwrite=overwrite, recognise=_part_of_a_fit) as folder:
        with folder.writing() as draft:
            if save_data:
                data.write(draft / "data.h5")
                write_h5(draft / "target.h5", data.target)
            ensemble, run["members"] = _train(train, bin_ms, draft, "member", settings, options)
            write_json(draft / "run.json", run)
            rates = submission(ensemble, data)
            write_h5(draft / "submission.h5", rates)
            scores = report(data.target, rates) if scorable else None
            if scores is not None:
                values = {name: score["value"] for name, score in scores.to_json()["scores"][str(data.dataset)].items()}
                write_json(draft / "metrics.json", values | scores.to_json())
        if refit:
            with folder.writing() as draft:
                both = train.join(data.eval)
                _, run["refit"] = _train(both, bin_ms, draft, "refit", settings, options)
                write_json(draft / "run.json", run | {"refit_trials": sorted(_fingerprints(both.heldin))})
    return scores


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
    options: Options = Options(),
) -> list[Report]:
    """Fit and score each fold of the training trials, for choosing settings. The evaluation trials are not used."""
    with tempfile.TemporaryDirectory() as scratch:
        reports = [fit(fold, Path(scratch, str(k)), settings, options) for k, fold in enumerate(data.folds(folds))]
    return [each for each in reports if each is not None]


def _train(
    trials: Trials, bin_ms: int, folder: Path, prefix: str, settings: Settings, options: Options
) -> tuple[Ensemble, dict[str, str]]:
    """The ensemble, and its checkpoints' digests by path."""
    assert trials.heldout is not None
    forward_bins = 0 if trials.heldin_forward is None else trials.heldin_forward.shape[1]
    _, bins, heldin = trials.heldin.shape
    step_ms = bin_ms * max(1, round(settings.step_ms / bin_ms))
    layout = Layout(heldin, trials.heldout.shape[2], bins * bin_ms, forward_bins * bin_ms, step_ms)
    sources = [Examples(trials, bin_ms, layout, settings)] * settings.members
    if settings.template_members:
        sources += [DrawnExamples(trials, bin_ms, layout, settings)] * settings.template_members
    forward = forward_network(heldin, step_ms, settings)
    reverse = None if settings.causal else reverse_network(heldin, step_ms, settings)
    members, checkpoints = [], {}
    for index, examples in enumerate(sources):
        seed = int(np.random.SeedSequence([options.seed % 2**64, index]).generate_state(1)[0])
        module = RateModule(RateModel(layout, forward, reverse, seed, options.backend), examples, seed)
        trainer = Trainer(
            folder / f"{prefix}-{index}",
            overwrite=True,
            tensorboard=False,
            max_epochs=module.epochs,
            max_steps=examples.settings.updates,
            enable_progress_bar=options.progress,
            **device_options(options.device),
        )
        if options.progress:
            print(f"{prefix} {index + 1} of {len(sources)}", file=sys.stderr)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not have many workers")  # The loader yields only positions.
            trainer.fit(module)
        members.append(module.model.to(trainer.strategy.root_device))
        last = trainer.checkpoints.last_path
        checkpoints[last.relative_to(folder).as_posix()] = file_digest(last)
    return Ensemble(members, bin_ms), checkpoints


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
        members = []
        for name, digest in (self.refit if refit else self.members).items():
            with naming(self.folder / name):
                if file_digest(self.folder / name) != digest:
                    raise SnnError("it is not the checkpoint that run.json lists")
                stored = read_checkpoint(self.folder / name)
                members.append(RateModel.from_payload(stored["nlb"], backend))
            members[-1].load_state_dict({k.removeprefix("model."): v for k, v in stored["state_dict"].items()})
        return Ensemble(members, bin_ms or self.dataset.bin_ms)

    def predict(self, data: Data, device: torch.device | str = "cpu") -> dict[str, dict[str, np.ndarray]]:
        """The submission for `data`, from the refitted ensemble if `uses_refit`, and otherwise from the first."""
        if data.dataset.name != self.dataset.name:
            raise SnnError(f"{self.folder} was fitted on {self.dataset.name}, not {data.dataset.name}")
        return submission(self.ensemble(self.uses_refit(data), data.dataset.bin_ms).to(device), data)
