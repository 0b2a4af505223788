"""The LightningModule that trains a bundle by its recipe."""

import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import Metric
from torchmetrics.classification import MulticlassConfusionMatrix

from snn.errors import SnnError
from snn.graph import Bundle, load_bundle
from snn.graph.recipe import TrainSpec
from snn.graph.recipe_checks import trained_parameters
from snn.model import Model, Run
from snn.storage import read_checkpoint
from snn.training.averaging import averaged_weights
from snn.training.batches import Share
from snn.training.checkpoints import accept_checkpoint, checkpoint_entry
from snn.training.data import STAGE_SPLITS, SnapshotData
from snn.training.guard import check_and_clip
from snn.training.metrics import SampleMeans, activity_problems
from snn.training.optimizer import build_optimizer, seek_schedule, with_schedule
from snn.training.private import QuickHooksModule, batches_per_epoch
from snn.training.pruning import check_pruning_callbacks, check_pruning_of_checkpoint
from snn.training.scoring import Scorer
from snn.units import ms

_LARGEST_CONFUSION = 100  # classes


class SpikingModule(QuickHooksModule):
    """A bundle's network, with its recipe as the loss and the optimiser. Its data come from a `SnapshotData`.

    Each epoch logs `train_`, `val_` or `test_` `loss`, `accuracy` (given a cross-entropy) and `rate_hz/<population>`.

    Args:
        bundle: A bundle with a training recipe, or its folder.
        seed: Draws the initial weights and the membrane noise.
    """

    def __init__(
        self, bundle: Bundle | str | Path, seed: int = 0, backend: str = "auto", memory_budget: int | None = None
    ) -> None:
        super().__init__()
        bundle = bundle if isinstance(bundle, Bundle) else load_bundle(bundle)
        if bundle.training is None:
            raise SnnError(f"bundle {bundle.graph.name!r} has no recipe; use snn.compile(net, training=TrainSpec(...))")
        self.recipe: TrainSpec = bundle.training
        self.graph, self.seed = bundle.graph, seed
        self.model = Model(bundle, seed=seed, backend=backend, memory_budget=memory_budget)
        trained = trained_parameters(self.recipe, self.graph)
        for name in self.graph.parameters:
            self.model.parameter(name).requires_grad_(name in trained)
        self._trained = [name for name in self.graph.parameters if name in trained]
        self.scorer = Scorer(self.graph, self.recipe)
        self.means = nn.ModuleDict({f"{stage}_": SampleMeans(self.scorer.names) for stage in ("train", "val", "test")})
        classifiers = self.scorer.classifiers
        classes = self.graph.outputs[classifiers[0].prediction].width if classifiers else math.inf
        small = classes <= _LARGEST_CONFUSION
        self.confusion = MulticlassConfusionMatrix(int(classes), validate_args=False) if small else None

        self.gradients: dict[str, Tensor] = {}
        """Those of the latest epoch's last update, before clipping."""
        self.problems: dict[tuple[str, str], str] = {}
        self._confusion_matrix: list[list[int]] | None = None
        self._pending: list[tuple[Tensor, Tensor]] = []  # the batches whose update is still to be made
        self._resumed_sums: Tensor | None = None
        settings = {"network": self.graph.name, "seed": seed, "backend": backend, "memory_budget": memory_budget}
        # Only plain data goes to the loggers and into checkpoints, so that loading one needs no import.
        self.save_hyperparameters(settings | {"recipe": self.recipe.to_json()})

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **options: Any) -> Self:  # type: ignore[override]
        """The network that a checkpoint holds, on the CPU and in evaluation mode.

        `options` are `backend` and `memory_budget`.
        """
        saved = read_checkpoint(checkpoint_path)["snnfuse"]
        module = cls(Bundle.from_payload(saved["bundle"]), saved["protocol"]["seeds"]["execution"], **options)
        module.model.load_weights(saved["weights"])
        return module.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Run:
        return self.model(*args, **kwargs)

    def setup(self, stage: str) -> None:
        if not isinstance(cast(Any, self.trainer).datamodule, SnapshotData):
            raise SnnError("a SpikingModule takes its data from a SnapshotData; pass one as datamodule=")
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise SnnError(f"precision {self.trainer.precision} would round voltages; use bf16-mixed or 16-mixed")
        for term in (*self.recipe.objectives, *self.recipe.regularizers) if stage != "predict" else ():
            term.check_registered()
        check_pruning_callbacks(self.trainer)
        self._protocol = cast(Any, self.trainer).datamodule.protocol(STAGE_SPLITS[stage])
        self._confusion_matrix, self._pending, self._resumed_sums = None, [], None
        for metric in self.modules():  # an earlier stage may have left part of an epoch, or inference-mode tensors
            if isinstance(metric, Metric):
                metric.reset()

    def on_fit_start(self) -> None:
        # Noted now: Lightning moves the module back to the CPU before the results are written.
        self._placement = {"backend": self.model.backend, "device": str(self.device)}

    on_validation_start = on_test_start = on_fit_start

    def on_train_start(self) -> None:
        self.model.train()  # Lightning leaves the mode as it finds it, and dropout must not stay off unnoticed.
        self._updated: dict[str, nn.Parameter] = {}
        for name in self._trained:
            self._updated |= self.model.stored_parameters(name)
        if self._resumed_sums is not None:
            self._means("train_").restore(self._resumed_sums, self.trainer.is_global_zero)
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, LambdaLR) and config.scheduler.last_epoch == 0 < self.global_step:
                seek_schedule(config.scheduler, self.global_step)

    def training_step(self, share: Share, index: int) -> Tensor:
        with self._annealed(training=True):
            loss, totals, _ = self.scorer(self.model, share, self._seed(self.current_epoch, index))
        self._pending.append((loss.detach(), totals))
        return loss if share.weight == 1 else loss * share.weight

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # A process has one device, and handing over to autograd's thread for it can cost more than a small pass.
        with torch.autograd.set_multithreading_enabled(False):
            super().backward(loss, *args, **kwargs)

    def validation_step(self, share: Share, index: int) -> None:
        self._evaluate(share, "val_", index)

    def test_step(self, share: Share, index: int) -> None:
        self._evaluate(share, "test_", index)

    def predict_step(self, share: Share, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The samples' indices in the snapshot, and every output."""
        with self._annealed(training=False):
            outputs = self.model(share.batch.inputs, record="none", seed=self._seed(-1, index)).outputs
        axes = {name: int(signal.is_sequence) for name, signal in self.graph.outputs.items()}
        own = {name: value.narrow(axes[name], 0, share.samples).cpu() for name, value in outputs.items()}
        return share.batch.indices[: share.samples], own

    def _means(self, stage: str) -> SampleMeans:
        return cast(SampleMeans, self.means[stage])

    def _evaluate(self, share: Share, stage: str, index: int) -> None:
        with self._annealed(training=False):
            _, totals, predicted = self.scorer(self.model, share, self._seed(-1, index))
        self._means(stage).update(totals)
        if self.confusion is not None and predicted is not None and predicted.dim() == 1:
            labels = share.batch.targets[self.scorer.classifiers[0].target]
            self.confusion.update(predicted[: share.samples], labels[: share.samples])

    def _seed(self, epoch: int, index: int) -> int:
        """For a batch's noise and dropout. It depends on no earlier draw, so a resumed run has the same."""
        return zlib.crc32(f"{self.seed} {epoch} {index} {self.global_rank}".encode())

    @contextmanager
    def _annealed(self, *, training: bool) -> Iterator[None]:
        """Only training smooths delays, so that every score is that of the network which a checkpoint holds."""
        model, recipe, values = self.model, self.recipe, {}
        if training:
            terms = {"delay_smoothing": recipe.delay_smoothing, "slope_factor": recipe.slope_annealing}
            values = {name: term.at(self.global_step, self._updates_per_epoch) for name, term in terms.items() if term}
        elif self.graph.learned_delays:
            values = {"delay_smoothing": 0 * ms}
        own = {name: getattr(model, name) for name in values}
        try:
            for name, value in values.items():
                setattr(model, name, value)
            yield
        finally:
            for name, value in own.items():
                setattr(model, name, value)

    def on_train_epoch_end(self) -> None:
        means = self._log_epoch("train_")
        rates = {name: means[f"rate_hz/{name}"] for name in self.scorer.spiking if means}
        for key, message in activity_problems(self.graph, rates).items():
            if key not in self.problems:
                self.problems[key] = f"epoch {self.current_epoch}: {message}"
                if self.trainer.is_global_zero:
                    warnings.warn(self.problems[key], stacklevel=1)

    def on_validation_epoch_end(self) -> None:
        self._log_epoch("val_")

    def on_test_epoch_end(self) -> None:
        self._log_epoch("test_")

    def _log_epoch(self, stage: str) -> dict[str, float]:
        metric = self._means(stage)
        means = metric.compute() if metric.update_called else {}
        if stage != "train_" or self.trainer.is_last_batch:  # the sums of a stopped epoch go into its checkpoints
            metric.reset()
        for name, value in means.items():
            shown = stage + name in ("train_loss", "val_loss", "val_accuracy")
            self.log(stage + name, value, prog_bar=shown, sync_dist=True, reduce_fx="max")  # equal on all processes
        if self.confusion is not None and self.confusion.update_called:
            self._confusion_matrix = self.confusion.compute().tolist()
            self.confusion.reset()
        return means

    def configure_optimizers(self) -> Any:
        recipe, trainer = self.recipe, self.trainer
        # With float16 loss scaling, a fused optimiser would show its gradients to the clipping still scaled.
        optimizer = build_optimizer(self.model, recipe.optimizer, recipe.parameter_groups, fused=not self._scaled)
        if recipe.schedule or recipe.delay_smoothing:
            self._updates_per_epoch = max(1, math.ceil(batches_per_epoch(trainer) / trainer.accumulate_grad_batches))
        if (schedule := recipe.schedule) is None:
            return optimizer
        return with_schedule(optimizer, lambda update: schedule.factor(update, self._updates_per_epoch))

    @property
    def _scaled(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = self._updated
        if self.trainer.is_last_batch or self.global_step + 1 == self.trainer.max_steps:
            self.gradients = {name: p.grad.clone() for name, p in parameters.items() if p.grad is not None}
        loss = sum((later for later, _ in self._pending[1:]), self._pending[0][0])
        check_and_clip(parameters, loss, self.recipe.gradient_clip, overflow_is_skipped=self._scaled)
        # A batch counts once its update is made, because a resumed run repeats those that were still accumulating.
        for _, totals in self._pending:
            self._means("train_").update(totals)
        self._pending.clear()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:  # the optimiser's own method spends 0.1 ms on profiling hooks
            for parameter in group["params"]:
                parameter.grad = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["snnfuse"] = checkpoint_entry(
            self.model, self._protocol, averaged_weights(self, "model", checkpoint)
        )
        if (means := self._means("train_")).update_called:
            checkpoint["epoch_sums"] = self.trainer.strategy.reduce(means.sums.clone(), reduce_op="sum")
        checkpoint["activity_problems"], checkpoint["confusion_matrix"] = self.problems, self._confusion_matrix

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        accept_checkpoint(self.trainer, checkpoint, self.model.bundle, self._protocol)
        check_pruning_of_checkpoint(self, checkpoint)
        if self.trainer.state.fn == "fit":
            self._resumed_sums = checkpoint.get("epoch_sums")
            self._confusion_matrix = checkpoint.get("confusion_matrix")
        self.problems = dict(checkpoint.get("activity_problems", {}))

    def summary(self) -> dict[str, Any]:
        """What the run's JSON files say besides the metrics."""
        return {
            **self._placement,
            "processes": self.trainer.world_size,
            "graph_digest": self.graph.digest,
            "warnings": list(self.problems.values()),
            **({"confusion_matrix": self._confusion_matrix} if self._confusion_matrix else {}),
            "execution_protocol": self._protocol,
        }
