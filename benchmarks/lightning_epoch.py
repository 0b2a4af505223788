"""An epoch through Lightning, against the bare forward and backward passes of its batches, for two recipes.

    python benchmarks/lightning_epoch.py [--mnist mnist_5k.csv.gz] [--nmnist nmnist_1100.zip] [--device cuda]

They are MNIST with 256 cells at batch 64, and N-MNIST as its recipe has it. Without a source, the data is generated.
The Lightning epoch includes loading, encoding, augmentation, the optimiser, metrics, logging and the checkpoints; it
has no validation split. The bare passes get that epoch's spikes, already encoded, augmented and on the device. The two
alternate, on the same weights, and the first epoch, which compiles, is left out.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from lightning.pytorch import Callback

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import snn
from snn.recipes import mnist, nmnist
from snn.training import SnapshotFolder, SpikingModule, Trainer
from snn.training.convert import write_splits
from snn.training.convert.command import read_dataset
from snn.training.trainer import device_options


def mnist_like(samples: int) -> dict[str, np.ndarray]:
    """Noisy copies of ten patterns, with MNIST's share of lit pixels (19%) and mean intensity (0.13)."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=samples)
    lit = rng.random((samples, 784)) < np.where(rng.random((10, 784)) < 0.3, 0.4, 0.1)[labels]
    return {"features": (lit * rng.uniform(0.37, 1, lit.shape)).astype(np.float32), "labels": labels}


def nmnist_like(samples: int) -> dict[str, np.ndarray]:
    """Events on a different fifth of the channels for each class: 4,200 a sample over 310 ms, as N-MNIST has."""
    rng = np.random.default_rng(0)
    labels, sample = rng.integers(10, size=samples), np.arange(samples).repeat(4200)
    channel = rng.integers(2312, size=(10, 460))[labels[sample], rng.integers(460, size=len(sample))]
    times = rng.uniform(0, 310, len(sample)).astype(np.float32)
    return {"event_sample": sample, "event_channel": channel, "event_time_ms": times, "labels": labels}


CASES = {
    "mnist": (mnist, lambda: mnist_like(3600), {"hidden": 256, "batch_size": 64}),
    "nmnist": (nmnist, lambda: nmnist_like(900), {}),
}
"""Each recipe, its generated data, and how it differs from its YAML."""


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch(Callback):
    """Runs the bare passes at the end of each epoch, and times all that lies between them.

    That is before the epoch's checkpoint is saved, and after the previous one is in place. No writing can therefore
    slow the bare passes, or hide behind them.
    """

    def __init__(self, data: SnapshotFolder) -> None:
        self.data, self.started = data, 0.0
        self.epochs: list[float] = []
        self.bare: list[float] = []

    def on_train_start(self, trainer: Trainer, module: SpikingModule) -> None:
        self.started = now(module.device)

    def on_train_epoch_end(self, trainer: Trainer, module: SpikingModule) -> None:
        self.epochs.append(now(module.device) - self.started)
        samples, size = self.data.samples["train"], self.data.batch_size
        positions, seconds = np.arange(len(samples)), 0.0
        module.model.zero_grad()
        for first in range(0, len(samples), 16 * size):  # sixteen batches at a time, to bound the memory
            starts = range(first, min(first + 16 * size, len(samples)), size)
            drawn = (samples.batch(positions[i : i + size], epoch=trainer.current_epoch, augment=True) for i in starts)
            batches = [batch.to(module.device) for batch in drawn]
            start = now(module.device)
            for batch in batches:
                logits = module.model(batch.inputs, record="none").outputs["logits"]
                torch.nn.functional.cross_entropy(logits, batch.targets["label"]).backward()
                module.model.zero_grad()
            seconds += now(module.device) - start
        self.bare.append(seconds)
        self.started = now(module.device)


def measure(name: str, source: Path | None, args: argparse.Namespace) -> None:
    recipe, generated, changes = CASES[name]
    config = yaml.safe_load(Path(recipe.__file__).with_suffix(".yaml").read_text())
    size = args.batch_size or changes.get("batch_size", config["data"]["batch_size"])
    hidden = args.hidden or changes.get("hidden", config["model"]["arguments"]["hidden"])
    with tempfile.TemporaryDirectory() as folder:
        if source:
            write_splits(read_dataset(name, [source]), folder)
            Path(folder, "validation.npz").unlink()
        else:
            snn.write_snapshot(Path(folder, "train.npz"), **generated())
        data = SnapshotFolder(**config["data"] | {"folder": folder, "batch_size": size, "workers": args.workers})
        module, watch = SpikingModule(recipe.network(hidden), capture=args.capture), Stopwatch(data)
        options = {"max_epochs": args.epochs + 1, **device_options(args.device)}
        trainer = Trainer(Path(folder, "run"), callbacks=[watch], **options)
        trainer.fit(module, datamodule=data)
    device, samples = trainer.strategy.root_device, data.samples["train"]
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    ratios = [epoch / bare for epoch, bare in zip(watch.epochs[1:], watch.bare[1:], strict=True)]
    print(f"{name}: {len(samples):,} samples of {samples.steps} steps, batches of {size}, {hidden} cells, on {where}")
    print(f"  bare forward and backward: {statistics.median(watch.bare[1:]) * 1000:8.0f} ms")
    print(f"  Lightning epoch:           {statistics.median(watch.epochs[1:]) * 1000:8.0f} ms")
    print(f"  ratio: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in CASES:
        parser.add_argument(f"--{name}", type=Path, metavar="SOURCE", help="as for `snn data`")
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--epochs", type=int, default=15, help="how many to time")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--hidden", type=int)
    parser.add_argument("--workers", type=int, default=0, help="loader processes")
    parser.add_argument("--capture", action=argparse.BooleanOptionalAction, help="default: on the CPU only")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    for name in [args.only] if args.only else CASES:
        measure(name, getattr(args, name), args)


if __name__ == "__main__":
    main()
