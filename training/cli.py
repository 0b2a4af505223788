"""`snn fit | validate | test | predict`: Lightning's command line over YAML recipes."""

import inspect
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from snn.errors import SnnError
from snn.execution.flags import add_import_flag, import_modules
from snn.graph import Bundle
from snn.training.data import SnapshotFolder
from snn.training.module import SpikingModule
from snn.training.optimization import OptimizerFactory, SchedulerFactory
from snn.training.predictions import PredictionWriter
from snn.training.private import subcommand_parser
from snn.training.run_folder import CONFIG
from snn.training.trainer import Trainer, quiet


def build_module(
    network: str | None = None,
    arguments: dict[str, Any] | None = None,
    bundle: str | None = None,
    seed: int = 0,
    backend: str = "auto",
    memory_budget: int | None = None,
    optimizer: OptimizerFactory | None = None,
    scheduler: SchedulerFactory | None = None,
    scheduler_interval: Literal["step", "epoch"] | None = None,
    capture: bool | None = None,
) -> SpikingModule:
    """The network to train.

    Args:
        network: A function that returns a bundle with a training recipe, as module.function. It is imported and run.
        arguments: That function's keywords.
        bundle: A bundle's folder, in place of `network`.
        seed: Draws the initial weights and the membrane noise.
        backend: auto, cpu, triton or reference.
        memory_budget: Bytes kept for the backward pass.
        optimizer: Any torch.optim optimiser, as class_path and init_args, in place of the recipe's.
        scheduler: Any torch.optim scheduler, likewise.
        scheduler_interval: When it steps. Defaults to "step" for OneCycleLR and CyclicLR, and otherwise to "epoch".
        capture: Repeat each whole update from a capture, which on a GPU is a CUDA graph. By default only the CPU does.
    """
    own: dict[str, Any] = {"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": scheduler_interval}
    if bundle is not None and network is None and not arguments:
        return SpikingModule(bundle, seed, backend, memory_budget, capture=capture, **own)
    if network is None or bundle is not None:
        raise SnnError("give either model.network (with model.arguments) or model.bundle")
    module, _, name = network.rpartition(".")
    import_modules([module or name])
    if not callable(function := getattr(sys.modules[module or name], name, None)):
        raise SnnError(f"model.network must name a function, as module.function; got {network!r}")
    try:
        inspect.signature(function).bind(**arguments or {})
    except TypeError as error:
        raise SnnError(f"model.arguments do not fit {network}{inspect.signature(function)}: {error}") from None
    if not isinstance(built := function(**arguments or {}), Bundle):
        raise SnnError(f"{network} must return snn.compile(net, training=...); got {type(built).__name__}")
    return SpikingModule(built, seed, backend, memory_budget, capture=capture, **own)


class RecipeCLI(LightningCLI):
    """The YAML says what to build. A checkpoint supplies numbers only.

    Lightning would merge the hyperparameters of `--ckpt_path` into the settings, and import any class that they name.
    The path is therefore kept out of the settings until every class has been built. This uses public hooks only, so
    it holds whatever Lightning calls the private method that does the merging.
    """

    trainer: Trainer

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_import_flag(parser, dest="import")
        parser.link_arguments("seed_everything", "model.seed", compute_fn=_seed)
        parser.link_arguments("seed_everything", "data.seed", compute_fn=_seed)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        self._withheld_checkpoint = self.config[self.config.subcommand].pop("ckpt_path")

    def before_instantiate_classes(self) -> None:
        settings = self.config[self.subcommand]
        import_modules(settings["import"])
        if settings.model.backend == "cpu" and settings.trainer.accelerator is None:
            settings.trainer.accelerator = "cpu"
        if self.subcommand != "fit":
            settings.trainer.tensorboard = False

    def after_instantiate_classes(self) -> None:
        path = self._withheld_checkpoint
        # Untrained weights are never scored.
        self.config_init[self.subcommand].ckpt_path = path if self.subcommand == "fit" else path or "best"

    def before_fit(self) -> None:
        """Have the settings saved with the first checkpoint, unless the run is resumed from that very file."""
        settings, files = self.config["fit"].clone(), self.trainer.checkpoints.files
        recipes = [Path(path).resolve() for path in settings.config or ()]
        if self._withheld_checkpoint is not None and (files.path / CONFIG).resolve() in recipes:
            return
        settings.trainer.overwrite = False  # Like the checkpoint's path, it describes one call and not the recipe.
        files.sources += recipes
        # Nulls are kept, because a setting that is left out returns to its default, which may be something else.
        files.waiting[CONFIG] = subcommand_parser(self, "fit").dump(settings, skip_unset=False).encode()

    def before_predict(self) -> None:
        self.trainer.callbacks.append(PredictionWriter(self.trainer.checkpoints.files))  # type: ignore[attr-defined]

    def after_fit(self) -> None:
        checkpoints = self.trainer.checkpoints
        best, monitor = checkpoints.best, checkpoints.monitor
        if best is not None and monitor is not None and checkpoints.best_model_path:
            self.trainer.print(f"best {monitor} {best[monitor]:.4g} in epoch {best['epoch']}: {checkpoints.best_path}")


def _seed(seed_everything: bool | int) -> int:
    if isinstance(seed_everything, bool):
        raise SnnError("seed_everything must be a number: it also seeds the weights, the order and the encoder")
    return seed_everything


def _packaged(argument: str) -> str:
    """`recipes/NAME.yaml`, where there is no such file, is the copy inside the installed package."""
    flag, equals, value = argument.rpartition("=")
    path = Path(value)
    if path.suffix == ".yaml" and path.parent == Path("recipes") and not path.exists():
        installed = files("snn.recipes") / path.name
        return f"{flag}{equals}{installed}" if installed.is_file() else argument
    return argument


def _run(subcommand: str, argv: Sequence[str]) -> None:
    example = f"example: snn {subcommand} --config recipes/digits.yaml --trainer.out_dir runs/digits"
    usage = f"snn {subcommand} --config RECIPE.yaml [--SECTION.KEY VALUE ...]"  # the full one fills two screens
    with quiet():
        warnings.filterwarnings("ignore", module="lightning.pytorch.cli", category=DeprecationWarning)
        RecipeCLI(
            build_module,
            SnapshotFolder,
            trainer_class=Trainer,
            save_config_callback=None,
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "snn", subcommand: {"usage": usage, "epilog": example}},
            args=[subcommand, *map(_packaged, argv)],
        )


fit, validate, test, predict = (partial(_run, name) for name in ("fit", "validate", "test", "predict"))
