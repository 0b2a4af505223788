"""Training one rate model through Lightning."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from snn.graph.recipe import AdamW
from snn.nlb.fitting.examples import Examples
from snn.nlb.models.spiking import RateModel
from snn.training.averaging import averaged_weights
from snn.training.batches import ResumableBatches
from snn.training.checkpoints import accept_checkpoint, checkpoint_entry
from snn.training.guard import check_and_clip
from snn.training.optimizer import ParameterSet, adamw, with_schedule
from snn.training.position import position

_EPOCH_UPDATES = 200  # Between checkpoints. One pass over a few dozen trials would be too short an epoch.
_WARM_UP_UPDATES = 50
_MAX_GRADIENT_NORM = 1.0


class _TrialOrder(ResumableBatches):
    """The trials of each batch. All epochs are drawn at once, so that a resumed run can start at any batch."""

    def __init__(self, trainer: Trainer, loader: DataLoader, epochs: int) -> None:
        self._trainer = trainer
        self._epochs = [list(islice(loader, len(loader))) for _ in range(epochs)]

    def __len__(self) -> int:
        return len(self._epochs[0])

    def __iter__(self) -> Iterator[Tensor]:
        epoch, done = position(self._trainer)
        yield from self._epochs[epoch % len(self._epochs)][done:]


class RateModule(LightningModule):
    """Fits a model to `examples` by Poisson likelihood. It is given no evaluation trial."""

    def __init__(self, model: RateModel, examples: Examples, seed: int = 0) -> None:
        super().__init__()
        self.model, self.examples, self.settings, self.seed = model, examples, examples.settings, seed
        self.epochs = -(-self.settings.updates // _EPOCH_UPDATES)
        model.configure(examples.mean, self.settings.smooth_ms)
        self._losses: list[Tensor] = []
        self._resumed: dict[str, Any] | None = None
        self._protocol = {"settings": asdict(self.settings), "seed": seed, "trials": len(examples)}
        self.save_hyperparameters(self._protocol)

    def train_dataloader(self) -> _TrialOrder:
        draws = -(-self.settings.updates // self.epochs) * self.settings.batch_size
        trials: Any = range(len(self.examples))
        order = torch.Generator().manual_seed(self.seed + self.global_rank)
        sampler = RandomSampler(trials, num_samples=draws, generator=order)
        loader = DataLoader(trials, self.settings.batch_size, sampler=sampler, generator=order)
        return _TrialOrder(self.trainer, loader, self.epochs)

    def configure_optimizers(self) -> Any:
        weights, constants = ([p for p in self.model.parameters() if p.ndim == rank] for rank in (2, 1))
        settings = AdamW(lr=self.settings.lr, betas=(0.9, 0.99), weight_decay=self.settings.weight_decay)
        return with_schedule(adamw([ParameterSet(weights, constants, settings.lr)], settings), self._lr_factor)

    def _lr_factor(self, update: int) -> float:
        """A short rise, a plateau, and a straight fall to zero over the second half."""
        return min((update + 1) / _WARM_UP_UPDATES, 1, 2 * (1 - update / self.settings.updates))

    def on_train_start(self) -> None:
        self._draws = torch.Generator(self.device).manual_seed(self.seed + 1 + self.global_rank)
        if self._resumed is not None:
            self._losses = [loss.to(self.device) for loss in self._resumed["losses"]]
            # A generator's state fits only its own kind of device, and a checkpoint holds the first process's.
            if self._resumed["device"] == self.device.type and self.trainer.is_global_zero:
                self._draws.set_state(self._resumed["draws"])

    def training_step(self, trials: Tensor) -> Tensor:
        batch = self.examples.batch(trials, self._draws)
        logs, _ = self.model(batch.counts, batch.observed, batch.gain)
        surprise = (torch.addcmul(logs.exp(), batch.target, logs, value=-1) * batch.weight).sum()
        loss = surprise / (self.model.mean.sum() * len(logs) * len(trials))  # About nats per spike.
        self._losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        check_and_clip(dict(self.model.named_parameters()), self._losses[-1], _MAX_GRADIENT_NORM)

    def on_train_epoch_end(self) -> None:
        self.log("train_loss", torch.stack(self._losses).mean(), prog_bar=True, sync_dist=True)
        if self.trainer.is_last_batch:  # The losses of a stopped epoch go into its checkpoints.
            self._losses.clear()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        averaged = averaged_weights(self, "model.forward_net", checkpoint)
        checkpoint["snnfuse"] = checkpoint_entry(self.model.forward_net, self._protocol, averaged)
        checkpoint["nlb"] = self.model.to_payload()
        draws = self._draws.get_state()
        checkpoint["nlb_progress"] = {"draws": draws, "device": self._draws.device.type, "losses": list(self._losses)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        accept_checkpoint(self.trainer, checkpoint, self.model.forward_net.bundle, self._protocol)
        self._resumed = checkpoint.get("nlb_progress")
