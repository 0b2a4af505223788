"""A run's optimiser and scheduler: the recipe's, or any of `torch.optim`. A checkpoint holds only their numbers."""

import io
import json
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from snn.errors import SnnError
from snn.graph.codec import first_difference
from snn.graph.recipe import TrainSpec
from snn.graph.recipe_checks import default_groups
from snn.model import Model
from snn.training.optimizer import build_optimizer, parameter_sets, seek_schedule, with_schedule
from snn.training.private import batches_per_epoch

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], LRScheduler]

_WAYS_TO_RUN = ("fused", "foreach", "capturable", "differentiable")  # A resumed run may choose others.


class Optimization:
    """Makes a run's optimiser and scheduler, from a user's factories where there are any and else from the recipe."""

    def __init__(
        self, optimizer: OptimizerFactory | None, scheduler: SchedulerFactory | None, interval: str | None
    ) -> None:
        for what, factory, example in (
            ("optimizer", optimizer, "SGD, lr=0.1"),
            ("scheduler", scheduler, "StepLR, ..."),
        ):
            if factory is not None and not callable(factory):
                raise SnnError(
                    f"{what} must be a class or a function that makes one, such as functools.partial({example}); "
                    f"got a {type(factory).__name__}"
                )
        if interval not in (None, "step", "epoch") or (interval and scheduler is None):
            raise SnnError(f"scheduler_interval must be 'step' or 'epoch', and needs a scheduler; got {interval!r}")
        self._factories, self._interval = (optimizer, scheduler), interval
        self._settings: dict[str, Any] = {}
        self._plateau: ReduceLROnPlateau | None = None
        self.updates_per_epoch = 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plateau": None}  # A copy of the module, as for weight averaging, needs no optimiser.

    def configure(self, trainer: Trainer, model: Model, recipe: TrainSpec, *, fused: bool) -> Any:
        """What `configure_optimizers` returns. `fused` applies to the recipe's optimiser."""
        own_optimizer, own_scheduler = self._factories
        schedule = None if own_scheduler else recipe.schedule
        if term := schedule or recipe.delay_smoothing or recipe.slope_annealing:
            if math.isinf(batches := batches_per_epoch(trainer)):
                raise SnnError(
                    f"{type(term).__name__} counts epochs, and the loader has no length; set limit_train_batches"
                )
            self.updates_per_epoch = max(1, math.ceil(batches / trainer.accumulate_grad_batches))
        if own_optimizer:
            optimizer = _optimizer(own_optimizer, model, recipe)
        else:
            optimizer = build_optimizer(model, recipe.optimizer, recipe.parameter_groups, fused=fused)
        config = _scheduler_config(own_scheduler, optimizer, self._interval) if own_scheduler else None
        self._settings = _settings(optimizer if own_optimizer else None, config)
        self._plateau = config["scheduler"] if config and "monitor" in config else None
        if config:
            return {"optimizer": optimizer, "lr_scheduler": config}
        if schedule:
            return with_schedule(optimizer, lambda update: schedule.factor(update, self.updates_per_epoch))
        return optimizer

    def seek(self, trainer: Trainer) -> None:
        """Put the recipe's schedule at the run's update, if its checkpoint was too early to hold that."""
        for config in trainer.lr_scheduler_configs if "scheduler" not in self._settings else ():
            if isinstance(config.scheduler, LambdaLR) and config.scheduler.last_epoch == 0 < trainer.global_step:
                seek_schedule(config.scheduler, trainer.global_step)

    def follow(self, means: Mapping[str, float]) -> None:
        """Give a `ReduceLROnPlateau` an epoch's loss or, if its mode is "max", its accuracy."""
        if self._plateau is not None and means:
            if (name := "accuracy" if self._plateau.mode == "max" else "loss") not in means:
                raise SnnError("ReduceLROnPlateau(mode='max') follows the accuracy, and this recipe measures none")
            self._plateau.step(means[name])

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        if self._settings:
            checkpoint["optimization"] = self._settings
            for name in checkpoint.keys() & {"optimizer_states", "lr_schedulers"}:
                checkpoint[name] = _without_numpy(checkpoint[name])

    def check_resumable(self, saved: Mapping[str, Any]) -> None:
        """Refuse other settings than a checkpoint's, which would replace them without a word."""
        for name in ("optimizer", "scheduler"):
            before, now = (settings.get(name, "the recipe's") for settings in (saved, self._settings))
            if difference := first_difference(before, now, name):
                raise SnnError(f"the checkpoint is from another run: {difference}")


def _optimizer(factory: OptimizerFactory, model: Model, recipe: TrainSpec) -> Optimizer:
    """As in PyTorch, a group's own `lr` comes first, and the optimiser's serves a recipe that declares no groups."""
    declared = {group.name: group for group in default_groups(model.bundle.graph, recipe.optimizer.lr)}
    groups: list[dict[str, Any]] = []
    takes_its_rate = False
    for group, chosen in zip(recipe.parameter_groups, parameter_sets(model, recipe.parameter_groups), strict=True):
        rate = {} if declared.get(group.name) == group else {"lr": chosen.lr}
        parts = ({"params": chosen.weights, **rate}, {"params": chosen.constants, "weight_decay": 0.0, **rate})
        groups += (filled := [part for part in parts if part["params"]])
        takes_its_rate |= bool(filled) and not rate
    optimizer = _made(factory, groups, "optimizer", Optimizer)
    rates = [group["lr"] for group in optimizer.param_groups]
    if not takes_its_rate and optimizer.defaults.get("lr") not in rates:
        warnings.warn(
            f"the lr of {type(optimizer).__name__} has no effect: the recipe's parameter groups have the rates {rates}",
            stacklevel=1,
        )
    return optimizer


def _scheduler_config(factory: SchedulerFactory, optimizer: Optimizer, interval: str | None) -> dict[str, Any]:
    """Lightning's description of a scheduler. Cyclic ones step at each update by default, as PyTorch intends."""
    scheduler = _made(factory, optimizer, "scheduler", LRScheduler)
    if isinstance(scheduler, ReduceLROnPlateau):
        if interval == "step":
            raise SnnError("ReduceLROnPlateau follows a score of each epoch, so scheduler_interval cannot be 'step'")
        return {
            "scheduler": scheduler,
            "monitor": "train_loss",
            "strict": False,
        }  # The module steps it, with its score.
    by_default = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
    return {"scheduler": scheduler, "interval": interval or by_default}


def _made(factory: Callable[[Any], Any], argument: Any, what: str, kind: type) -> Any:
    try:
        made = factory(argument)
    except (TypeError, ValueError) as error:
        raise SnnError(f"the {what} could not be made: {error}") from error
    if not isinstance(made, kind):
        raise SnnError(f"{what} must make a {kind.__name__}; got a {type(made).__name__}")
    file = io.BytesIO()
    try:  # It is better to find out now than when the run is to be resumed.
        torch.save(_without_numpy(made.state_dict()), file)  # type: ignore[attr-defined]
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise SnnError(
            f"the state_dict of {type(made).__name__} holds Python objects, which a checkpoint cannot load without "
            "running code; let it hold only tensors, numbers and text"
        ) from error
    return made


def _without_numpy(state: Any) -> Any:
    """A schedule that uses `np.cos` makes every rate a NumPy number, which cannot be loaded as data only."""
    return apply_to_collection(state, np.generic, lambda number: number.item())


def _settings(optimizer: Optimizer | None, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The starting settings of a user's own optimiser and scheduler. They are only ever compared, on resuming."""
    settings: dict[str, Any] = {}
    if optimizer is not None:
        defaults = {name: value for name, value in optimizer.defaults.items() if name not in _WAYS_TO_RUN}
        settings["optimizer"] = {"kind": type(optimizer).__name__, **defaults}
    if config is not None:
        state = {name: x for name, x in config["scheduler"].state_dict().items() if not name.startswith("_")}
        settings["scheduler"] = {
            "kind": type(config["scheduler"]).__name__,
            "interval": config.get("interval"),
            **state,
        }
    return json.loads(
        json.dumps(settings, skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else None)
    )
