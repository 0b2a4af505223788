"""Training batches: recorded trials, or new trials drawn from their templates."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from snn.nlb.data.trials import Trials
from snn.nlb.fitting.templates import fit_templates
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Layout, pool

# The standard deviations by which a drawn trial departs from its template.
_VARIATION = 0.2  # Along the difference between two other templates.
_SHIFT_MS = 10
_LOG_GAIN = 0.1


class Batch(NamedTuple):
    """Tensors that broadcast to (step, trial, neuron). The first three are a `RateModel`'s arguments."""

    counts: Tensor
    observed: Tensor
    gain: Tensor
    target: Tensor
    weight: Tensor
    """Of each target in the loss."""


class Examples(nn.Module):
    """The recorded trials at the model's step. It is a module so that it follows the model to its device."""

    counts: Tensor
    observed: Tensor

    def __init__(self, trials: Trials, bin_ms: int, layout: Layout, settings: Settings) -> None:
        super().__init__()
        self.layout, self.settings = layout, settings
        windows: list[Any] = [(trials.heldin, trials.heldout), (trials.heldin_forward, trials.heldout_forward)]
        pooled = [pool(np.concatenate(pair, 2), layout.step_ms // bin_ms) for pair in windows if pair[0] is not None]
        for name, parts in zip(("counts", "observed"), zip(*pooled, strict=True), strict=True):
            self.register_buffer(name, torch.cat(parts).contiguous(), persistent=False)
        self.mean = (self.counts.sum((0, 1)) + 0.5) / (self.observed.sum((0, 1)) + 0.5)
        self._inputs = slice(layout.steps), slice(None), slice(layout.heldin)

    def __len__(self) -> int:
        return self.counts.shape[1]

    def batch(self, trials: Tensor, generator: torch.Generator) -> Batch:
        """These trials, with some input neurons hidden and some of the others' counts dropped."""
        counts, observed = self.counts.index_select(1, trials), self.observed.index_select(1, trials)
        inputs = counts[self._inputs] * _keep(counts[self._inputs].shape, self.settings.dropout, generator)
        gain, weight = self._mask(len(trials), generator), observed.clone()
        weight[self._inputs] *= gain == 0  # A neuron is scored only where the network could not have copied it.
        return Batch(inputs, observed[self._inputs], gain, counts / observed.clamp(min=1e-6), weight)

    def _mask(self, trials: int, generator: torch.Generator) -> Tensor:
        return _keep((trials, self.layout.heldin), self.settings.mask, generator)


class DrawnExamples(Examples):
    """Poisson spikes from varied templates, with their rates as the targets.

    No trial repeats, so there is nothing to memorise: training is longer, with little weight decay and no dropout.
    """

    templates: Tensor
    slopes: Tensor

    def __init__(self, trials: Trials, bin_ms: int, layout: Layout, settings: Settings) -> None:
        lighter = replace(settings, updates=2 * settings.updates, weight_decay=0.05, dropout=0.0)
        super().__init__(trials, bin_ms, layout, lighter)
        counts, observed = (part.transpose(0, 1).numpy() for part in (self.counts, self.observed))
        templates = torch.from_numpy(fit_templates(counts, observed, layout.steps, layout.step_ms))
        templates = templates.transpose(0, 1).contiguous()
        self.register_buffer("templates", templates, persistent=False)
        self.register_buffer("slopes", templates.diff(dim=0, append=templates[-1:]) / layout.step_ms, persistent=False)

    def batch(self, trials: Tensor, generator: torch.Generator) -> Batch:
        others = torch.randint(len(self), (2, len(trials)), generator=generator, device=trials.device)
        along, shift, gain = torch.randn(3, len(trials), 1, generator=generator, device=trials.device)
        logs, first, second = (self.templates.index_select(1, chosen) for chosen in (trials, *others))
        logs.addcmul_(first.sub_(second), _VARIATION * along)
        logs.addcmul_(self.slopes.index_select(1, trials), _SHIFT_MS * shift)
        rates, observed = logs.add_(_LOG_GAIN * gain).exp_(), self.observed.index_select(1, trials)
        counts = torch.poisson(rates[self._inputs] * observed[self._inputs], generator)
        return Batch(counts, observed[self._inputs], self._mask(len(trials), generator), rates, observed)


def _keep(shape: tuple[int, ...], dropped: float, generator: torch.Generator) -> Tensor:
    """Zeros by chance, and elsewhere the factor that keeps the mean."""
    return (torch.rand(shape, generator=generator, device=generator.device) >= dropped) / (1 - dropped)
