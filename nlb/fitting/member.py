"""Training one rate model.

The loop is plain PyTorch. An update takes a few milliseconds and a member a few seconds, so Lightning's work at each
step, and its import in each process, would be a large share of a fit.
"""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from snn import __version__
from snn.errors import SnnError
from snn.graph.recipe import AdamW
from snn.nlb.fitting.examples import DrawnExamples, Examples, TrainingSet
from snn.nlb.fitting.templates import MAX_STEPS
from snn.nlb.models.networks import forward_network, reverse_network
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import FORMAT, RateModel
from snn.training.guard import Guard
from snn.training.optimizer import ParameterSet, adamw

LOGGED_UPDATES = 100
"""A member's checkpoint has, under "losses", the mean loss of each run of this many updates."""

_WARM_UP_UPDATES = 20
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Member:
    """All that decides what one network of an ensemble learns."""

    data: TrainingSet
    settings: Settings
    seed: int
    templates: bool = False

    def __post_init__(self) -> None:
        if self.templates and len(self.data.counts) > MAX_STEPS:
            raise SnnError(
                f"a trial has {len(self.data.counts)} steps, and templates allow {MAX_STEPS}; "
                "raise step_ms, or set template_members to 0"
            )

    @property
    def protocol(self) -> dict[str, Any]:
        """The member as plain data. The size of its ensemble is left out, since it changes nothing."""
        settings = {name: value for name, value in asdict(self.settings).items() if not name.endswith("members")}
        return {"settings": settings, "seed": self.seed, "templates": self.templates, "data": self.data.digest}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((__version__, FORMAT, self.protocol)).encode()).hexdigest()


def plan_ensemble(data: TrainingSet, settings: Settings, seed: int) -> list[Member]:
    """The members that `settings` asks for, those of the recorded trials first."""
    count = settings.members + settings.template_members
    seeds = (np.random.SeedSequence([seed % 2**64, index]).generate_state(1)[0] for index in range(count))
    return [Member(data, settings, int(own), index >= settings.members) for index, own in enumerate(seeds)]


@torch.enable_grad()
def train_member(member: Member, device: torch.device, backend: str) -> dict[str, Any]:
    """Fit a model by Poisson likelihood, and return its checkpoint."""
    layout, draws = member.data.layout, torch.Generator(device).manual_seed(member.seed + 1)
    examples = (DrawnExamples if member.templates else Examples)(member.data, member.settings, draws)
    settings = examples.settings
    reverse = None if settings.causal else reverse_network(layout.step_ms, settings)
    forward = forward_network(layout.step_ms, settings)
    model = RateModel(layout, forward, reverse, member.seed, backend, settings.smooth_ms).to(device)
    model.mean.copy_(examples.mean)

    weights, constants = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    adam = AdamW(lr=settings.lr, betas=(0.9, 0.99), weight_decay=settings.weight_decay)
    optimizer = adamw([ParameterSet(weights, constants, settings.lr)], adam)
    # A short rise, a plateau, and a straight fall to zero over the second half.
    schedule = LambdaLR(optimizer, lambda done: min((done + 1) / _WARM_UP_UPDATES, 1, 2 - 2 * done / settings.updates))
    guard, losses = Guard(dict(model.named_parameters()), _MAX_GRADIENT_NORM), []
    spikes_per_step = float(examples.mean.sum()) * settings.batch_size
    for trials in _batches(len(examples), settings, draws):
        batch = examples.batch(trials)
        logs, _ = model(*batch[:4])
        # The loss is about nats per spike. Its gradient is written out, which saves autograd several passes.
        with torch.no_grad():
            rates, weight = logs.exp(), batch.weight / (spikes_per_step * len(logs))
            losses.append(torch.addcmul(rates, batch.target, logs, value=-1).mul_(weight).sum())
        logs.backward(rates.sub_(batch.target).mul_(weight))
        guard(losses[-1], optimizer)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    guard.check()
    logged = [float(part.mean()) for part in torch.stack(losses).split(LOGGED_UPDATES)]
    return model.cpu().to_checkpoint(member.protocol) | {"losses": logged}


def _batches(trials: int, settings: Settings, draws: torch.Generator) -> torch.Tensor:
    """The trials of each update. No trial comes again before all have had their turn."""
    total = settings.updates * settings.batch_size
    order = torch.rand(-(-total // trials), trials, generator=draws, device=draws.device).argsort(1)
    return order.flatten()[:total].view(settings.updates, -1)
