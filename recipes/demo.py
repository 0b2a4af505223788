"""`snn demo`: train the PING network of the digits recipe, test it, and draw what it does."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snn.execution.flags import command_parser

if TYPE_CHECKING:
    from snn.training import SnapshotFolder, SpikingModule


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "demo",
        "Train an excitatory-inhibitory (PING) network on scikit-learn's digits.",
        "snn demo --out-dir runs/demo",
    )
    parser.add_argument("--out-dir", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace the results of an earlier run")
    parser.add_argument("--seed", type=int, default=0, help="seeds weights, encoding and order (default 0)")
    parser.add_argument("--epochs", type=int, help="default: the recipe's")
    parser.add_argument("--device", default="auto", help="auto (default: CUDA if there is one), cpu, cuda or cuda:N")
    parser.add_argument("--backend", default="auto", choices=("auto", "cpu", "triton", "reference"))
    args = parser.parse_args(argv)

    from snn.recipes.digits import network
    from snn.recipes.runner import run_recipe
    from snn.storage import claim_out_dir
    from snn.training.convert import read_digits, write_splits

    folder = claim_out_dir(args.out_dir, args.overwrite)
    counts = write_splits(read_digits(), folder / "data", overwrite=True)
    print("digits:", ", ".join(f"{count:,} {split}" for split, count in counts.items()), "samples")
    print("training; the first batch compiles the kernels, which later runs reuse", flush=True)
    options = {key: getattr(args, key) for key in ("seed", "epochs", "device", "backend")}
    module, data, metrics = run_recipe(
        "digits", network, folder / "data", folder, overwrite=True, tensorboard=False, **options
    )
    _draw(module, data, folder)
    print(f"test accuracy: {metrics['test_accuracy']:.2%}")
    print(f"backend: {metrics['backend']} (device {metrics['device']})")
    print(f"results in {folder}: best.ckpt, metrics.json, raster.png, learning_curves.png")


def _draw(module: "SpikingModule", data: "SnapshotFolder", folder: Path) -> None:
    import numpy as np
    import torch
    from matplotlib.figure import Figure

    from snn import plot
    from snn.storage import atomic_write

    device = module.trainer.strategy.root_device
    batch = data.samples["test"].batch(np.array([0])).to(device)
    with torch.no_grad():
        run = module.to(device)(batch.inputs)
    raster, curves = (Figure((8, 4), layout="constrained") for _ in range(2))
    title = f"A test digit {batch.targets['label'].item()}, read as {run.outputs['logits'].argmax().item()}"
    plot.raster(run.recordings, dt_ms=module.graph.dt_ms, ax=raster.subplots()).set_title(title, loc="left")
    plot.learning_curves(folder, ax=curves.subplots())
    for figure, name in ((raster, "raster.png"), (curves, "learning_curves.png")):
        with atomic_write(folder / name) as draft:
            figure.savefig(draft, dpi=120)
