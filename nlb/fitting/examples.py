"""Training batches: recorded trials, or new trials drawn from their templates."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.nlb.data.trials import Trials
from snn.nlb.fitting.templates import fit_templates
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Layout, pool

_POOLED_VALUES = 2**22  # At once, which bounds the temporary arrays.
# Each member draws its own prior for the templates from these ranges, so that the members err differently.
_REACH, _VARIANCE = (0.4, 0.7), (1.5, 3.0)
# The standard deviations by which a drawn trial departs from its template.
_VARIATION = 0.1  # Along the difference between two other templates.
_SHIFT_MS = 20
_LOG_GAIN = 0.1
_NEURON_LOG_GAIN = 0.3  # Of each input neuron, but not of its target, since a template is only an estimate.


@dataclass(frozen=True)
class TrainingSet:
    """Trials at a model's step, as (step, trial, neuron) arrays, which the processes that train on them share.

    The arrays are float16, which holds counts of up to 2,048 exactly.
    """

    layout: Layout
    counts: np.ndarray
    observed: np.ndarray
    """The share of each step that was observed."""
    excerpt: int | None = None
    """If given, training takes this many steps from a random place in a trial. Such a model suits any length."""

    @classmethod
    def of(cls, trials: Trials, bin_ms: float, step_ms: float, excerpt: int | None = None) -> "TrainingSet":
        """`step_ms` is rounded to whole bins."""
        assert trials.heldout is not None
        (_, bins, heldin), heldout, per_step = (
            trials.heldin.shape,
            trials.heldout.shape[2],
            bins_per_step(step_ms, bin_ms),
        )
        forward_bins = 0 if trials.heldin_forward is None else trials.heldin_forward.shape[1]
        layout = Layout(heldin, heldout, bins * bin_ms, forward_bins * bin_ms, per_step * bin_ms)
        shape = layout.steps + layout.forward_steps, len(trials), heldin + heldout
        counts, observed = np.empty(shape, np.float16), np.empty(shape, np.float16)
        at_once = max(1, _POOLED_VALUES // (bins * shape[2]))
        for first in range(0, len(trials), at_once):
            some = trials[first : first + at_once]
            windows: list = [(some.heldin, some.heldout), (some.heldin_forward, some.heldout_forward)]
            pooled = [pool(np.concatenate(pair, 2), per_step) for pair in windows if pair[0] is not None]
            for array, parts in zip((counts, observed), zip(*pooled, strict=True), strict=True):
                array[:, first : first + at_once] = torch.cat(parts).half().numpy()
        return cls(layout, counts, observed, excerpt)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.layout, self.counts.shape, self.excerpt)).encode())
        digest.update(self.counts.data)
        digest.update(self.observed.data)
        return digest.hexdigest()


def bins_per_step(step_ms: float, bin_ms: float) -> int:
    return max(1, round(step_ms / bin_ms))


class Batch(NamedTuple):
    """Tensors that broadcast to (step, trial, neuron). The first four are a `RateModel`'s arguments."""

    counts: Tensor
    observed: Tensor
    gain: Tensor
    start: Tensor | int
    target: Tensor
    weight: Tensor
    """Of each target in the loss."""


class Examples:
    """Batches of the recorded trials, on the device of the generator that draws them."""

    def __init__(self, data: TrainingSet, settings: Settings, generator: torch.Generator) -> None:
        self.settings, self._data, self._generator, self._device = settings, data, generator, generator.device
        self._counts, self._observed = (
            torch.from_numpy(part).to(self._device) for part in (data.counts, data.observed)
        )
        spikes, steps = (_totals(part) for part in (self._counts, self._observed))
        # A neuron that was never observed is taken to be silent.
        self.mean = (spikes + 0.5) / (steps.where(steps > 0, steps.max()) + 0.5)
        self._inputs = slice(data.excerpt or data.layout.steps), slice(None), slice(data.layout.heldin)
        seen = self._observed.amax(2) > 0
        self._lengths = (seen * torch.arange(1, len(seen) + 1, device=self._device)[:, None]).amax(0)

    def __len__(self) -> int:
        return self._counts.shape[1]

    def batch(self, trials: Tensor) -> Batch:
        """These trials, with some input neurons hidden and some of the others' counts dropped."""
        start = self._start(trials)
        counts, observed = (self._take(part, trials, start) for part in (self._counts, self._observed))
        inputs = counts[self._inputs]
        if self.settings.dropout:
            inputs = inputs * self._keep(inputs.shape, self.settings.dropout)
        gain, weight = self._mask(len(trials)), observed.clone()
        weight[self._inputs] *= gain == 0  # A neuron is scored only where the network could not have copied it.
        return Batch(inputs, observed[self._inputs], gain, start, counts / observed.clamp(min=1e-6), weight)

    def _start(self, trials: Tensor) -> Tensor | int:
        """The first step of each trial's excerpt. Some are moved to the trial's ends, which few would reach."""
        if (excerpt := self._data.excerpt) is None:
            return 0
        last = (self._lengths[trials, None] - excerpt).clamp_(min=0)
        chance = torch.rand(last.shape, generator=self._generator, device=self._device)
        return (chance * (last + excerpt / 2) - excerpt / 4).round_().long().clamp_(min=0).minimum(last)

    def _take(self, values: Tensor, trials: Tensor, start: Tensor | int) -> Tensor:
        if isinstance(start, int):
            return values.index_select(1, trials).float()
        steps = torch.arange(self._inputs[0].stop, device=self._device)[:, None] + start.T
        rows = values.flatten(0, 1).index_select(0, (steps * len(self) + trials).flatten())
        return rows.unflatten(0, steps.shape).float()

    def _mask(self, trials: int) -> Tensor:
        return self._keep((trials, self._data.layout.heldin), self.settings.mask)

    def _keep(self, shape: tuple[int, ...], dropped: float) -> Tensor:
        """Zeros by chance, and elsewhere the factor that keeps the mean."""
        return torch.rand(shape, generator=self._generator, device=self._device).ge_(dropped).div_(1 - dropped)


def _totals(values: Tensor) -> Tensor:
    """Each neuron's sum. A step at a time, the float32 copy that this takes is small."""
    return torch.stack([step.sum(0, dtype=torch.float32) for step in values]).sum(0)


class DrawnExamples(Examples):
    """Poisson spikes from varied templates, with their rates as the targets.

    No trial repeats, so there is nothing to memorise: it takes little weight decay, half the mask and no dropout.
    """

    def __init__(self, data: TrainingSet, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(data, replace(settings, weight_decay=0.1, mask=settings.mask / 2, dropout=0.0), generator)
        rng = np.random.default_rng(generator.initial_seed())
        reach, variance = rng.uniform(*_REACH), rng.uniform(*_VARIANCE)
        counts, observed = (
            np.ascontiguousarray(part.swapaxes(0, 1), np.float32) for part in (data.counts, data.observed)
        )
        templates = fit_templates(counts, observed, data.layout.step_ms, reach, variance)
        self._templates = torch.from_numpy(templates).transpose(0, 1).contiguous().to(self._device)
        self._slopes = self._templates.diff(dim=0, append=self._templates[-1:]) / data.layout.step_ms

    def batch(self, trials: Tensor) -> Batch:
        generator, start = self._generator, self._start(trials)
        others = torch.randint(len(self), (2, len(trials)), generator=generator, device=self._device)
        along, shift, gain = torch.randn(3, len(trials), 1, generator=generator, device=self._device)
        logs, first, second = (self._take(self._templates, chosen, start) for chosen in (trials, *others))
        logs.addcmul_(first.sub_(second), _VARIATION * along)
        logs.addcmul_(self._take(self._slopes, trials, start), _SHIFT_MS * shift)
        rates, observed = logs.add_(_LOG_GAIN * gain).exp_(), self._take(self._observed, trials, start)
        mask = self._mask(len(trials))
        error = torch.empty_like(mask).log_normal_(-(_NEURON_LOG_GAIN**2) / 2, _NEURON_LOG_GAIN, generator=generator)
        # Hidden neurons get a rate of zero, which is quick to draw.
        expected = (rates[self._inputs] * observed[self._inputs]).mul_(error * (mask > 0))
        return Batch(torch.poisson(expected, generator), observed[self._inputs], mask, start, rates, observed)
