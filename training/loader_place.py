"""Lets a resumed run go on where a user's `DataLoader` stood, with the same order and the same random transforms."""

import random
import warnings
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from snn.training import private
from snn.training.position import position


class LoaderPlace:
    """A loader draws from the global generators and from its own, so a checkpoint holds their states.

    To go on within an epoch, the loader is started as it was then, and the batches that are done are read and dropped.
    """

    def __init__(self, trainer: Trainer, loader: DataLoader, saved: dict[str, Any] | None) -> None:
        self._trainer = trainer
        owners = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self._generators = [torch.default_generator, *filter(None, (getattr(o, "generator", None) for o in owners))]
        self._epoch, done = position(trainer)
        if saved is not None:
            self._restore(saved["epoch_start" if done else "now"])
        self._epoch_start = self._states()
        # Lightning has started the loader already, before the generators were as they should be.
        private.restart_batches(trainer, self._epoch, skip=done if done < trainer.num_training_batches else 0)
        if saved is not None and done:
            self._restore(saved["now"])
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")  # Lightning does not know better.

    @classmethod
    def of(cls, trainer: Trainer, saved: dict[str, Any] | None) -> "LoaderPlace | None":
        """None unless the training data is a `DataLoader` of known length that does not save its own state."""
        loader = trainer.train_dataloader
        plain = (
            isinstance(loader, DataLoader) and not hasattr(loader, "state_dict") and hasattr(loader.dataset, "__len__")
        )
        return cls(trainer, loader, saved) if plain else None  # type: ignore[arg-type]

    def note_epoch_start(self) -> None:
        if self._trainer.current_epoch != self._epoch:
            self._epoch, self._epoch_start = self._trainer.current_epoch, self._states()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start, "now": self._states()}

    def _states(self) -> dict[str, Any]:
        kind, key, *rest = np.random.get_state()
        tensors = [generator.get_state() for generator in self._generators]
        return {"torch": tensors, "numpy": (kind, np.asarray(key).tolist(), *rest), "python": random.getstate()}

    def _restore(self, states: dict[str, Any]) -> None:
        if not self._trainer.is_global_zero:  # A checkpoint holds those of the first process.
            return
        for generator, state in zip(self._generators, states["torch"], strict=False):
            generator.set_state(state)
        np.random.set_state(states["numpy"])
        random.setstate(states["python"])
