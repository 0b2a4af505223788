"""`snn demo`: train the PING network of the digits recipe, test it, and draw what it does."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snn.execution import flags

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from snn.training import SnapshotFolder, SpikingModule

_PICTURES = ("raster.png", "learning_curves.png")


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "demo",
        "Train an excitatory-inhibitory (PING) network on scikit-learn's digits.",
        "snn demo --out-dir runs/demo",
    )
    flags.add_output_flags(parser)
    flags.add_seed_flag(parser)
    parser.add_argument("--epochs", type=int, help="default: the recipe's")
    flags.add_device_flags(parser)
    args = parser.parse_args(argv)

    from lightning.pytorch.callbacks import LambdaCallback

    from snn.plot.files import save_figures
    from snn.recipes.digits import network
    from snn.recipes.runner import Recipe, training_folder
    from snn.storage import OutputFolder
    from snn.training.convert import read_digits, write_splits
    from snn.training.convert.splits import splits_folder

    folder, data_dir = args.out_dir, args.out_dir / "data"
    recipe = Recipe("digits", network, args.device, args.backend, args.epochs)
    pictures = OutputFolder(folder, _PICTURES, overwrite=args.overwrite, recognise=_drawn_by_a_demo)

    def remove_earlier_pictures(*_: object) -> None:
        """They show the earlier run, so they leave just before its checkpoints are replaced."""
        if any((folder / name).exists() for name in _PICTURES):
            save_figures(pictures, {}, dpi=120)

    with pictures, training_folder(folder), splits_folder(data_dir, overwrite=True):
        counts = write_splits(read_digits(), data_dir, overwrite=True, check=lambda new: recipe.check(new, [args.seed]))
        print("digits:", ", ".join(f"{count:,} {split}" for split, count in counts.items()), "samples")
        print("training; the first batch compiles the kernels, which later runs reuse", flush=True)
        callbacks = [LambdaCallback(on_train_epoch_end=remove_earlier_pictures)]
        module, data, metrics = recipe.train_and_test(
            data_dir, folder, args.seed, tensorboard=False, callbacks=callbacks
        )
        save_figures(pictures, dict(zip(_PICTURES, _draw(module, data, folder), strict=True)), dpi=120)
    print(f"test accuracy: {metrics['test_accuracy']:.2%}")
    print(f"backend: {metrics['backend']} (device {metrics['device']})")
    print(f"results in {folder}: best.ckpt, metrics.json, raster.png, learning_curves.png")


def _drawn_by_a_demo(file: Path) -> bool:
    """Whether a picture lies among the other files that the demo of release 0.1 left."""
    from snn.plot.files import made_by_matplotlib

    others = (*_PICTURES, "best.ckpt", "data/train.npz")
    return made_by_matplotlib(file) and all((file.parent / name).exists() for name in others)


def _draw(module: "SpikingModule", data: "SnapshotFolder", folder: Path) -> tuple["Figure", "Figure"]:
    """A raster of one test digit, and the learning curves."""
    import numpy as np
    import torch
    from matplotlib.figure import Figure

    from snn import plot

    device = module.trainer.strategy.root_device
    batch = data.samples["test"].batch(np.array([0])).to(device)
    with torch.no_grad():
        run = module.to(device)(batch.inputs)
    raster, curves = (Figure((8, 4), layout="constrained") for _ in range(2))
    title = f"A test digit {batch.targets['label'].item()}, read as {run.outputs['logits'].argmax().item()}"
    plot.raster(run.recordings, dt_ms=module.graph.dt_ms, ax=raster.subplots()).set_title(title, loc="left")
    plot.learning_curves(folder, ax=curves.subplots())
    return raster, curves
