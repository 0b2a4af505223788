"""Finds out whether a user's code runs at some point of the training loop. If none does, a shortcut goes unnoticed."""

from collections.abc import Iterable
from typing import Any

WITHIN_UPDATES = (
    "training_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
BETWEEN_UPDATES = ("on_train_batch_start", "on_train_batch_end")

_HARMLESS = (
    "snn.training.",
    "lightning.pytorch.core.",
    *(
        f"lightning.pytorch.callbacks.{name}"
        for name in ("callback", "progress", "model_checkpoint", "timer", "lr_monitor")
    ),
)
"""Modules whose hooks touch neither gradients, weights nor the run's checkpoints."""


def has_own_hook(trainer: Any, names: Iterable[str]) -> bool:
    """Whether the module or a callback has one of these hooks, other than those that are known to be harmless."""
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = (getattr(owner, name) for name in names for owner in owners if hasattr(owner, name))
    return not all(str(getattr(hook, "__module__", "")).startswith(_HARMLESS) for hook in hooks)
