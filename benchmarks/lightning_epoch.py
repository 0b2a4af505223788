"""An epoch of the MNIST recipe through Lightning, against the bare forward and backward passes of its batches.

    python benchmarks/lightning_epoch.py [--snapshot data/mnist/train.npz] [--device cuda]

The Lightning epoch includes loading, encoding, the optimiser, metrics, logging and the checkpoints; it has no
validation split. The bare passes get their spikes already encoded and on the device. The two alternate, on the same
weights, and the first epoch, which compiles, is left out.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import yaml
from lightning.pytorch import Callback

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import snn
from snn.recipes import mnist
from snn.training import SnapshotFolder, SpikingModule, Trainer
from snn.training.trainer import device_options


def mnist_like(samples: int) -> dict[str, np.ndarray]:
    """Noisy copies of ten patterns, with MNIST's share of lit pixels (19%) and mean intensity (0.13)."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=samples)
    lit = rng.random((samples, 784)) < np.where(rng.random((10, 784)) < 0.3, 0.4, 0.1)[labels]
    return {"features": (lit * rng.uniform(0.37, 1, lit.shape)).astype(np.float32), "labels": labels}


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch(Callback):
    """Times everything from one epoch's start to the next one's, and runs the bare passes in between."""

    def __init__(self, data: SnapshotFolder) -> None:
        self.data, self.started = data, 0.0
        self.epochs: list[float] = []
        self.bare: list[float] = []

    def on_train_epoch_start(self, trainer: Trainer, module: SpikingModule) -> None:
        if self.started:
            self.epochs.append(now(module.device) - self.started)
        samples, size = self.data.samples["train"], self.data.batch_size
        positions, seconds = np.arange(len(samples)), 0.0
        for first in range(0, len(samples), 16 * size):  # sixteen batches at a time, to bound the memory
            starts = range(first, min(first + 16 * size, len(samples)), size)
            batches = [samples.batch(positions[i : i + size]).to(module.device) for i in starts]
            start = now(module.device)
            for batch in batches:
                logits = module.model(batch.inputs, record="none").outputs["logits"]
                torch.nn.functional.cross_entropy(logits, batch.targets["label"]).backward()
                module.model.zero_grad()
            seconds += now(module.device) - start
        self.bare.append(seconds)
        self.started = now(module.device)

    def on_train_end(self, trainer: Trainer, module: SpikingModule) -> None:
        self.epochs.append(now(module.device) - self.started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--snapshot", type=Path, help="MNIST as `snn data` writes it; by default, generated data")
    parser.add_argument("--samples", type=int, default=4000, help="of generated data")
    parser.add_argument("--epochs", type=int, default=5, help="how many to time")
    parser.add_argument("--batch-size", type=int, help="default: the recipe's")
    parser.add_argument("--hidden", type=int, help="default: the recipe's")
    parser.add_argument("--workers", type=int, default=0, help="loader processes")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    config = yaml.safe_load(Path(mnist.__file__).with_suffix(".yaml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        if args.snapshot:
            shutil.copy(args.snapshot, Path(folder, "train.npz"))
        else:
            snn.write_snapshot(Path(folder, "train.npz"), **mnist_like(args.samples))
        size = args.batch_size or config["data"]["batch_size"]
        data = SnapshotFolder(**config["data"] | {"folder": folder, "batch_size": size, "workers": args.workers})
        hidden = args.hidden or config["model"]["arguments"]["hidden"]
        module, watch = SpikingModule(mnist.network(hidden)), Stopwatch(data)
        tensorboard = find_spec("tensorboard") is not None
        options = {"max_epochs": args.epochs + 1, "tensorboard": tensorboard, **device_options(args.device)}
        trainer = Trainer(Path(folder, "run"), callbacks=[watch], **options)
        trainer.fit(module, datamodule=data)
    device, samples = trainer.strategy.root_device, data.samples["train"]
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    ratios = [epoch / bare for epoch, bare in zip(watch.epochs[1:], watch.bare[1:], strict=True)]
    print(f"{len(samples):,} samples of {samples.steps} steps, batches of {size}, {hidden} cells, on {where}")
    print(f"bare forward and backward: {statistics.median(watch.bare[1:]) * 1000:8.0f} ms")
    print(f"Lightning epoch:           {statistics.median(watch.epochs[1:]) * 1000:8.0f} ms")
    print(f"ratio: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
