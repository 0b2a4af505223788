"""The folder that a run leaves: checkpoints, the history of its epochs, scores and predictions."""

import csv
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from snn.errors import SnnError
from snn.storage import atomic_write, read_checkpoint, write_json
from snn.training.guard import NonFiniteError

METRICS_FORMAT = 1
Row = dict[str, float]


class RunCheckpoints(Checkpoint):
    """After each epoch: adds a row to `metrics.csv`, saves `last.ckpt` and `best.ckpt`, and decides on stopping.

    Each checkpoint holds the history, so a resumed run selects, stops and logs as an uninterrupted one does, in any
    folder. Lightning's `CSVLogger` and `ModelCheckpoint` would drop the earlier rows and the best score.
    A module's `summary()`, if it has one, is added to the JSON files.
    """

    def __init__(self, folder: Path, monitor: str | None, mode: str | None, patience: int | None) -> None:
        if mode not in (None, "min", "max"):
            raise SnnError(f"mode must be 'min' or 'max'; got {mode!r}")
        if patience is not None and patience < 1:
            raise SnnError(f"patience must be at least 1 epoch; got {patience}")
        self.folder, self.monitor, self.mode, self.patience = folder, monitor, mode, patience
        self.last_path, self.best_path = folder / "last.ckpt", folder / "best.ckpt"
        self.history: list[Row] = []
        self.best: Row | None = None
        self._validated = self._saved = False

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best, "monitor": self.monitor}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.best = state_dict["history"], state_dict["best"]
        self.monitor = self.monitor or state_dict["monitor"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.monitor is None:
            self.monitor = "val_loss" if _validates(trainer) else "train_loss"
        if trainer.ckpt_path is not None and self.best is not None:
            kept = trainer.is_global_zero and self._fetch_best(Path(trainer.ckpt_path))
            if not trainer.strategy.broadcast(kept):
                self.best = None
            trainer.should_stop |= self._stalled()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = not trainer.sanity_checking
        if trainer.state.fn == "validate":
            self._write_scores(trainer, "validation.json")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_scores(trainer, "test.json")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        scores = {name: x for name, x in _scores(trainer).items() if self._validated or not name.startswith("val")}
        if broken := [name for name, x in scores.items() if name.endswith("loss") and not math.isfinite(x)]:
            raise NonFiniteError(f"{broken[0]} is not finite in epoch {trainer.current_epoch}; it was not saved")
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {name: x for name, x in scores.items() if math.isfinite(x)}
        self.history.append(row)
        if self.monitor not in scores and (self._validated or not _validates(trainer)):
            raise SnnError(f"cannot select on {self.monitor!r}: the run logs {', '.join(sorted(scores))}")
        self._validated, self._saved = False, True
        if self.monitor in row and (self.best is None or self._rank(row) < self._rank(self.best)):
            self.best = row
        if trainer.is_global_zero:  # these describe the weights that are about to be replaced
            for name in ("metrics.json", "validation.json", "test.json", "predictions.npz"):
                (self.folder / name).unlink(missing_ok=True)
        # The best goes first: after a kill between the two, the resumed run repeats this epoch.
        if self.best is row:
            trainer.save_checkpoint(self.best_path, weights_only=False)
            if trainer.is_global_zero:
                _copy(self.best_path, self.last_path)
        else:
            trainer.save_checkpoint(self.last_path, weights_only=False)
        if trainer.is_global_zero:
            self._write_history()
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(self._stalled(), all=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or not self.history:
            return
        if trainer.ckpt_path is not None and not self._saved:  # nothing was left to train
            resumed = Path(trainer.ckpt_path)
            if resumed.parent.resolve() != self.folder.resolve() or not self.last_path.exists():
                _copy(resumed, self.last_path)
                self._fetch_best(resumed)
            elif (self.folder / "metrics.json").exists():
                return
        self._write_history()
        progress = {"epochs": len(self.history), "updates": trainer.global_step, "stopped_early": self._stalled()}
        selection = {"monitor": self.monitor, "best": self.best, "last": self.history[-1]}
        self._write_json(trainer, "metrics.json", progress | selection)

    def _rank(self, row: Row) -> tuple[float, float]:
        """Lower is better. Equal scores are told apart by the validation loss."""
        monitor = str(self.monitor)
        higher = self.mode == "max" if self.mode else "accuracy" in monitor
        return row.get(monitor, math.nan) * (-1 if higher else 1), row.get("val_loss", 0.0)

    def _stalled(self) -> bool:
        if self.patience is None or self.best is None:
            return False
        return sum(self.monitor in row and row["epoch"] > self.best["epoch"] for row in self.history) >= self.patience

    def _fetch_best(self, resumed: Path) -> bool:
        """Bring the best checkpoint of the run being resumed into this folder, if it can still be found."""
        for path in filter(Path.is_file, (resumed.with_name(self.best_path.name), resumed)):
            saved = read_checkpoint(path).get("callbacks", {}).get(self.state_key, {})
            if self.best is not None and saved.get("history", [])[-1:] == [self.best]:
                if path.resolve() != self.best_path.resolve():
                    _copy(path, self.best_path)
                return True
        return False

    def _write_history(self) -> None:
        columns = list(dict.fromkeys(name for row in self.history for name in row))
        with atomic_write(self.folder / "metrics.csv") as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(self.history)

    def _write_scores(self, trainer: Trainer, name: str) -> None:
        if trainer.is_global_zero:
            scores = {key: x if math.isfinite(x) else None for key, x in _scores(trainer).items()}
            self._write_json(trainer, name, {**scores, "checkpoint": trainer.ckpt_path and str(trainer.ckpt_path)})

    def _write_json(self, trainer: Trainer, name: str, content: dict[str, Any]) -> None:
        summary: dict[str, Any] = getattr(trainer.lightning_module, "summary", dict)()
        write_json(self.folder / name, {"format": METRICS_FORMAT, **content, **summary})


def _validates(trainer: Trainer) -> bool:
    """Lightning's own flag stays set for a data module that has no validation split to give."""
    return trainer.enable_validation and trainer.val_dataloaders != []


def _scores(trainer: Trainer) -> Row:
    """The logged metrics, with no more digits than float32 holds."""
    return {name: float(f"{torch.as_tensor(x).item():.7g}") for name, x in trainer.callback_metrics.items()}


def _copy(source: Path, target: Path) -> None:
    with atomic_write(target) as draft:
        shutil.copyfile(source, draft)
