"""Training one rate model through Lightning."""

from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from snn.nlb.examples import Examples
from snn.nlb.models import RateModel
from snn.training.checkpoints import checkpoint_entry
from snn.training.guard import check_and_clip

_EPOCH_UPDATES = 200  # Between checkpoints. One pass over a few dozen trials would be too short an epoch.
_WARM_UP_UPDATES = 50
_MAX_GRADIENT_NORM = 1.0


class RateModule(LightningModule):
    """Fits a model to `examples` by Poisson likelihood. It is given no evaluation trial."""

    def __init__(self, model: RateModel, examples: Examples, seed: int = 0) -> None:
        super().__init__()
        self.model, self.examples, self.settings, self.seed = model, examples, examples.settings, seed
        self.epochs = -(-self.settings.updates // _EPOCH_UPDATES)
        model.configure(examples.mean, self.settings.smooth_ms)
        self._losses: list[Tensor] = []

    def train_dataloader(self) -> DataLoader:
        draws = -(-self.settings.updates // self.epochs) * self.settings.batch_size
        trials: Any = range(len(self.examples))
        order = torch.Generator().manual_seed(self.seed)
        sampler = RandomSampler(trials, num_samples=draws, generator=order)
        return DataLoader(trials, self.settings.batch_size, sampler=sampler, generator=order)

    def configure_optimizers(self) -> Any:
        weights, constants = ([p for p in self.model.parameters() if p.ndim == rank] for rank in (2, 1))
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": constants, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(
            groups, self.settings.lr, (0.9, 0.99), weight_decay=self.settings.weight_decay, fused=True
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self._lr_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _lr_factor(self, update: int) -> float:
        """A short rise, a plateau, and a straight fall to zero over the second half."""
        return min((update + 1) / _WARM_UP_UPDATES, 1, 2 * (1 - update / self.settings.updates))

    def on_train_start(self) -> None:
        self._draws = torch.Generator(self.device).manual_seed(self.seed + 1 + self.global_rank)

    def training_step(self, trials: Tensor) -> Tensor:
        batch = self.examples.batch(trials, self._draws)
        logs, _ = self.model(batch.counts, batch.observed, batch.gain)
        surprise = (torch.addcmul(logs.exp(), batch.target, logs, value=-1) * batch.weight).sum()
        loss = surprise / (self.model.mean.sum() * len(logs) * len(trials))  # About nats per spike.
        self._losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        check_and_clip(dict(self.model.named_parameters()), self._losses[-1], _MAX_GRADIENT_NORM)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        for net in self.model.networks:
            net.constrain_()

    def on_train_epoch_end(self) -> None:
        self.log("train_loss", torch.stack(self._losses).mean(), prog_bar=True, sync_dist=True)
        self._losses.clear()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        protocol = {"settings": asdict(self.settings), "seed": self.seed, "trials": len(self.examples)}
        checkpoint["snnfuse"] = checkpoint_entry(self.model.forward_net, protocol)
        checkpoint["nlb"] = self.model.to_payload()
