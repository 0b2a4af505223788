"""The scores of a run, and which of them is the best."""

import math
from dataclasses import dataclass, field
from typing import Any

from snn.errors import SnnError

Row = dict[str, float]
"""An "epoch", a "step", and the metrics that were measured then."""


@dataclass
class History:
    """A row for each epoch, and for each validation within an epoch.

    Args:
        monitor: The metric that selects the best row.
        mode: "min" or "max". By default an accuracy is better when higher, and any other metric when lower.
        patience: How many epochs without a better row end the run.
    """

    monitor: str | None = None
    mode: str | None = None
    patience: int | None = None
    scheduled: list[Row] = field(default_factory=list)
    """The rows that the run would also have had if it had never been stopped. Checkpoints store only these."""
    closing: Row = field(default_factory=dict)
    """What was measured only because the run stopped: part of an epoch, or Lightning's extra validation."""
    best_scheduled: Row | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "min", "max"):
            raise SnnError(f"mode must be 'min' or 'max'; got {self.mode!r}")
        if self.patience is not None and self.patience < 1:
            raise SnnError(f"patience must be at least 1 epoch; got {self.patience}")

    @property
    def rows(self) -> list[Row]:
        """The scheduled rows and the closing one, which is merged into a row that has the same step."""
        if not self.closing:
            return self.scheduled
        if self.scheduled and self.scheduled[-1]["step"] == self.closing["step"]:
            return [*self.scheduled[:-1], self.scheduled[-1] | self.closing]
        return [*self.scheduled, self.closing]

    @property
    def best(self) -> Row | None:
        """The selected row. The closing row counts only if no other does, so that a stop changes no later choice."""
        return self.best_scheduled or (self.closing if self.monitor in self.closing else None)

    @property
    def higher_is_better(self) -> bool:
        return self.mode == "max" if self.mode else "accuracy" in str(self.monitor)

    def add(self, row: Row, *, scheduled: bool, same_weights: bool = True) -> bool:
        """Record a row, and return whether it has become the best.

        It is merged into the previous row if that has the same step, unless the weights have changed in between.
        """
        measured = self.monitor in row
        if not scheduled:
            self.closing |= row
            return measured and self.best is self.closing
        if same_weights and self.scheduled and self.scheduled[-1]["step"] == row["step"]:
            self.scheduled[-1] |= row
        else:
            self.scheduled.append(row)
        latest, best = self.scheduled[-1], self.best_scheduled
        if improved := measured and (best is None or self._rank(latest) < self._rank(best)):
            self.best_scheduled = latest
        return improved

    def stalled(self, finished_epochs: int) -> bool:
        """Whether `patience` of the finished epochs have been scored since the best one."""
        if self.patience is None or self.best_scheduled is None:
            return False
        scored = {row["epoch"] for row in self.scheduled if self.monitor in row}
        return sum(self.best_scheduled["epoch"] < epoch < finished_epochs for epoch in scored) >= self.patience

    def _rank(self, row: Row) -> tuple[float, float]:
        """Lower is better. Equal scores are told apart by the validation loss."""
        return row[str(self.monitor)] * (-1 if self.higher_is_better else 1), row.get("val_loss", math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.scheduled, "best": self.best_scheduled, "monitor": self.monitor, "mode": self.mode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint. Its monitor and mode apply unless others were given."""
        if self.monitor in (None, state["monitor"]):
            self.monitor, self.mode = state["monitor"], self.mode or state.get("mode")
        self.scheduled, self.closing = state["history"], {}
        comparable = (row for row in self.scheduled if row == state["best"] and self.monitor in row)
        self.best_scheduled = next(comparable, None)
