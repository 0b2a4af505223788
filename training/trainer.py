"""Lightning's Trainer, set up for short steps and safe files."""

import logging
import shutil
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import lightning.pytorch as lightning
import torch
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.storage.files import existing_file
from snn.storage.scratch import naming_full_disk
from snn.training import private
from snn.training.checkpoints import INTO_DRAFT, HeldCheckpoint, SafeCheckpointIO
from snn.training.guard import NonFiniteError
from snn.training.predictions import PredictionWriter
from snn.training.progress import RunProgress
from snn.training.run_checkpoints import RunCheckpoints
from snn.training.run_folder import LAST, LOGS, PREDICTIONS

_NEEDLESS_WARNINGS = (
    "smaller than the logging interval",
    "length of `list` across ranks is zero",
    "LeafSpec",
    "loading a checkpoint outside the 'fit' stage",  # Evaluation needs only the averaged weights, and gets them.
    r"add the following callbacks: \['Timer'\]",  # A run that `max_time` stopped may be resumed without a limit.
)


class _NoProfiler(PassThroughProfiler):
    """Lightning enters the profiler some forty times an update, and its own idle one makes a generator each time."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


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
        profiler: Profiler | str | None = None,
        **kwargs: Any,
    ) -> None:
        self.checkpoints = RunCheckpoints(Path(out_dir), monitor, mode, patience)
        self._overwrite, self._recipe_sets_epochs = overwrite, max_epochs is None
        callbacks = [*(callbacks or ()), self.checkpoints]
        if enable_progress_bar and not any(isinstance(callback, ProgressBar) for callback in callbacks):
            callbacks.append(RunProgress())
        self._board = TensorBoardLogger(out_dir, name=LOGS) if logger is None and tensorboard else None
        with quiet(), _refusing_misconfiguration():
            super().__init__(
                default_root_dir=out_dir,
                max_epochs=max_epochs,
                accelerator=accelerator or device_options("auto")["accelerator"],
                devices=devices,
                logger=logger or self._board or False,
                callbacks=callbacks,
                plugins=[*(plugins or ()), SafeCheckpointIO()],
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
                num_sanity_val_steps=num_sanity_val_steps,
                profiler=profiler or _NoProfiler(),
                **kwargs,
            )
        private.check_trainer(self)
        if private.trains_in_child_processes(self):
            raise SnnError(
                "strategies that spawn or fork, such as ddp_spawn, ddp_fork and ddp_notebook, are not supported: the "
                'run\'s history and results would stay in the child processes. Use strategy="ddp", from a script'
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
            ckpt_path: A checkpoint to resume from, or "last" or "best". A job that SLURM has requeued resumes from
                its own `last.ckpt`, whatever is given.
        """
        checkpoints, files = self.checkpoints, self.checkpoints.files
        if self._recipe_sets_epochs and self.max_steps == -1 and hasattr(model, "recipe"):
            private.set_max_epochs(self, model.recipe.epochs)  # type: ignore[union-attr,arg-type]
        # The folder is locked, and what a killed run was putting in place is finished, before any file is read.
        with files.output([], resume=True) if self._writes else nullcontext():
            last = checkpoints.last_path
            path = last if checkpoints.requeue.restarts(last) else self._checkpoint(ckpt_path)
            resume = path is not None and path.parent.resolve() == checkpoints.folder.resolve()
            with self._running(files.training_names(resume), overwrite=self._overwrite, resume=resume):
                super().fit(model, train_dataloaders, val_dataloaders, datamodule, path)

    def validate(
        self,
        model: lightning.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: lightning.LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        """Score the validation data, and write `validation.json`.

        Args:
            ckpt_path: A checkpoint to score, or "best" or "last".
            weights_only: Has no effect: a checkpoint is always read as data only.
        """
        with self._running(["validation.json"]):
            return super().validate(model, dataloaders, self._checkpoint(ckpt_path), verbose, datamodule)

    def test(
        self,
        model: lightning.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: lightning.LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        """Score the test data, and write `test.json`.

        Args:
            ckpt_path: A checkpoint to score, or "best" or "last".
            weights_only: Has no effect: a checkpoint is always read as data only.
        """
        with self._running(["test.json"]):
            return super().test(model, dataloaders, self._checkpoint(ckpt_path), verbose, datamodule)

    def predict(
        self,
        model: lightning.LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: lightning.LightningDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> Any:
        """Compute the outputs for the test data.

        Args:
            ckpt_path: A checkpoint to run, or "best" or "last".
            weights_only: Has no effect: a checkpoint is always read as data only.
        """
        callbacks = self.callbacks  # type: ignore[attr-defined]
        with self._running([PREDICTIONS] if any(isinstance(each, PredictionWriter) for each in callbacks) else []):
            return super().predict(model, dataloaders, datamodule, return_predictions, self._checkpoint(ckpt_path))

    def save_checkpoint(
        self, filepath: str | Path, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Save a checkpoint. If it replaces the run's `last.ckpt`, the folder's record of its files is kept true."""
        self.checkpoints.files.wait()
        is_last = Path(filepath).resolve() == self.checkpoints.last_path.resolve()
        if not self._writes or not is_last or isinstance(storage_options, HeldCheckpoint):
            super().save_checkpoint(filepath, weights_only, storage_options)
            return
        with self.checkpoints.files.output([LAST], resume=True) as folder, folder.writing() as draft:
            super().save_checkpoint(draft / LAST, weights_only, INTO_DRAFT)

    def _checkpoint(self, ckpt_path: str | Path | None) -> Path | None:
        """The file that `ckpt_path` names.

        As in Lightning, a `ModelCheckpoint` of the caller's own decides what is "best". Unlike there, both names also
        work in a new process, and a missing "last" is refused instead of scoring untrained weights.
        """
        if ckpt_path == "best":
            chosen = (getattr(callback, "best_model_path", "") for callback in self.checkpoint_callbacks)
            ckpt_path = next(filter(None, chosen), self.checkpoints.best_path)
        elif ckpt_path == "last":
            ckpt_path = self.checkpoints.last_path
        return None if ckpt_path is None else existing_file(ckpt_path)

    @property
    def _writes(self) -> bool:
        return self.is_global_zero and not self.fast_dev_run  # type: ignore[attr-defined]

    @contextmanager
    def _running(self, names: Sequence[str], *, overwrite: bool = True, resume: bool = False) -> Iterator[None]:
        """Hold the folder for a call that writes the files `names`, and report its failures as `SnnError`."""
        with ExitStack() as stack:
            if names and self._writes:
                stack.enter_context(self.checkpoints.files.claimed(names, overwrite=overwrite, resume=resume))
                stack.enter_context(self._removing_log_if_refused())
            with (
                quiet(),
                _refusing_misconfiguration(),
                _failing_on_sigterm(),
                naming_full_disk(self.checkpoints.folder),
            ):
                yield

    @contextmanager
    def _removing_log_if_refused(self) -> Iterator[None]:
        """Lightning starts a log before the data and the checkpoint are checked. A refused call must leave none."""
        log = None if self._board is None else Path(self._board.log_dir)
        new_log = None if log is None or log.exists() else log
        try:
            yield
        except SnnError as error:
            if new_log is not None and not self.checkpoints.files.written and not isinstance(error, NonFiniteError):
                shutil.rmtree(new_log, ignore_errors=True)
                with suppress(OSError):
                    new_log.parent.rmdir()
            raise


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
def _failing_on_sigterm() -> Iterator[None]:
    """Lightning exits with status 0 on SIGTERM, so a scheduler or a script would take the run for a finished one."""
    try:
        yield
    except SIGTERMException as stop:
        stop.code = 128 + signal.SIGTERM  # what a shell reports for a process that this signal has ended
        raise


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back Lightning's banners, and the warnings that a user can do nothing about."""
    loggers = [logging.getLogger(f"lightning.{name}.utilities.rank_zero") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for text in _NEEDLESS_WARNINGS:
                warnings.filterwarnings("ignore", f".*{text}")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
