"""Rate models: spike counts in, latents and Poisson rates out."""

from collections.abc import Sequence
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
from snn.nlb.data.rates import BATCH_TRIALS, Rates
from snn.storage import check_format

FORMAT = 1
MAX_STEPS = 2000
"""Smoothing and templates use a (step, step) matrix."""
_WARM_UP = 2  # Steps before the trial, in which the latents' filters fill.
_SURROGATE = FastSigmoid(slope=3, gain=0.3)


@dataclass(frozen=True)
class Layout:
    """The trials that a model serves, and the width of its steps."""

    heldin: int
    heldout: int
    window_ms: int
    forward_ms: int
    step_ms: int

    def __post_init__(self) -> None:
        if (steps := self.steps + self.forward_steps) > MAX_STEPS:
            raise SnnError(f"a trial has {steps} steps, past the limit of {MAX_STEPS}; cut it up, or raise step_ms")

    @property
    def steps(self) -> int:
        return -(-self.window_ms // self.step_ms)

    @property
    def forward_steps(self) -> int:
        return -(-self.forward_ms // self.step_ms)


def pool(counts: np.ndarray, bins: int) -> tuple[Tensor, Tensor]:
    """(trial, bin, neuron) counts summed `bins` at a time as (step, trial, neuron), and the share observed of each."""
    values = torch.from_numpy(np.array(counts, dtype=np.float32)).transpose(0, 1)
    steps = functional.pad(values, (0, 0, 0, 0, 0, -len(values) % bins), value=torch.nan).unflatten(0, (-1, bins))
    return steps.nansum(1), 1 - steps.isnan().float().mean(1)


class RateModel(nn.Module):
    """One forward spiking network, one reverse network unless it is causal, and an exponential readout."""

    mean: Tensor
    clock: Tensor
    smoothing: Tensor

    def __init__(
        self, layout: Layout, forward: Bundle, reverse: Bundle | None, seed: int = 0, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.layout = layout
        self.forward_net = Model(forward, 2 * seed, backend, _SURROGATE)
        self.reverse_net = None if reverse is None else Model(reverse, 2 * seed + 1, backend, _SURROGATE)
        neurons, graph = layout.heldin + layout.heldout, forward.graph
        draw = torch.randn(graph.outputs["latents"].width, neurons, generator=torch.Generator().manual_seed(seed))
        self.loading = nn.Parameter(0.05 * draw)
        self.bias = nn.Parameter(torch.zeros(neurons))
        self.register_buffer("mean", torch.ones(neurons))
        self.register_buffer("smoothing", torch.eye(layout.steps + layout.forward_steps))
        hands = graph.inputs["clock"].signal.width if "clock" in graph.inputs else 0
        phase = torch.linspace(0, hands - 1, _WARM_UP + layout.steps)[:, None, None]
        self.register_buffer("clock", torch.exp(-0.5 * (phase - torch.arange(hands)) ** 2))

    def configure(self, mean: Tensor, smooth_ms: float) -> None:
        """Before training, set each neuron's mean count per step and, unless the model is causal, the smoothing."""
        self.mean.copy_(mean)
        if smooth_ms and self.reverse_net is not None:
            time = torch.arange(len(self.smoothing)) * (self.layout.step_ms / smooth_ms)
            kernel = torch.softmax(-0.5 * (time[:, None] - time) ** 2, 1)
            self.smoothing.copy_(kernel * (kernel > 1e-8))  # Denormal tails would slow every product.

    @property
    def networks(self) -> list[Model]:
        return [self.forward_net] if self.reverse_net is None else [self.forward_net, self.reverse_net]

    def forward(self, counts: Tensor, observed: Tensor, gain: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The log expected counts and the latents, (step, trial, channel), through the main and forward windows.

        `counts` and `observed` are as `pool` gives them for the held-in neurons. `gain` masks and rescales them.
        The networks read each count's departure from its mean, so zero is the absence of evidence. In the forward
        window every input is zero, the clock's included.
        """
        evidence = torch.addcmul(counts, observed, self.mean[: self.layout.heldin], value=-1) * gain
        # Without a reverse network the model is causal: a step's counts arrive in the next, once they are complete.
        late = int(self.reverse_net is None)
        inputs = {"counts": _pad_steps(evidence, _WARM_UP + late, 0)}
        if self.clock.numel():
            inputs["clock"] = self.clock.expand(-1, counts.shape[1], -1)
        if self.reverse_net is not None:
            backwards = inputs | {"counts": inputs["counts"].flip(0)}
            inputs["future"] = self.reverse_net(backwards, record="none").outputs["memory"].flip(0)
        steps = _WARM_UP + self.layout.steps + self.layout.forward_steps
        inputs = {name: _pad_steps(values, 0, steps - len(values)) for name, values in inputs.items()}
        latents = self.forward_net(inputs, record="none").outputs["latents"][_WARM_UP:]
        latents = torch.tensordot(self.smoothing, latents, 1)
        return latents @ self.loading + (self.bias + self.mean.log()), latents

    def to_payload(self) -> dict[str, Any]:
        """What rebuilds the model around its `state_dict`, as plain data."""
        bundles = [net.bundle.to_payload() for net in self.networks]
        return {"format": FORMAT, "layout": vars(self.layout), "bundles": bundles}

    @classmethod
    def from_payload(cls, payload: dict[str, Any], backend: str = "auto") -> "RateModel":
        check_format("the rate model", payload.get("format"), FORMAT)
        forward, *reverse = map(Bundle.from_payload, payload["bundles"])
        return cls(Layout(**payload["layout"]), forward, next(iter(reverse), None), backend=backend)


def _pad_steps(values: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(values, (0, 0, 0, 0, before, after))


class Ensemble(nn.Module):
    """The mean rates of several models, as a predictor for bins of `bin_ms`. Their latents lie side by side."""

    def __init__(self, members: Sequence[RateModel], bin_ms: int) -> None:
        super().__init__()
        self.members, self.layout, self.bin_ms = nn.ModuleList(members), members[0].layout, bin_ms
        self._causal = members[0].reverse_net is None
        if self.layout.step_ms % bin_ms:
            raise SnnError(f"the model's step of {self.layout.step_ms} ms is no multiple of the bin width, {bin_ms} ms")

    @torch.no_grad()
    def forward(self, heldin: np.ndarray) -> Rates:
        layout = self.layout
        if (heldin.shape[1] * self.bin_ms, heldin.shape[2]) != (layout.window_ms, layout.heldin):
            raise SnnError(
                f"the model was fitted on {layout.window_ms} ms of {layout.heldin} held-in neurons, "
                f"but the spikes are shaped {heldin.shape} at {self.bin_ms} ms"
            )
        device, bins = next(self.parameters()).device, layout.step_ms // self.bin_ms
        rates, latents = [], []
        for start in range(0, len(heldin), BATCH_TRIALS):
            counts, observed = (part.to(device) for part in pool(heldin[start : start + BATCH_TRIALS], bins))
            logs, states = zip(*(member(counts, observed) for member in self.members), strict=True)
            rates.append(self._to_bins(torch.stack(logs).exp().mean(0), bins) / bins)
            latents.append(self._to_bins(torch.cat(states, 2), bins))
        main, joined = slice(heldin.shape[1]), np.concatenate(rates)
        ahead = joined[:, layout.steps * bins :][:, : layout.forward_ms // self.bin_ms] if layout.forward_ms else None
        return Rates(joined[:, main], ahead, np.concatenate(latents)[:, main])

    def _to_bins(self, steps: Tensor, bins: int) -> np.ndarray:
        """(step, trial, channel) to (trial, bin, channel). Interpolating looks ahead, so a causal model holds."""
        mode = "nearest" if self._causal else "linear"
        return functional.interpolate(steps.permute(1, 2, 0), len(steps) * bins, mode=mode).mT.cpu().numpy()
