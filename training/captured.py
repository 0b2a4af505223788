"""Repeats a whole update without its Python: as one CUDA graph on a GPU, and as a list of operations on the CPU."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from snn.model import Model, repeating
from snn.training.batches import Share
from snn.training.guard import Guard
from snn.training.hooks import BETWEEN_UPDATES, WITHIN_UPDATES, has_own_hook
from snn.training.private import has_hooks
from snn.training.scoring import Scorer

_PLAIN_UPDATES = 2  # After so many alike, every kernel is compiled and the optimiser has made its state.
_MOST_PLAIN_UPDATES = 64  # So many take several times as long as making a capture.


def run_obstacle(trainer: Any, scorer: Scorer, *, requested: bool) -> str | None:
    """Why this run's updates cannot be captured, whatever the network. `repeating.obstacle` covers that.

    A captured update leaves no gradients behind. Unless it was `requested`, no one else may therefore be there to look.
    On the CPU it also takes the weights to be within their bounds, which an edit between updates could undo.
    """
    [optimizer, *others], recipe, module = trainer.optimizers, scorer.recipe, trainer.lightning_module
    if type(trainer.strategy) is not SingleDeviceStrategy or type(trainer.precision_plugin) is not Precision:
        return "the run has several processes, or a precision other than 32-true"
    if trainer.accumulate_grad_batches > 1:
        return "the run accumulates gradients"
    if (
        others
        or type(optimizer) is not torch.optim.AdamW
        or not all(group["fused"] for group in optimizer.param_groups)
    ):
        return "the optimiser is not the fused AdamW"
    if any(term.registered_as for term in (*recipe.objectives, *recipe.regularizers)):
        return "the recipe has objectives or regularizers of your own"
    trusts_bounds = module.device.type == "cpu" and any(x.constraint for x in scorer.graph.parameters.values())
    names = WITHIN_UPDATES + (() if requested and not trusts_bounds else BETWEEN_UPDATES)
    if trainer.gradient_clip_val or has_own_hook(trainer, names):
        return "a hook or the Trainer's gradient_clip_val takes part in each update"
    return None


def _report(obstacle: str, requested: bool) -> None:
    if requested:
        warnings.warn(f"capture=True has no effect, because {obstacle}", stacklevel=1)


class CapturedUpdates:
    """The forward pass, the loss, the backward pass, the guard and the optimiser's step, as one capture.

    A batch that is unlike the ones before it is left to the plain update, as is every batch if there is an obstacle.
    """

    def __init__(
        self, model: Model, scorer: Scorer, guard: Guard, optimizer: torch.optim.Optimizer, *, requested: bool
    ) -> None:
        self._model, self._scorer, self._guard, self._optimizer = model, scorer, guard, optimizer
        self._requested, self._given_up = requested, False
        self._latest: tuple[Hashable, int] = None, 0  # the outline of the latest updates, and how many had it
        self._captured: tuple[Hashable, repeating.Capture] | None = None
        self._plain_updates = _PLAIN_UPDATES
        like = optimizer.param_groups[0]["params"][0]
        # A number would be fixed in the capture, so the rates are read from tensors. CUDA takes only float32 ones.
        dtype = torch.float32 if like.is_cuda else torch.float64
        self._rates = [like.new_zeros((), dtype=dtype) for _ in optimizer.param_groups]
        self.repeats = 0

    @classmethod
    def of(cls, trainer: Any, guard: Guard, capture: bool | None) -> "CapturedUpdates | None":
        """For a `SpikingModule`'s run. If `capture` is None, only the CPU captures, and an obstacle goes unreported."""
        module, requested = trainer.lightning_module, bool(capture)
        if not (module.device.type == "cpu" if capture is None else capture):
            return None
        if obstacle := run_obstacle(trainer, module.scorer, requested=requested):
            _report(obstacle, requested)
            return None
        return cls(module.model, module.scorer, guard, trainer.optimizers[0], requested=requested)

    def still_fits(self, trainer: Any) -> bool:
        """Whether the run goes on as it began. A callback may start to accumulate or clip, or swap the optimiser."""
        is_same = trainer.optimizers == [self._optimizer]
        return is_same and trainer.accumulate_grad_batches == 1 and not trainer.gradient_clip_val

    def __call__(self, share: Share) -> Sequence[Tensor] | None:
        """Make the update, and return its loss and totals. Return None, having done nothing, to ask for a plain one."""
        batch = share.batch
        given = [*batch.inputs.values(), *batch.targets.values(), *([] if batch.mask is None else [batch.mask])]
        if self._given_up or not all(isinstance(x, Tensor) and not x.requires_grad for x in given):
            return None
        tensors, groups = cast(list[Tensor], given), self._optimizer.param_groups
        options = [[(name, x) for name, x in group.items() if name not in ("params", "lr")] for group in groups]
        # A capture keeps its memory alive, so a state that has been made anew cannot have the same address.
        moments = [x.data_ptr() for state in self._optimizer.state.values() for x in state.values()]
        shapes, hooked = [(x.shape, x.dtype) for x in tensors], has_hooks(self._model, self._optimizer)
        outline: Any = shapes, options, moments, hooked, repeating.settings(self._model)
        self._latest = outline, self._latest[1] + 1 if outline == self._latest[0] else 0
        is_captured = self._captured is not None and self._captured[0] == outline
        if not is_captured and (self._latest[1] < self._plain_updates or self._gives_up(*tensors[0].shape[:2])):
            return None
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        if is_captured:
            results = cast(Any, self._captured)[1](tensors)
        else:
            if self._captured is not None:  # Batches that are sorted by length would otherwise be captured ever anew.
                self._plain_updates = min(2 * self._plain_updates, _MOST_PLAIN_UPDATES)
            self._guard.check()  # It must find nothing to report during the capture.
            self._guard.is_immediate, self._captured = False, None
            with self._rates_as_tensors():
                capture = repeating.Capture(lambda own: self._update(share, own), tensors, self._rates[0].device)
            capture.borrow_large_inputs()
            self._captured, results = (outline, capture), capture.results()
        self.repeats += 1
        self._guard.poll()
        return results

    def release(self) -> None:
        """Give back the capture's memory."""
        self._captured = None

    def _gives_up(self, steps: int, batch: int) -> bool:
        hooked = has_hooks(self._model, self._optimizer) and "the model, a weight or the optimiser has a hook"
        if obstacle := hooked or repeating.obstacle(self._model, steps, batch):
            _report(obstacle, self._requested)
            self._captured, self._given_up = None, True
        return self._given_up

    def _update(self, like: Share, tensors: list[Tensor]) -> Sequence[Tensor]:
        own = iter(tensors)
        inputs, targets = ({name: next(own) for name in part} for part in (like.batch.inputs, like.batch.targets))
        batch = replace(like.batch, inputs=dict(inputs), targets=targets, mask=next(own, None))
        self._model.zero_grad()
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            loss, totals, _ = self._scorer(self._model, Share(batch, like.samples), 0)
            loss.backward()
        self._guard(loss, self._optimizer)
        self._optimizer.step()
        self._model.zero_grad()
        return loss.detach(), totals

    @contextmanager
    def _rates_as_tensors(self) -> Iterator[None]:
        """Schedulers and checkpoints go on seeing the groups as they were."""
        groups = self._optimizer.param_groups
        plain = [{name: group[name] for name in ("lr", "capturable")} for group in groups]
        try:
            for group, rate in zip(groups, self._rates, strict=True):
                group.update(lr=rate, capturable=rate.is_cuda)
            yield
        finally:
            for group, values in zip(groups, plain, strict=True):
                group.update(values)
