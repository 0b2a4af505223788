"""Where a run stands in its epochs, and how a resumed run returns to that place.

Lightning has no public names for its loops' counters. They are read and written here only.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Trainer


class Position(NamedTuple):
    epoch: int
    batches: int
    """How many of the epoch's batches are done."""


def position(trainer: Trainer) -> Position:
    """Where training goes on. It is right when an epoch's first batch is fetched, after a resume too."""
    loop: Any = trainer.fit_loop
    epochs = loop.epoch_progress.current
    within_epoch = epochs.started > epochs.processed
    return Position(epochs.processed, loop.epoch_loop.batch_progress.current.processed if within_epoch else 0)


def is_stopping(trainer: Trainer) -> bool:
    """Whether the latest batch is the run's last, because of `max_steps`, `max_time` or a callback's request."""
    return (trainer.should_stop and trainer.fit_loop._can_stop_early) or trainer.global_step == trainer.max_steps


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning validates after the latest batch."""
    loop: Any = trainer.fit_loop
    return validates(trainer) and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether the validation after the latest batch would also take place if no stop had been requested."""
    requested, trainer.should_stop = trainer.should_stop, False
    scheduled = validation_follows(trainer)
    trainer.should_stop = requested
    return scheduled


def validates(trainer: Trainer) -> bool:
    """Lightning's own flag stays set for a data module that has no validation split to give."""
    return trainer.enable_validation and trainer.val_dataloaders != []


def rewind_to_last_update(checkpoint: Mapping[str, Any], accumulated_batches: int) -> None:
    """Set a loaded checkpoint's counters so that Lightning goes on with the first batch after its last update.

    Left alone, Lightning counts an epoch that was stopped halfway as finished, and skips the rest of it. It also
    skips the batches whose gradients were still being accumulated, which no checkpoint holds.
    """
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    started, processed = epochs["current"]["started"], batches["current"]["processed"]
    all_batches_done = batches["is_last_batch"] and processed == batches["current"]["ready"]
    if all_batches_done:  # The epoch is finished unless the hooks at its end have yet to run.
        done, unfinished = processed, started > epochs["current"]["processed"]
    else:
        done, unfinished = processed - processed % accumulated_batches, processed > 0
        unfinished |= started > epochs["current"]["processed"]
    for counters in (epochs["total"], epochs["current"]):
        counters.update(ready=started, started=started, processed=started - unfinished, completed=started - unfinished)
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"] - (processed - done))
    batches["current"] = dict.fromkeys(batches["current"], done if unfinished else 0)
    batches["is_last_batch"] = all_batches_done and unfinished
