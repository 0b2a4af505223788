"""Runs a classification recipe from its dataset's public files: convert, train, select, test."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from snn.errors import SnnError
from snn.graph import Bundle
from snn.storage import claim_out_dir, read_json, write_json
from snn.training.convert import write_splits
from snn.training.convert.command import read_dataset
from snn.training.data import SnapshotFolder
from snn.training.module import SpikingModule
from snn.training.trainer import Trainer, device_options, quiet


def run_recipe(
    name: str,
    network: Callable[..., Bundle],
    data_dir: Path,
    out_dir: Path,
    *,
    seed: int = 0,
    device: str = "auto",
    backend: str = "auto",
    epochs: int | None = None,
    **trainer_options: Any,
) -> tuple[SpikingModule, SnapshotFolder, dict[str, Any]]:
    """Train with the settings of `NAME.yaml`, then test the best checkpoint, whose weights the module is left with.

    Returns the module, its data, and `metrics.json`, which gains the test scores.
    """
    config = yaml.safe_load((files("snn.recipes") / f"{name}.yaml").read_text(encoding="utf-8"))
    module = SpikingModule(network(**config["model"].get("arguments", {})), seed, backend)
    data = SnapshotFolder(**config["data"] | {"folder": data_dir, "seed": seed})
    options = {"out_dir": out_dir, "max_epochs": epochs, **device_options(device, backend), **trainer_options}
    trainer = Trainer(**config["trainer"] | options)
    trainer.fit(module, datamodule=data)
    with quiet():
        trainer.test(module, datamodule=data, ckpt_path=trainer.run.best_path, verbose=False)
    tested = read_json(out_dir / "test.json")
    scores = {key: value for key, value in tested.items() if key.startswith(("test_", "confusion"))}
    write_json(out_dir / "metrics.json", metrics := scores | read_json(out_dir / "metrics.json") | scores)
    return module, data, metrics


def main(name: str, network: Callable[..., Bundle], argv: Sequence[str] | None = None) -> None:
    """The command line of a recipe's script."""
    program = f"python -m snn.recipes.{name}"
    parser = argparse.ArgumentParser(
        prog=program,
        description=f"Convert the dataset, train by {name}.yaml, select on the validation split, and test.",
        epilog=f"example: {program}{'' if name == 'digits' else ' SOURCE'} --out-dir runs/{name} --seeds 0 1 2",
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="the dataset's files; see `snn data --help`")
    parser.add_argument("--out-dir", type=Path, required=True, help="gets data/, and seed-N/ for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="one run each, on the same splits")
    parser.add_argument("--epochs", type=int, help="default: the recipe's")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run")
    args = parser.parse_args(argv)
    options = {key: getattr(args, key) for key in ("epochs", "device", "backend", "overwrite")}
    accuracies = []
    try:
        data_dir = claim_out_dir(args.out_dir, args.overwrite) / "data"
        counts = write_splits(read_dataset(name, args.sources), data_dir, overwrite=args.overwrite)
        print(", ".join(f"{count:,} {split}" for split, count in counts.items()), "samples")
        if missing := {"train", "test"} - counts.keys():
            raise SnnError(f"the sources hold no {missing.pop()} split")
        for seed in args.seeds:
            *_, metrics = run_recipe(name, network, data_dir, args.out_dir / f"seed-{seed}", seed=seed, **options)
            accuracies.append(metrics["test_accuracy"])
            print(f"seed {seed}: validation {metrics['best']['val_accuracy']:.2%}, test {accuracies[-1]:.2%}")
    except (SnnError, OSError) as error:
        sys.exit(f"{program}: error: {error}")
    print(f"mean test accuracy: {statistics.fmean(accuracies):.2%}")
