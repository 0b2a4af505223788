"""The part of a `SpikingModule` that makes an update: the backward pass, the guard and the step, plain or captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snn.training.batches import Share
from snn.training.captured import CapturedUpdates
from snn.training.guard import Guard
from snn.training.private import QuickHooksModule
from snn.training.scoring import Score


class UpdatingModule(QuickHooksModule):
    """A captured update is made within `training_step`, which leaves Lightning's later hooks nothing to do."""

    def __init__(self, capture: bool | None) -> None:
        super().__init__()
        self.capture = capture
        self.gradients: dict[str, Tensor] = {}
        """Those of the latest epoch's last update, before clipping."""
        self._pending: list[tuple[Tensor, Tensor]] = []  # the batches whose update is still to be made
        self._guard: Guard | None = None
        self._captured: CapturedUpdates | None = None
        self._update_is_made = False
        self._follows_validation = False

    def __getstate__(self) -> dict[str, Any]:
        """What belongs to a run in progress stays out of a copy or a pickle."""
        return super().__getstate__() | dict.fromkeys(("_guard", "_captured", "_add_totals"))

    def setup(self, stage: str) -> None:
        self._pending, self._guard = [], None

    def _start_updates(
        self, parameters: dict[str, nn.Parameter], max_norm: float | None, add_totals: Callable[[Tensor], None]
    ) -> None:
        """Call it when training starts. `add_totals` is given the `Score.totals` of each update."""
        self._updated, self._add_totals = parameters, add_totals
        self._counted = -1  # the latest update whose totals have been added
        self._guard = Guard(parameters, max_norm, overflow_is_skipped=self._scaled)
        self._captured = CapturedUpdates.of(self.trainer, self._guard, self.capture)

    def on_validation_start(self) -> None:
        self._check_updates()
        self._follows_validation = True

    def on_train_end(self) -> None:
        if self._captured is not None:
            self._captured.release()

    def _update(self, share: Share, index: int, score: Callable[[], Score]) -> Tensor:
        """The batch's loss, from a captured update or else from `score`."""
        # Before an epoch or around a validation, a callback may have moved a weight out of its bounds.
        captured, is_plain = self._fitting_capture(), not index or self._follows_validation or self._keeps_gradients
        made = None if captured is None or is_plain else captured(share)
        loss, totals = made or score()[:2]
        self._update_is_made, self._follows_validation = made is not None, False
        self._pending.append((loss.detach(), totals))
        return loss

    def _fitting_capture(self) -> CapturedUpdates | None:
        return self._captured if self._captured and self._captured.still_fits(self.trainer) else None

    @property
    def _scaled(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    @property
    def _keeps_gradients(self) -> bool:
        return self.trainer.is_last_batch or self.global_step + 1 == self.trainer.max_steps

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:  # the optimiser's own method spends 0.1 ms on profiling hooks
            for parameter in group["params"]:
                parameter.grad = None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._update_is_made:
            return
        # A process has one device, and handing over to autograd's thread for it can cost more than a small pass.
        with torch.autograd.set_multithreading_enabled(False):
            super().backward(loss, *args, **kwargs)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        if self._fitting_capture() is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
            return
        loss = optimizer_closure()
        if self._update_is_made:
            self.on_before_optimizer_step(optimizer)
        else:
            super().optimizer_step(epoch, batch_idx, optimizer, lambda: loss)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._keeps_gradients:
            self.gradients = {name: p.grad.clone() for name, p in self._updated.items() if p.grad is not None}
        losses, totals = zip(*self._pending, strict=True)
        if self._guard is not None and not self._update_is_made:
            self._guard(sum(losses[1:], losses[0]), optimizer)
        # A batch counts once its update is made, because a resumed run repeats those that were still accumulating.
        if self._counted != self.global_step:  # LBFGS comes here several times in one update.
            self._add_totals(sum(totals[1:], totals[0]))
        self._pending.clear()
        self._counted = self.global_step

    def _check_updates(self) -> None:
        """Wait for the device, and raise if any update has been bad."""
        if self._guard is not None:
            self._guard.check()
