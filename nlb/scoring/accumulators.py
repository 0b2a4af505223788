"""The metrics as torchmetrics classes, exact over any batching and over DDP processes.

Every `update` takes `trial`, the batch's positions in its dataset. With them, trials are put back in order, and those
that a distributed sampler repeats to fill its last batch count once. Without them, every row counts, as it arrived.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from snn.errors import SnnError
from snn.nlb.scoring.decoding import velocity_r2
from snn.nlb.scoring.metrics import Likelihood, Timing, as_trials, psth_r2, unweighted


def _numpy(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


class _PerTrial(Metric):
    """Keeps rows per trial, and reduces them only in `compute`."""

    is_differentiable = False
    higher_is_better: bool | None = True
    full_state_update = False
    fields: tuple[str, ...]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("trial", *self.fields):
            self.add_state(name, [], dist_reduce_fx="cat")

    def _keep(self, trial: Tensor | None, *rows: Tensor | np.ndarray) -> None:
        count = len(rows[0])
        if trial is not None and (trial.shape != (count,) or trial.is_floating_point() or (trial < 0).any()):
            raise SnnError(f"trial: expected {count} non-negative integers, got {trial.dtype} {tuple(trial.shape)}")
        positions = torch.full((count,), -1) if trial is None else trial.long()
        for name, values in zip(("trial", *self.fields), (positions, *rows), strict=True):
            getattr(self, name).append(torch.as_tensor(values).detach().to(self.device, copy=True))

    def _rows(self) -> list[np.ndarray]:
        trial = dim_zero_cat(self.metric_state["trial"]).cpu().numpy()
        if (trial < 0).any() and (trial >= 0).any():
            raise SnnError("trial was given to some updates but not to others")
        order = np.arange(len(trial)) if trial[0] < 0 else np.unique(trial, return_index=True)[1]
        return [_numpy(dim_zero_cat(self.metric_state[name]))[order] for name in self.fields]

    def _result(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float64, device=self.device)


class BitsPerSpike(_PerTrial):
    """`bits_per_spike` of all batches together: `co-bps` on held-out neurons, `fp-bps` on the forward window."""

    fields = ("log_likelihood", "spikes", "bins")

    def update(self, rates: Tensor, spikes: Tensor, trial: Tensor | None = None) -> None:
        batch = Likelihood.checked(_numpy(rates), _numpy(spikes))
        self._keep(trial, batch.log_likelihood, batch.spikes, batch.bins)

    def compute(self) -> Tensor:
        return self._result(unweighted(Likelihood(*self._rows())))


class VelocityR2(_PerTrial):
    """`velocity_r2`, fitted on the batches given with `train=True` and scored on the others.

    The folds of the decoder's search follow trial order, so `trial` is required.
    """

    fields = ("rates", "behavior", "mask", "is_train")

    def update(self, rates: Tensor, behavior: Tensor, trial: Tensor, train: bool, mask: Tensor | None = None) -> None:
        chosen = torch.ones(len(rates), 1) if mask is None else mask.float()
        self._keep(2 * trial + train, rates, behavior, chosen, torch.full((len(rates),), float(train)))

    def compute(self) -> Tensor:
        rates, behavior, mask, is_train = self._rows()
        fit, rest = is_train == 1, is_train == 0
        return self._result(velocity_r2(rates[fit], behavior[fit], rates[rest], behavior[rest], mask[fit], mask[rest]))


class PsthR2(_PerTrial):
    """`psth_r2` against `psth`, (condition, bin, neuron). A trial whose `condition` is -1 belongs to none."""

    fields = ("rates", "condition", "jitter")

    def __init__(self, psth: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.psth = as_trials(psth, "psth")

    def update(
        self, rates: Tensor, condition: Tensor, jitter: Tensor | None = None, trial: Tensor | None = None
    ) -> None:
        if condition.shape != (len(rates),) or ((condition < -1) | (condition >= len(self.psth))).any():
            raise SnnError(f"condition: expected {len(rates)} integers from -1 to {len(self.psth) - 1}")
        self._keep(trial, rates, condition, torch.zeros_like(condition) if jitter is None else jitter)

    def compute(self) -> Tensor:
        rates, condition, jitter = self._rows()
        members: Sequence[np.ndarray] = [np.flatnonzero(condition == c) for c in range(len(self.psth))]
        return self._result(psth_r2(rates, self.psth, members, jitter))


class TpCorrelation(_PerTrial):
    """`tp_correlation` of all batches together."""

    higher_is_better = False
    fields = ("speed", "behavior")

    def update(self, rates: Tensor, spikes: Tensor, behavior: Tensor, trial: Tensor | None = None) -> None:
        batch = Timing.of([as_trials(_numpy(rates), "rates")], as_trials(_numpy(spikes), "spikes"), _numpy(behavior))
        self._keep(trial, batch.speed, batch.behavior)

    def compute(self) -> Tensor:
        return self._result(unweighted(Timing(*self._rows())))
