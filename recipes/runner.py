"""Runs a classification recipe from its dataset's public files: convert, train, select, test."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from snn.errors import SnnError
from snn.execution import flags
from snn.graph import Bundle
from snn.storage import OutputFolder, read_json, write_json
from snn.training.convert import write_splits
from snn.training.convert.command import add_speaker_flag, read_dataset
from snn.training.convert.splits import SPLITS, snapshot_path, splits_folder
from snn.training.data import SnapshotFolder
from snn.training.module import SpikingModule
from snn.training.run_folder import RunFolder
from snn.training.trainer import Trainer, device_options, quiet


@dataclass(frozen=True)
class Recipe:
    """The settings in `NAME.yaml`, the function that builds their network, and how to run them."""

    name: str
    network: Callable[..., Bundle]
    device: str = "auto"
    backend: str = "auto"
    epochs: int | None = None

    @property
    def config(self) -> dict[str, Any]:
        return yaml.safe_load((files("snn.recipes") / f"{self.name}.yaml").read_text(encoding="utf-8"))

    def check(self, data_dir: Path, seeds: Sequence[int]) -> None:
        """Refuse settings or snapshots that could not be trained and tested. Nothing is written."""
        if self.epochs is not None and self.epochs < 1:
            raise SnnError(f"--epochs must be at least 1; got {self.epochs}")
        for seed in seeds:
            module, data, trainer = self._build(data_dir, data_dir, seed)
        module.model.to(trainer.strategy.root_device).backend  # noqa: B018  It raises if the backend cannot run there.
        for split in SPLITS:
            if not snapshot_path(data_dir, split).exists():
                raise SnnError(f"the sources hold no {split} split")
            data.open(module.model.bundle, split)

    def train_and_test(
        self, data_dir: Path, out_dir: Path, seed: int, **trainer_options: Any
    ) -> tuple[SpikingModule, SnapshotFolder, dict[str, Any]]:
        """Train, then test the best checkpoint, whose weights the module is left with.

        The caller has claimed `out_dir`. Returns the module, its data, and `metrics.json`, which gains the test scores.
        """
        module, data, trainer = self._build(data_dir, out_dir, seed, overwrite=True, **trainer_options)
        trainer.fit(module, datamodule=data)
        with quiet():
            trainer.test(module, datamodule=data, ckpt_path=trainer.checkpoints.best_path, verbose=False)
        tested = read_json(out_dir / "test.json")
        scores = {key: value for key, value in tested.items() if key.startswith(("test_", "confusion"))}
        metrics = scores | read_json(out_dir / "metrics.json") | scores
        with OutputFolder(out_dir, ["metrics.json"], resume=True) as folder, folder.writing() as draft:
            write_json(draft / "metrics.json", metrics)
        return module, data, metrics

    def _build(
        self, data_dir: Path, out_dir: Path, seed: int, **trainer_options: Any
    ) -> tuple[SpikingModule, SnapshotFolder, Trainer]:
        config = self.config
        module = SpikingModule(self.network(**config["model"].get("arguments", {})), seed, self.backend)
        data = SnapshotFolder(**config["data"] | {"folder": data_dir, "seed": seed})
        options = {"out_dir": out_dir, "max_epochs": self.epochs, **device_options(self.device, self.backend)}
        return module, data, Trainer(**config["trainer"] | options | trainer_options)


def training_folder(out_dir: Path) -> OutputFolder:
    """The claim on a run's folder, to be taken before the data is converted."""
    folder = RunFolder(out_dir)
    return folder.output(folder.training_names(resume=False), overwrite=True)


def main(name: str, network: Callable[..., Bundle], argv: Sequence[str] | None = None) -> None:
    """The command line of a recipe's script."""
    program = f"python -m snn.recipes.{name}"
    parser = argparse.ArgumentParser(
        prog=program,
        description=f"Convert the dataset, train by {name}.yaml, select on the validation split, and test.",
        epilog=f"example: {program}{'' if name == 'digits' else ' SOURCE'} --out-dir runs/{name} --seeds 0 1 2",
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="the dataset's files; see `snn data --help`")
    flags.add_output_flags(parser, "gets data/, and seed-N/ for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run each, on the same splits")
    parser.add_argument("--epochs", type=int, help="default: the recipe's")
    flags.add_device_flags(parser)
    if name == "spoken_digits":
        add_speaker_flag(parser)
    args = parser.parse_args(argv, argparse.Namespace(test_speaker=None))
    try:
        accuracies = _run_seeds(Recipe(name, network, args.device, args.backend, args.epochs), args)
    except (SnnError, OSError) as error:
        sys.exit(f"{program}: error: {error}")
    print(f"mean test accuracy: {statistics.fmean(accuracies):.2%}")


def _run_seeds(recipe: Recipe, args: argparse.Namespace) -> list[float]:
    """Claim every folder, convert the dataset, and return the test accuracy of each seed's run."""
    data_dir, run_dirs = args.out_dir / "data", {seed: args.out_dir / f"seed-{seed}" for seed in args.seeds}
    with ExitStack() as claims:
        claims.enter_context(OutputFolder(args.out_dir, [], overwrite=args.overwrite))
        claims.enter_context(splits_folder(data_dir, overwrite=True, sources=args.sources))
        for run_dir in run_dirs.values():
            claims.enter_context(training_folder(run_dir))
        splits = read_dataset(recipe.config["data"]["dataset"], args.sources, test_speaker=args.test_speaker)
        check = partial(recipe.check, seeds=args.seeds)
        counts = write_splits(splits, data_dir, overwrite=True, check=check, sources=args.sources)
        del splits  # Training reads the snapshots, so this copy need not stay in memory.
        print(", ".join(f"{count:,} {split}" for split, count in counts.items()), "samples")
        accuracies = []
        for seed, run_dir in run_dirs.items():
            *_, metrics = recipe.train_and_test(data_dir, run_dir, seed)
            accuracies.append(metrics["test_accuracy"])
            print(f"seed {seed}: validation {metrics['best']['val_accuracy']:.2%}, test {accuracies[-1]:.2%}")
    return accuracies
