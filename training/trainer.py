"""Lightning's Trainer, set up for short steps and safe files."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as lightning
import torch
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.storage import claim_out_dir
from snn.storage.files import existing_file
from snn.training.checkpoints import SafeCheckpointIO
from snn.training.progress import RunProgress
from snn.training.run_folder import RunCheckpoints

_LOGS = "tensorboard"


class Trainer(lightning.Trainer):
    """Lightning's Trainer, leaving `last.ckpt`, `best.ckpt`, `metrics.csv` and `metrics.json` in one folder.

    Args:
        out_dir: The run's folder.
        monitor: The metric that selects `best.ckpt`. Defaults to `val_loss`, or `train_loss` without validation.
        mode: Which way is better. Defaults to "max" for an accuracy and to "min" otherwise.
        patience: Stop after this many epochs without a better `monitor`.
        overwrite: Allow a new run in a folder that is not empty.
        tensorboard: Also log to `out_dir/tensorboard`, unless `logger` is given.
        max_epochs: The total, earlier epochs of a resumed run included. Defaults to the recipe's.
        devices: How many devices, or which. More than one trains with DDP.
    """

    def __init__(
        self,
        out_dir: str | Path,
        *,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        overwrite: bool = False,
        tensorboard: bool = True,
        max_epochs: int | None = None,
        accelerator: str | None = None,
        devices: int | str | list[int] = 1,
        logger: Logger | list[Logger] | None = None,
        callbacks: list[Callback] | None = None,
        plugins: list[Any] | None = None,
        enable_progress_bar: bool = True,
        enable_model_summary: bool = False,
        num_sanity_val_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        self.run = RunCheckpoints(Path(out_dir), monitor, mode, patience)
        self._overwrite, self._recipe_sets_epochs = overwrite, max_epochs is None
        callbacks = [*(callbacks or ()), self.run]
        if enable_progress_bar and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(RunProgress())
        if logger is None and tensorboard:
            logger = TensorBoardLogger(out_dir, name=_LOGS, default_hp_metric=False)
        with quiet(), _refusing_misconfiguration():
            super().__init__(
                default_root_dir=out_dir,
                max_epochs=max_epochs,
                accelerator=accelerator or device_options("auto")["accelerator"],
                devices=devices,
                logger=logger or False,
                callbacks=callbacks,
                plugins=[*(plugins or ()), SafeCheckpointIO()],
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
                num_sanity_val_steps=num_sanity_val_steps,
                **kwargs,
            )

    def fit(  # type: ignore[override]
        self,
        model: lightning.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: lightning.LightningDataModule | None = None,
        ckpt_path: str | Path | None = None,
    ) -> None:
        """Train a network.

        Args:
            ckpt_path: A checkpoint to resume from, or "last" for the one in `out_dir`.
        """
        if ckpt_path is not None:
            ckpt_path = existing_file(self.run.last_path if ckpt_path == "last" else ckpt_path)
        if self.is_global_zero:
            folder = self.run.folder
            resuming_here = ckpt_path is not None and ckpt_path.parent.resolve() == folder.resolve()
            never_started = all(path.name == _LOGS for path in folder.glob("*"))  # a refused run leaves an empty log
            claim_out_dir(folder, self._overwrite or resuming_here or never_started)
        if self._recipe_sets_epochs and self.max_steps == -1 and hasattr(model, "recipe"):
            self.fit_loop.max_epochs = model.recipe.epochs  # type: ignore[union-attr,assignment]
        with quiet(), _refusing_misconfiguration():
            super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path)


def device_options(device: str | torch.device, backend: str = "auto") -> dict[str, Any]:
    """The Trainer's `accelerator` and `devices` for "auto", "cpu", "cuda" or "cuda:N"."""
    chosen = resolve_device(device, backend)
    return {"accelerator": chosen.type, "devices": [chosen.index] if chosen.type == "cuda" and chosen.index else 1}


@contextmanager
def _refusing_misconfiguration() -> Iterator[None]:
    try:
        yield
    except MisconfigurationException as error:
        raise SnnError(f"Lightning's Trainer refused its settings: {error}") from None


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back Lightning's banners, and the warnings that a user can do nothing about."""
    loggers = [logging.getLogger(f"lightning.{name}.utilities.rank_zero") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for text in ("smaller than the logging interval", "length of `list` across ranks is zero", "LeafSpec"):
                warnings.filterwarnings("ignore", f".*{text}")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
