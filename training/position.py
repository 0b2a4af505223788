"""Where a run stands in its epochs, and what Lightning will do after the latest batch."""

from typing import NamedTuple

from lightning.pytorch import Trainer

from snn.training import private


class Position(NamedTuple):
    epoch: int
    batches: int
    """How many of the epoch's batches are done."""


def position(trainer: Trainer) -> Position:
    """Where training goes on. It is right when an epoch's first batch is fetched, after a resume too."""
    return Position(private.epochs_done(trainer), private.batches_done(trainer))


def is_stopping(trainer: Trainer) -> bool:
    """Whether the latest batch is the run's last, because of `max_steps`, `max_time` or a callback's request."""
    return (trainer.should_stop and private.can_stop_early(trainer)) or trainer.global_step == trainer.max_steps


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning validates after the latest batch."""
    return validates(trainer) and private.validation_is_due(trainer)


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether the validation after the latest batch would also take place if no stop had been requested."""
    requested, trainer.should_stop = trainer.should_stop, False
    scheduled = validation_follows(trainer)
    trainer.should_stop = requested
    return scheduled


def validates(trainer: Trainer) -> bool:
    """Lightning's own flag stays set for a data module that has no validation split to give."""
    return trainer.enable_validation and trainer.val_dataloaders != []
