"""Rate models: spike counts in, latents and Poisson rates out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from snn.dynamics import FastSigmoid
from snn.errors import SnnError
from snn.graph import Bundle
from snn.model import Model
from snn.model.saving import network_entry
from snn.nlb.data.rates import Rates
from snn.storage import check_format

FORMAT = 2
_WARM_UP = 2  # Steps before the trial, in which the latents' filters fill.
_SURROGATE = FastSigmoid(slope=3, gain=0.3)
_WIDENING = 0.7  # The timing of a forecast is less certain the further it looks, so its smoothing widens at this rate.
_SMOOTHED_STEPS = 256  # At once, so that the memory for smoothing does not grow with the square of a trial's length.
_PREDICTED_BINS = 20_000  # At once, over all trials of a batch.


@dataclass(frozen=True)
class Layout:
    """The trials that a model was fitted on, and the width of its steps."""

    heldin: int
    heldout: int
    window_ms: float
    forward_ms: float
    step_ms: float

    @property
    def steps(self) -> int:
        return math.ceil(round(self.window_ms / self.step_ms, 6))

    @property
    def forward_steps(self) -> int:
        return math.ceil(round(self.forward_ms / self.step_ms, 6))


def pool(counts: np.ndarray, bins: int) -> tuple[Tensor, Tensor]:
    """(trial, bin, neuron) counts summed `bins` at a time as (step, trial, neuron), and the share observed of each."""
    values = torch.from_numpy(np.array(counts, dtype=np.float32)).transpose(0, 1)
    steps = functional.pad(values, (0, 0, 0, 0, 0, -len(values) % bins), value=torch.nan).unflatten(0, (-1, bins))
    return steps.nansum(1), 1 - steps.isnan().float().mean(1)


class RateModel(nn.Module):
    """One forward spiking network, one reverse network unless it is causal, and an exponential readout.

    Args:
        smooth_ms: The sigma of the Gaussian that smooths the latents. A causal model is not smoothed.
        widening: How much that sigma grows for each millisecond of the forward window.
    """

    mean: Tensor
    """Each neuron's mean count per step, which training sets."""

    def __init__(
        self,
        layout: Layout,
        forward: Bundle,
        reverse: Bundle | None,
        seed: int = 0,
        backend: str = "auto",
        smooth_ms: float = 0.0,
        widening: float = _WIDENING,
    ) -> None:
        super().__init__()
        self.layout, self.smooth_ms, self.widening = layout, 0.0 if reverse is None else smooth_ms, widening
        self.forward_net = Model(forward, 2 * seed, backend, _SURROGATE)
        self.reverse_net = None if reverse is None else Model(reverse, 2 * seed + 1, backend, _SURROGATE)
        neurons, graph = layout.heldin + layout.heldout, forward.graph
        draw = torch.randn(graph.outputs["latents"].width, neurons, generator=torch.Generator().manual_seed(seed))
        self.loading = nn.Parameter(0.05 * draw)
        self.bias = nn.Parameter(torch.zeros(neurons))
        # The networks of format 1 read the counts themselves.
        self.read_in = None if "counts" in graph.inputs else nn.Parameter(torch.zeros(len(draw), layout.heldin))
        self.register_buffer("mean", torch.ones(neurons))
        self._hands = graph.inputs["clock"].signal.width if "clock" in graph.inputs else 0

    @property
    def networks(self) -> list[Model]:
        return [self.forward_net] if self.reverse_net is None else [self.forward_net, self.reverse_net]

    def forward(
        self, counts: Tensor, observed: Tensor, gain: Tensor | float = 1.0, start: Tensor | int = 0
    ) -> tuple[Tensor, Tensor]:
        """The log expected counts and the latents, (step, trial, channel), through the main and forward windows.

        `counts` and `observed` are as `pool` gives them for the held-in neurons, over any number of steps. `gain`
        masks and rescales them. `start` is the step of each trial at which they begin, shaped (trial, 1).
        The networks read each count's departure from its mean, so zero is the absence of evidence. In the forward
        window every input is zero, the clock's included.
        """
        heldin = self.layout.heldin
        evidence, name = torch.addcmul(counts, observed, self.mean[:heldin], value=-1) * gain, "counts"
        if self.read_in is not None:
            # Counts times loadings are all that Poisson spikes say about the latents, so only a correction is learned.
            weight = torch.add(self.read_in, self.loading.detach()[:, :heldin], alpha=2)
            evidence, name = functional.linear(evidence, weight), "evidence"
        # Without a reverse network the model is causal: a step's counts arrive in the next, once they are complete.
        inputs = {name: _pad_steps(evidence, _WARM_UP + (self.reverse_net is None), 0)}
        if self._hands:
            inputs["clock"] = self._clock(_WARM_UP + len(counts), start).expand(-1, counts.shape[1], -1)
        if self.reverse_net is not None:
            backwards = inputs | {name: inputs[name].flip(0)}
            backwards = {key: backwards[key] for key in self.reverse_net.bundle.graph.inputs}
            inputs["future"] = self.reverse_net(backwards, record="none").outputs["memory"].flip(0)
        steps = _WARM_UP + len(counts) + self.layout.forward_steps
        inputs = {key: _pad_steps(values, 0, steps - len(values)) for key, values in inputs.items()}
        latents = self.forward_net(inputs, record="none").outputs["latents"][_WARM_UP:]
        if self.smooth_ms:
            latents = self._smooth(latents, len(counts))
        return functional.linear(latents, self.loading.T, self.bias + self.mean.log()), latents

    def _clock(self, steps: int, start: Tensor | int) -> Tensor:
        """Gaussian bumps that take turns over the fitted window. After it, the last one stays on."""
        step = torch.arange(steps, device=self.mean.device)[:, None, None] + start
        phase = (step * ((self._hands - 1) / (_WARM_UP + self.layout.steps - 1))).clamp_(max=self._hands - 1)
        return _bump(phase - torch.arange(self._hands, device=self.mean.device))

    def _smooth(self, latents: Tensor, main_steps: int) -> Tensor:
        step, sigma = torch.arange(len(latents), device=latents.device), self.smooth_ms / self.layout.step_ms
        sigmas = sigma + self.widening * (step - (main_steps - 1)).clamp_(min=0)
        reach, parts = math.ceil(6.1 * (sigma + self.widening * self.layout.forward_steps)), []
        for first in range(0, len(latents), _SMOOTHED_STEPS):
            rows = slice(first, first + _SMOOTHED_STEPS)
            near = slice(max(0, first - reach), rows.stop + reach)
            kernel = _bump((step[rows, None] - step[near]) / sigmas[rows, None])
            parts.append(torch.tensordot(kernel / kernel.sum(1, keepdim=True), latents[near], 1))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def to_checkpoint(self, protocol: Mapping[str, Any]) -> dict[str, Any]:
        """The model as plain data. Its "snnfuse" entry is the forward network, as in any other checkpoint."""
        bundles, smoothing = [net.bundle.to_payload() for net in self.networks], [self.smooth_ms, self.widening]
        return {
            "snnfuse": network_entry(self.forward_net.bundle, self.forward_net.weights(), protocol),
            "nlb": {"format": FORMAT, "layout": vars(self.layout), "bundles": bundles, "smoothing": smoothing},
            "state_dict": self.state_dict(prefix="model."),
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], backend: str = "auto") -> "RateModel":
        stored = checkpoint["nlb"]
        state = {key.removeprefix("model."): value for key, value in checkpoint["state_dict"].items()}
        check_format("the rate model", stored.get("format"), FORMAT)
        if stored["format"] == 1:  # It stored the clock and the smoothing as tables, which follow from the rest.
            del state["clock"], state["smoothing"]
            smoothing = [checkpoint["snnfuse"]["protocol"]["settings"]["smooth_ms"], 0.0]
        else:
            smoothing = stored["smoothing"]
        forward, *reverse = map(Bundle.from_payload, stored["bundles"])
        model = cls(Layout(**stored["layout"]), forward, next(iter(reverse), None), 0, backend, *smoothing)
        model.load_state_dict(state)
        return model


def _bump(distance: Tensor) -> Tensor:
    """A Gaussian without its tails, whose denormal values would slow every product."""
    return functional.threshold(distance.square().mul_(-0.5).clamp_(min=-20).exp_(), 1e-8, 0)


def _pad_steps(values: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(values, (0, 0, 0, 0, before, after))


class Ensemble(nn.Module):
    """The mean rates of several models, as a predictor for bins of `bin_ms`. Their latents lie side by side."""

    def __init__(self, members: Sequence[RateModel], bin_ms: float) -> None:
        super().__init__()
        self.members, self.layout, self.bin_ms = nn.ModuleList(members), members[0].layout, bin_ms
        self._causal, self._bins = members[0].reverse_net is None, round(self.layout.step_ms / bin_ms)
        if not math.isclose(self._bins * bin_ms, self.layout.step_ms):
            raise SnnError(f"the model's step of {self.layout.step_ms} ms is no multiple of the bin width, {bin_ms} ms")

    def forward(self, heldin: np.ndarray) -> Rates:
        """The rates of trials of the fitted length."""
        layout = self.layout
        if not math.isclose(heldin.shape[1] * self.bin_ms, layout.window_ms) or heldin.shape[2] != layout.heldin:
            raise SnnError(
                f"the model was fitted on {layout.window_ms} ms of {layout.heldin} held-in neurons, "
                f"but the spikes are shaped {heldin.shape} at {self.bin_ms} ms"
            )
        return self.predict(heldin)

    @torch.no_grad()
    def predict(self, heldin: np.ndarray, gain: np.ndarray | float = 1.0) -> Rates:
        """The rates of trials of any one length. `gain` masks and rescales the neurons, as in training."""
        device, bins, length = next(self.parameters()).device, self._bins, heldin.shape[1]
        scale, batch = torch.tensor(gain, dtype=torch.float32, device=device), max(1, _PREDICTED_BINS // length)
        rates, latents = [], []
        for start in range(0, len(heldin), batch):
            counts, observed = (part.to(device) for part in pool(heldin[start : start + batch], bins))
            logs, states = zip(*(member(counts, observed, scale) for member in self.members), strict=True)
            rates.append(self._to_bins(torch.stack(logs).exp_().mean(0)) / bins)
            latents.append(self._to_bins(torch.cat(states, 2)))
        joined, forward_bins = np.concatenate(rates), int(self.layout.forward_ms // self.bin_ms)
        ahead = joined[:, length + -length % bins :][:, :forward_bins] if self.layout.forward_ms else None
        return Rates(joined[:, :length], ahead, np.concatenate(latents)[:, :length])

    def _to_bins(self, steps: Tensor) -> np.ndarray:
        """(step, trial, channel) to (trial, bin, channel). Interpolating looks ahead, so a causal model holds."""
        if self._bins == 1:
            return steps.transpose(0, 1).cpu().numpy()
        mode = "nearest" if self._causal else "linear"
        return functional.interpolate(steps.permute(1, 2, 0), len(steps) * self._bins, mode=mode).mT.cpu().numpy()
