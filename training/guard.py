"""Stops a run before a non-finite number reaches a weight, and clips gradients with the same norm."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.private import norms, scale_

_ADVICE = "stopped before this update. Try a lower learning rate, a gentler surrogate, or voltage_grad_dampen."


class NonFiniteError(SnnError):
    """A loss, gradient or weight is NaN or infinite. Checkpoints from before it are intact."""


class Guard:
    """Watches every update without waiting for the device.

    The device keeps a record of the loss and the gradients' norms, which stays that of the first bad update, and it
    drops every update from then on. A copy of the record follows to the host in its own time, and the error is raised
    once it has arrived. On the CPU that is at once.

    Args:
        max_norm: The largest joint L2 norm of the gradients.
        overflow_is_skipped: For float16 loss scaling, where the scaler expects overflows and drops those updates.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], max_norm: float | None = None, *, overflow_is_skipped: bool = False
    ) -> None:
        self._parameters, self._max_norm, self._overflow_is_skipped = parameters, max_norm, overflow_is_skipped
        like = next(iter(parameters.values()))
        self._record = like.new_zeros(1 if overflow_is_skipped else 1 + len(parameters))
        self._failed, self._zero = like.new_zeros((), dtype=torch.bool), like.new_zeros(())
        self._copy = torch.zeros_like(self._record, device="cpu", pin_memory=like.is_cuda)
        self._arrived = self._copy.numpy()
        self.is_immediate = like.is_cpu
        """Whether a bad update is known on the host before its step, so that the device need not drop any."""

    def __call__(self, loss: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Check and clip the gradients. Call it just before the optimiser's step."""
        present = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        gradients = [self._zero if p.grad is None else p.grad for p in self._parameters.values()]
        values = torch.stack([loss.detach(), *norms(gradients)])
        watched = values[:1] if self._overflow_is_skipped else values
        if not self.is_immediate:
            watched = torch.where(self._failed, self._record, watched, out=self._record)
            self._failed.copy_((watched * 0).sum())  # Only NaN and infinity leave something other than zero.
        self._copy.copy_(watched, non_blocking=True)
        self.poll()
        if self._max_norm is not None:
            scale_(present, (self._max_norm / (torch.linalg.vector_norm(values[1:]) + 1e-6)).clamp_(max=1))
        if self.is_immediate or optimizer is None or self._overflow_is_skipped:
            return
        if all(group.get("fused") for group in optimizer.param_groups):
            optimizer.found_inf = self._failed.float()  # type: ignore[attr-defined]  # how a GradScaler skips a step
        else:  # Other optimisers cannot skip a step, but their weights can stay finite.
            for gradient in present:
                gradient.masked_fill_(self._failed, 0)

    def poll(self) -> None:
        """Raise if news of a bad update has reached the host."""
        if not all(map(math.isfinite, self._arrived.tolist())):
            self.check()

    def check(self) -> None:
        """Wait for the device, and raise if any update has been bad. The same one is not reported again."""
        loss, *sizes = values = (self._copy if self.is_immediate else self._record).tolist()
        if all(map(math.isfinite, values)):
            return
        for tensor in (self._record, self._copy, self._failed):
            tensor.zero_()
        if not math.isfinite(loss):
            raise NonFiniteError(f"the loss is {loss}; {_ADVICE}")
        broken = [name for name, size in zip(self._parameters, sizes, strict=True) if not math.isfinite(size)]
        raise NonFiniteError(f"the gradient of {', '.join(broken)} is not finite; {_ADVICE}")
