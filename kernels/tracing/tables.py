"""Evaluates the rows that the kernels read: everything in a step that depends on constants alone."""

import torch
from torch import Tensor

from snn.kernels.fused.padding import padded
from snn.kernels.program import Group, Name, Tensors
from snn.kernels.tracing.pointwise import Rules
from snn.kernels.tracing.trace import Invariant


class Table:
    """A group's (rows, size) table. Without learned constants it is made once for each device."""

    def __init__(self, group: Group, rules: Rules) -> None:
        self.group, self.rows = group, [row.label for row in rules.forward.rows]
        self._fixed: dict[torch.device, Tensors] = {}
        self._numbers: dict[torch.device, dict[Invariant, Tensor]] = {}
        """The rows that are a step's Python numbers. Sending them to a GPU in each call would make it wait."""
        self._whole: dict[tuple[torch.device, bool], Tensor] = {}

    def _evaluate(self, learned: Tensors, device: torch.device, count: int) -> Tensor:
        if device not in self._fixed:
            with torch.inference_mode(False):
                self._fixed[device] = {k: x.to(device, torch.float32, copy=True) for k, x in self.group.fixed.items()}
                self._numbers[device] = {row: row.evaluate({}, {}).to(device) for row in self.rows if row.is_number}
        constants, done = self._fixed[device] | learned, dict(self._numbers[device])
        rows = [row.evaluate(constants, done).to(device, torch.float32) for row in self.rows[:count]]
        if not rows:
            return torch.zeros(1, self.group.size, dtype=torch.float32, device=device)
        return torch.stack([row.expand(self.group.size) for row in rows])

    def values(self, learned: Tensors, device: torch.device, pad: bool) -> Tensor:
        if (device, pad) in self._whole:
            return self._whole[device, pad]
        table = self._evaluate(learned, device if learned else torch.device("cpu"), len(self.rows)).to(device)
        if pad and (spare := padded(self.group.size) - self.group.size):
            table = torch.nn.functional.pad(table, (0, spare), value=1.0)
        if not learned:
            self._whole[device, pad] = table
        return table

    @torch.enable_grad()
    def gradients(self, learned: Tensors, d_rows: Tensor) -> dict[Name, Tensor | None]:
        """The learned constants' gradients, from those of the first rows."""
        leaves = {name: x.detach().requires_grad_() for name, x in learned.items()}
        total = (self._evaluate(leaves, d_rows.device, len(d_rows)) * d_rows).sum()
        return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values()), allow_unused=True), strict=True))
