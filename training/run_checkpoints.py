"""The callback that records a run's scores, saves its checkpoints, and decides when it stops."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import proxy

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from snn.errors import SnnError
from snn.storage import read_checkpoint, write_json
from snn.training import position
from snn.training.averaging import averages_at_epoch_end
from snn.training.checkpoints import INTO_DRAFT, HeldCheckpoint, SafeCheckpointIO
from snn.training.guard import NonFiniteError
from snn.training.history import History, Row
from snn.training.hooks import BETWEEN_UPDATES, WITHIN_UPDATES, has_own_hook
from snn.training.requeue import Requeue
from snn.training.run_folder import BEST, LAST, METRICS_FORMAT, REPORTS, RunFolder, write_history

_BACKGROUND_BYTES = 1 << 18  # of weights. Writing fewer is mostly Python, which a second thread cannot overlap
_HOOKS_WHILE_WRITING = ("on_train_epoch_start", *BETWEEN_UPDATES, *WITHIN_UPDATES, "on_exception")


class RunCheckpoints(ModelCheckpoint):
    """A `ModelCheckpoint` that saves `best.ckpt` at the moment it is scored, and `last.ckpt` wherever a run pauses.

    Lightning and its loggers use it as they use their own. It replaces the hooks that save, because each checkpoint
    holds the history and is put in place together with `metrics.csv`. A resumed run therefore selects, stops and logs
    as an uninterrupted one does, even in another folder, where Lightning's class would forget its best score.
    A module's `summary()`, if it has one, is added to the JSON files.
    """

    def __init__(self, folder: Path, monitor: str | None, mode: str | None, patience: int | None) -> None:
        self.history = History(monitor, mode, patience)
        super().__init__(folder, Path(BEST).stem, monitor, save_last=True, enable_version_counter=False)
        self.folder, self.last_path, self.best_path = folder, folder / LAST, folder / BEST
        self.files, self.requeue = RunFolder(folder), Requeue()
        self._validation_names: set[str] = set()
        self._before_validation: dict[str, Any] = {}
        self._validated = self._trained = self._stop_saved = False

    @property
    def best(self) -> Row | None:
        """The row of the history that `best.ckpt` was selected by."""
        return self.history.best

    @property
    def state_key(self) -> str:
        return "RunCheckpoints"

    def state_dict(self) -> dict[str, Any]:
        return self.history.state_dict()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["slurm_job"] = self.requeue.job()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Take over the history when resuming. Evaluating a checkpoint leaves this run's own history as it is."""
        if trainer.state.fn != "fit" or (state := checkpoint["callbacks"].get(self.state_key)) is None:
            return
        self.history.load_state_dict(state)
        found = trainer.is_global_zero and self._fetch_best(Path(str(trainer.ckpt_path)))
        if not trainer.strategy.broadcast(found):
            self.history.best_scheduled = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`on_load_checkpoint` has done this, since only it is told whether the run is resuming."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._validated = self._trained = self._stop_saved = False
        for other in trainer.checkpoint_callbacks:
            same_folder = isinstance(other, ModelCheckpoint) and other is not self and other.dirpath == self.dirpath
            if same_folder and getattr(other, "filename", None) == self.filename:
                raise SnnError(f"a ModelCheckpoint would overwrite {self.best_path}; give it another filename")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        history = self.history
        history.monitor = history.monitor or ("val_loss" if position.validates(trainer) else "train_loss")
        history.closing, self._trained = {}, True
        self._publish()
        self.requeue.listen(trainer)
        epoch, batches = position.position(trainer)
        if trainer.ckpt_path is not None and not batches and history.stalled(epoch):
            trainer.should_stop, self._trained = True, False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        stops, validates = position.is_stopping(trainer), position.validation_follows(trainer)
        if trainer.is_last_batch or stops or validates:  # The hooks that come next may read the files.
            self.files.wait()
        # Nothing is saved ahead of a validation that is due, because a resumed run would skip it.
        if (self.requeue.listening or stops) and not validates:
            self._between_batches(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self._write_scores(trainer, "validation.json")
        elif not trainer.sanity_checking:
            metrics = trainer.callback_metrics  # It also holds what training logged earlier.
            fresh = {name: x for name, x in metrics.items() if x is not self._before_validation.get(name)}
            self._validation_names |= fresh.keys()
            self._validated = True
            improved = self._record(trainer, fresh, scheduled=position.validation_is_scheduled(trainer))
            if improved or (self.history.monitor in fresh and not trainer.is_last_batch):
                self._save(trainer, best=improved)
            self._between_batches(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_scores(trainer, "test.json")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged, monitor, finished = trainer.callback_metrics, self.history.monitor, trainer.is_last_batch
        metrics = {name: x for name, x in logged.items() if name not in self._validation_names}
        all_measured = (finished or metrics) and (self._validated or not position.validates(trainer))
        if all_measured and monitor not in logged:
            raise SnnError(f"cannot select on {monitor!r}: the run logs {', '.join(sorted(logged))}")
        self._validated = False
        improved = self._record(trainer, metrics, scheduled=finished, same_weights=not averages_at_epoch_end(trainer))
        self._save(trainer, best=improved, last=not self._stop_saved, training_follows=True)
        if self.requeue.due(trainer):
            self._requeue(trainer)
        stalled = finished and self.history.stalled(trainer.current_epoch + 1)
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(stalled, all=False)
        if position.is_stopping(trainer) or trainer.current_epoch + 1 == trainer.max_epochs:
            self.files.wait()  # Other callbacks may read the final files when training ends.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's class would save `last.ckpt` here. It has been saved by now, or is being written."""
        self.files.wait()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._publish()
        if not trainer.is_global_zero or not self.leaves_files(trainer):
            return
        if not self._trained:  # The resumed run had nothing left to do.
            resumed = Path(str(trainer.ckpt_path))
            if resumed.parent.resolve() != self.folder.resolve() or not self.last_path.exists():
                self.files.waiting[LAST] = resumed.read_bytes()
            elif (self.folder / "metrics.json").exists():
                return
        with self.files.writing() as draft:
            write_history(draft, self.history.rows)
            write_json(draft / "metrics.json", self.metrics(trainer))

    def leaves_files(self, trainer: Trainer) -> bool:
        """Whether the latest `fit` has a `last.ckpt`. A `fast_dev_run` has none, nor has a run of no batches."""
        return not _is_dry_run(trainer) and (self._trained or trainer.ckpt_path is not None)

    def metrics(self, trainer: Trainer) -> dict[str, Any]:
        """The content of `metrics.json`."""
        history, last = self.history, self.history.rows[-1] if self.history.rows else None
        epochs = int(last["epoch"]) + 1 if last else 0
        progress = {"epochs": epochs, "updates": trainer.global_step, "stopped_early": history.stalled(epochs)}
        return _report(trainer, progress | {"monitor": history.monitor, "best": history.best, "last": last})

    def _record(self, trainer: Trainer, metrics: Mapping[str, Any], **how: bool) -> bool:
        """Add a row to the history, and return whether it is the best so far."""
        scores = _rounded(metrics)
        if broken := [name for name, x in scores.items() if name.endswith("loss") and not math.isfinite(x)]:
            raise NonFiniteError(f"{broken[0]} is not finite in epoch {trainer.current_epoch}; it was not saved")
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {name: x for name, x in scores.items() if math.isfinite(x) and name not in row}
        if (score := row.get(str(self.history.monitor))) is not None:
            self.current_score = torch.tensor(score)
        # The processes must agree, even on a metric that each of them measures for itself.
        return trainer.strategy.broadcast(self.history.add(row, **how))

    def _between_batches(self, trainer: Trainer) -> None:
        """Save a run that is being stopped or requeued within an epoch.

        Lightning is about to call the hooks that end an epoch, which an uninterrupted run would not call here.
        """
        if trainer.is_last_batch:
            return
        if self.requeue.due(trainer):
            self._requeue(trainer)
        if position.is_stopping(trainer):
            self._save(trainer)
            self._stop_saved = True

    def _requeue(self, trainer: Trainer) -> None:
        self._save(trainer)
        self.files.wait()
        self.requeue.hand_over(trainer)

    def _save(self, trainer: Trainer, *, best: bool = False, last: bool = True, training_follows: bool = False) -> None:
        """Put the present state in place as `best.ckpt`, `last.ckpt` or both, with the history that led to it."""
        names = [name for name, wanted in ((BEST, best), (LAST, last)) if wanted]
        if not names or _is_dry_run(trainer):
            return
        if not trainer.is_global_zero:  # Every process takes part in a save, but only the first one writes.
            trainer.save_checkpoint(self.folder / names[0], weights_only=False)
            self._publish()
            return
        held, rows = HeldCheckpoint(), [dict(row) for row in self.history.rows]
        trainer.save_checkpoint(self.folder / names[0], weights_only=False, storage_options=held)

        def write() -> None:
            with self.files.writing(remove=REPORTS) as draft:
                SafeCheckpointIO().save_checkpoint(held.content, draft / names[0], INTO_DRAFT)
                if best and last:
                    shutil.copyfile(draft / BEST, draft / LAST)
                write_history(draft, rows)

        if training_follows and held.weight_bytes >= _BACKGROUND_BYTES and self._can_lag(trainer, names):
            held.detach()
            self.files.in_background(write)
        else:
            write()
        self._publish()
        for logger in trainer.loggers:
            if best and isinstance(logger, TensorBoardLogger):  # It shows this name beside the hyperparameters.
                logger.log_metrics({"hp_metric": float(self.current_score or 0)}, trainer.global_step)
            logger.after_save_checkpoint(proxy(self))

    def _can_lag(self, trainer: Trainer, names: list[str]) -> bool:
        """Whether these files replace earlier ones, and no logger or hook could read them while the next epoch runs."""
        replaces = self.files.written and all((self.folder / name).exists() for name in names)
        uploads = not all(type(logger) in (TensorBoardLogger, CSVLogger) for logger in trainer.loggers)
        return replaces and not uploads and not has_own_hook(trainer, _HOOKS_WHILE_WRITING)

    def _publish(self) -> None:
        """Set the attributes of `ModelCheckpoint` that Lightning, its loggers and its users read."""
        self.monitor, self.mode = self.history.monitor, "max" if self.history.higher_is_better else "min"
        folder = Path(str(self.dirpath))
        self.last_model_path = str(folder / LAST) if self.last_path.exists() else ""
        if self.best is not None and (self.best_path.exists() or BEST in self.files.waiting):
            self.best_model_path = self.kth_best_model_path = str(folder / BEST)
            self.best_model_score = self.kth_value = torch.tensor(self.best[str(self.monitor)])
            self.best_k_models = {self.best_model_path: self.best_model_score}

    def _fetch_best(self, resumed: Path) -> bool:
        """Bring the best checkpoint of the run being resumed into this folder, if it can still be found."""
        if (best := self.best) is None:
            return False
        for path in filter(Path.is_file, (resumed.with_name(BEST), resumed)):
            saved = read_checkpoint(path)
            rows = saved.get("callbacks", {}).get(self.state_key, {}).get("history") or [{}]
            # It was saved when it was scored, which may be before the training metrics joined its row.
            scored = self.history.monitor in rows[-1] and rows[-1].items() <= best.items()
            if scored and saved["global_step"] == best["step"]:
                if path.resolve() != self.best_path.resolve():
                    self.files.waiting[BEST] = path.read_bytes()
                return True
        return False

    def _write_scores(self, trainer: Trainer, name: str) -> None:
        if trainer.is_global_zero and not _is_dry_run(trainer):
            scores = {key: x if math.isfinite(x) else None for key, x in _rounded(trainer.callback_metrics).items()}
            checkpoint = trainer.ckpt_path and str(trainer.ckpt_path)
            self.files.write_report(name, _report(trainer, {**scores, "checkpoint": checkpoint}))


def _is_dry_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def _report(trainer: Trainer, content: Mapping[str, Any]) -> dict[str, Any]:
    summary: dict[str, Any] = getattr(trainer.lightning_module, "summary", dict)()
    return {"format": METRICS_FORMAT, **content, **summary}


def _rounded(metrics: Mapping[str, Any]) -> Row:
    """The metrics as numbers, with no more digits than float32 holds."""
    return {name: float(f"{torch.as_tensor(x).item():.7g}") for name, x in metrics.items()}
