"""Training batches: recorded trials, and new trials drawn from their templates."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snn.nlb.data import Trials
from snn.nlb.models import Layout, pool
from snn.nlb.settings import Settings
from snn.nlb.templates import fit_templates

_VARIATION = 0.2  # How far a template moves along the difference between two others.
_SHIFT_MS = 10


class Batch(NamedTuple):
    """(step, trial, neuron) tensors. The first three are a `RateModel`'s arguments."""

    counts: Tensor
    observed: Tensor
    gain: Tensor
    target: Tensor
    weight: Tensor
    """Of each target in the loss."""


class Examples(nn.Module):
    """The training trials at the model's step. It is a module so that it follows the model to its device."""

    counts: Tensor
    observed: Tensor
    rates: Tensor
    templates: Tensor
    slopes: Tensor

    def __init__(self, trials: Trials, bin_ms: int, layout: Layout, settings: Settings) -> None:
        super().__init__()
        self.layout, self.settings = layout, settings
        windows: list[Any] = [(trials.heldin, trials.heldout), (trials.heldin_forward, trials.heldout_forward)]
        pooled = [pool(np.concatenate(pair, 2), layout.step_ms // bin_ms) for pair in windows if pair[0] is not None]
        counts, observed = (torch.cat(parts) for parts in zip(*pooled, strict=True))
        self.mean = (counts.sum((0, 1)) + 0.5) / (observed.sum((0, 1)) + 0.5)
        templates = slopes = torch.empty(0)
        if settings.templates:
            own, seen = (part.transpose(0, 1).numpy() for part in (counts, observed))
            templates = torch.from_numpy(fit_templates(own, seen, layout.steps, layout.step_ms)).transpose(0, 1)
            slopes = templates.diff(dim=0, append=templates[-1:]) / layout.step_ms
        for name, values in {"counts": counts, "observed": observed, "templates": templates, "slopes": slopes}.items():
            self.register_buffer(name, values.contiguous(), persistent=False)
        self.register_buffer("rates", (counts / observed.clamp(min=1e-6)).contiguous(), persistent=False)

    def __len__(self) -> int:
        return self.counts.shape[1]

    def batch(self, trials: Tensor, generator: torch.Generator) -> Batch:
        """The given trials, the first share of them drawn afresh, each with some input neurons hidden."""
        heldin, steps, device = self.layout.heldin, self.layout.steps, self.counts.device
        drawn = round(self.settings.templates * len(trials))
        weight = self.observed[:, trials]
        observed = weight[:steps, :, :heldin].clone()
        target = self.rates[:, trials]
        counts = target[:steps, :, :heldin] * observed
        if drawn:
            target[:, :drawn] = self._vary(trials[:drawn], generator).exp_()
            counts[:, :drawn] = torch.poisson(target[:steps, :drawn, :heldin] * observed[:, :drawn], generator)
        shown = torch.rand(len(trials), heldin, generator=generator, device=device) >= self.settings.mask
        # A recorded neuron is scored only where the network could not have copied it. Templates are noiseless.
        weight[:steps, drawn:, :heldin] *= ~shown[drawn:]
        return Batch(counts, observed, shown / (1 - self.settings.mask), target, weight)

    def _vary(self, trials: Tensor, generator: torch.Generator) -> Tensor:
        """These trials' log templates, nudged towards other trials and in time."""
        first, second = torch.randint(len(self), (2, len(trials)), generator=generator, device=trials.device)
        along, shift = torch.randn(2, len(trials), 1, generator=generator, device=trials.device)
        varied = self.templates[:, trials].addcmul_(self.slopes[:, trials], _SHIFT_MS * shift)
        return varied.addcmul_(self.templates[:, first].sub_(self.templates[:, second]), _VARIATION * along)
