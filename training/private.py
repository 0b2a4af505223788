"""Every private name of Lightning that we use, and all that we assume about the insides of its loops.

A new release may drop any of them. `private.missing` lists those that have gone, and a test requires it to be empty.
If one that only buys speed has gone, training runs on without it.
"""

from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.optim import Optimizer

from snn.private import PrivateNames

private = PrivateNames()

_MultiProcessingLauncher = private.required("lightning.pytorch.strategies.launchers:_MultiProcessingLauncher")

# Only an instance has these, so `check_trainer` looks for them on each new trainer.
_TRAINER_ATTRIBUTES = (
    "_accelerator_connector.cluster_environment",
    "fit_loop._can_stop_early",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_progress.current.started",
    "fit_loop.max_epochs",
    "fit_loop.setup_data",
)


def check_trainer(trainer: Trainer) -> None:
    """Name anything that this module needs and the trainer lacks, before a run has started."""
    for path in _TRAINER_ATTRIBUTES:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            private.required(f"lightning.pytorch:Trainer.{path}")  # The class lacks it too, so this raises.


class QuickHooksModule(LightningModule):
    """Lightning notes the name of the running hook some fifty times a step. This skips `nn.Module`'s slow checks."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


if not hasattr(LightningModule(), "_current_fx_name"):  # Only an instance has it, and it only buys speed.
    private.optional("lightning.pytorch:LightningModule._current_fx_name")


_HOOKS = (
    ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    ("_backward_hooks", "_post_accumulate_grad_hooks"),
    ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


def has_hooks(model: nn.Module, optimizer: Optimizer) -> bool:
    """Whether any of PyTorch's hooks is on the model, a parameter or the optimiser. If a name has gone, one may be."""
    owners = ([model], [x for group in optimizer.param_groups for x in group["params"]], [optimizer])
    return any(
        getattr(x, name, True) for part, names in zip(owners, _HOOKS, strict=True) for x in part for name in names
    )


def subcommand_parser(cli: Any, subcommand: str) -> Any:
    """A `LightningCLI`'s parser for one subcommand. It is looked up late, so only the command line depends on it."""
    return private.required("lightning.pytorch.cli:LightningCLI._parser")(cli, subcommand)


def trains_in_child_processes(trainer: Trainer) -> bool:
    """Whether the calling process only waits while others train, as under "ddp_spawn" and "ddp_fork"."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def cluster_environment(trainer: Trainer) -> Any:
    """The cluster that Lightning has detected. Its public name exists only under strategies for several devices."""
    return trainer._accelerator_connector.cluster_environment


def requeue_checkpoints(trainer: Trainer) -> set[Path]:
    """The checkpoints that Lightning's own handler of SLURM's requeue signal has saved."""
    return set(Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt"))


def has_parameters_to_prune(callback: ModelPruning) -> bool:
    """Whether the callback, once it is set up, has been given or has found any parameter."""
    return bool(callback._parameters_to_prune)


def prunes_at_epoch_end(callback: ModelPruning) -> bool:
    """Otherwise it prunes at the end of each validation."""
    return callback._prune_on_train_epoch_end


def set_max_epochs(trainer: Trainer, epochs: int) -> None:
    trainer.fit_loop.max_epochs = epochs


def batches_per_epoch(trainer: Trainer) -> float:
    """`trainer.num_training_batches`, which Lightning would not count until training starts."""
    trainer.fit_loop.setup_data()
    return trainer.num_training_batches


def restart_batches(trainer: Any, epoch: int, skip: int) -> None:
    """Start the training loader afresh for this epoch, and drop its first `skip` batches."""
    loader, fetcher = trainer.train_dataloader, trainer.fit_loop._data_fetcher
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
    iter(fetcher)
    for _ in range(skip):
        next(fetcher.iterator)  # Lightning itself adds the batches that are done to the fetcher's count.


def epochs_done(trainer: Any) -> int:
    return trainer.fit_loop.epoch_progress.current.processed


def batches_done(trainer: Any) -> int:
    """How many batches of the epoch in progress are done. Between epochs, that is 0."""
    epochs = trainer.fit_loop.epoch_progress.current
    within_epoch = epochs.started > epochs.processed
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed if within_epoch else 0


def can_stop_early(trainer: Trainer) -> bool:
    """Whether `min_epochs` and `min_steps` have been reached, so that a request to stop is honoured."""
    return trainer.fit_loop._can_stop_early


def validation_is_due(trainer: Trainer) -> bool:
    """Whether the training loop asks for a validation after the latest batch."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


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
