"""One progress bar for a whole run."""

import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from snn.training.position import position


class RunProgress(ProgressBar):
    """Counts batches and shows the last epoch's metrics. It redraws by the clock, so short steps pay nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None
        self._enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches, epochs = trainer.num_training_batches, trainer.max_epochs or -1
        known = epochs > 0 and batches < float("inf")
        epoch, done = position(trainer)
        self._bar = tqdm(
            total=epochs * batches if known else None,
            initial=epoch * batches + done if known else 0,
            unit="batch",
            mininterval=0.25 if sys.stderr.isatty() else 5,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.set_description(f"epoch {trainer.current_epoch}", refresh=False)
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
            self._bar.close()
            self._bar = None

    on_exception = on_train_end
