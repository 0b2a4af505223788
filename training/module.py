"""The LightningModule that trains a bundle by its recipe."""

import math
import warnings
import zlib
from pathlib import Path
from typing import Any, Literal, Self, cast

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import Metric
from torchmetrics.classification import MulticlassConfusionMatrix

from snn.errors import SnnError
from snn.graph import Bundle, load_bundle
from snn.graph.recipe import TrainSpec
from snn.graph.recipe_checks import trained_parameters
from snn.model import Model, Run
from snn.model.buffers import buffers_kept
from snn.settings import flag
from snn.storage import protocol_facts, provenance, read_checkpoint
from snn.training.annealing import annealed, unsmoothed
from snn.training.averaging import averaged_weights
from snn.training.batches import Share
from snn.training.checkpoints import accept_checkpoint, checkpoint_entry, share_weights
from snn.training.data import STAGE_SPLITS, SnapshotData
from snn.training.loader_place import LoaderPlace
from snn.training.loaders import LoaderReader
from snn.training.metrics import SampleMeans, activity_problems
from snn.training.optimization import Optimization, OptimizerFactory, SchedulerFactory
from snn.training.position import validates
from snn.training.pruning import check_pruning_callbacks, check_pruning_of_checkpoint
from snn.training.scoring import Scorer
from snn.training.updates import UpdatingModule

_LARGEST_CONFUSION = 100  # classes


class SpikingModule(UpdatingModule):
    """A bundle's network, with its recipe as the loss and the optimiser.

    Its data come from a `SnapshotData`, or from any `DataLoader` of `(inputs, targets)`, as tensors or as mappings by
    name. Each epoch logs `train_`, `val_` or `test_` `loss`, `accuracy` (given labels) and `rate_hz/<population>`.

    Args:
        bundle: A bundle with a training recipe, or its folder.
        seed: Draws the initial weights, the membrane noise and dropout.
        batch_first: Whether a loader's sequences are (batch, time, ...) instead of (time, batch, ...).
        optimizer: Makes a `torch.optim` optimiser from parameter groups, in place of the recipe's.
        scheduler: Makes a scheduler from the optimiser, in place of the recipe's schedule.
        scheduler_interval: When it steps. Defaults to "step" for `OneCycleLR` and `CyclicLR`, and else to "epoch".
        capture: Repeat each whole update from a capture, which on a GPU is a CUDA graph, where shapes allow.
            By default only the CPU does.
    """

    def __init__(
        self,
        bundle: Bundle | str | Path,
        seed: int = 0,
        backend: str = "auto",
        memory_budget: int | None = None,
        *,
        batch_first: bool = False,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        capture: bool | None = None,
    ) -> None:
        super().__init__(capture)
        self.optimization = Optimization(optimizer, scheduler, scheduler_interval)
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
        self._reader = LoaderReader(self.graph, self.recipe, flag(batch_first, "SpikingModule: batch_first"))
        self.means = nn.ModuleDict({f"{stage}_": SampleMeans(self.scorer.names) for stage in ("train", "val", "test")})
        classifiers = self.scorer.classifiers
        classes = self.graph.outputs[classifiers[0].prediction].width if classifiers else math.inf
        small = classes <= _LARGEST_CONFUSION
        self.confusion = MulticlassConfusionMatrix(int(classes), validate_args=False) if small else None

        self.problems: dict[tuple[str, str], str] = {}
        self._confusion_matrix: list[list[int]] | None = None
        self._resumed: dict[str, Any] = {}  # those entries of a checkpoint that are needed once training starts
        self._place: LoaderPlace | None = None
        settings = {"network": self.graph.name, "seed": seed, "backend": backend, "memory_budget": memory_budget}
        # Only plain data goes to the loggers and into checkpoints, so that loading one needs no import.
        self.save_hyperparameters(settings | {"recipe": self.recipe.to_json()})

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **options: Any) -> Self:  # type: ignore[override]
        """The network that a checkpoint holds, on the CPU and in evaluation mode.

        `options` are the keywords of this class, but for the seed.
        """
        saved = read_checkpoint(checkpoint_path)["snnfuse"]
        options.setdefault("batch_first", saved["protocol"].get("batch_first", False))
        module = cls(Bundle.from_payload(saved["bundle"]), saved["protocol"]["seeds"]["execution"], **options)
        module.model.load_weights(saved["weights"])
        return module.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Run:
        return self.model(*args, **kwargs)

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise SnnError(f"precision {self.trainer.precision} would round voltages; use bf16-mixed or 16-mixed")
        for term in (*self.recipe.objectives, *self.recipe.regularizers) if stage != "predict" else ():
            term.check_registered()
        check_pruning_callbacks(self.trainer)
        data = cast(Any, self.trainer).datamodule
        is_ours = isinstance(data, SnapshotData)
        self._protocol = data.protocol(STAGE_SPLITS[stage]) if is_ours else self._reader.protocol(self.seed)
        self._confusion_matrix, self._resumed = None, {}
        super().setup(stage)
        if stage == "fit":
            self.train()  # Lightning leaves the mode as it finds it, and dropout must not stay off unnoticed.
            self._place = None
        for metric in self.modules():  # an earlier stage may have left part of an epoch, or inference-mode tensors
            if isinstance(metric, Metric):
                metric.reset()

    def on_fit_start(self) -> None:
        # Noted now: Lightning moves the module back to the CPU before the results are written.
        self._placement = {"backend": self.model.backend, "device": str(self.device)}

    on_test_start = on_fit_start

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self.on_fit_start()

    def on_train_start(self) -> None:
        with buffers_kept(self.model):
            updated = {key: x for name in self._trained for key, x in self.model.stored_parameters(name).items()}
        self._start_updates(updated, self.recipe.gradient_clip, self._means("train_").add)
        if "epoch_sums" in self._resumed:
            self._means("train_").restore(self._resumed["epoch_sums"], self.trainer.is_global_zero)
        self.optimization.seek(self.trainer)
        self._place = LoaderPlace.of(self.trainer, self._resumed.get("loader_place"))

    def __getstate__(self) -> dict[str, Any]:
        """What belongs to a run in progress stays out of a copy or a pickle."""
        return super().__getstate__() | {"_place": None}

    def on_train_epoch_start(self) -> None:
        if self._place is not None:
            self._place.note_epoch_start()

    def training_step(self, batch: Any, index: int) -> Tensor:
        share, seed = self._share(batch), self._seed(self.current_epoch, index)
        with annealed(self.model, self.recipe, self.global_step, self.optimization.updates_per_epoch):
            loss = self._update(share, index, lambda: self.scorer(self.model, share, seed))
        return loss if share.weight == 1 else loss * share.weight

    def validation_step(self, batch: Any, index: int, dataloader_idx: int | None = None) -> None:
        self._evaluate(batch, "val_", index, dataloader_idx)

    def test_step(self, batch: Any, index: int, dataloader_idx: int | None = None) -> None:
        self._evaluate(batch, "test_", index, dataloader_idx)

    def predict_step(self, batch: Any, index: int, dataloader_idx: int | None = None) -> Any:
        """Every output, by name, with time first. For a snapshot, a pair of the samples' indices in it and those."""
        share = self._share(batch, scored=False)
        with unsmoothed(self.model):
            outputs = self.model(share.batch.inputs, record="none", seed=self._seed(-1, index)).outputs
        axes = {name: int(signal.is_sequence) for name, signal in self.graph.outputs.items()}
        own = {name: value.narrow(axes[name], 0, share.samples).cpu() for name, value in outputs.items()}
        return (share.batch.indices[: share.samples], own) if isinstance(batch, Share) else own

    def _share(self, batch: Any, *, scored: bool = True) -> Share:
        if isinstance(batch, Share):
            return batch
        return self._reader.share(batch, next(self.model.parameters()).dtype, scored=scored)

    def _means(self, stage: str) -> SampleMeans:
        return cast(SampleMeans, self.means[stage])

    def _evaluate(self, batch: Any, stage: str, index: int, dataloader_idx: int | None) -> None:
        if dataloader_idx is not None:
            raise SnnError("a SpikingModule scores one loader at a time; join them, or call validate or test for each")
        share = self._share(batch)
        with unsmoothed(self.model):
            _, totals, predicted = self.scorer(self.model, share, self._seed(-1, index))
        self._means(stage).add(totals)
        if self.confusion is not None and predicted is not None and predicted.dim() == 1:
            labels = share.batch.targets[self.scorer.classifiers[0].target]
            self.confusion.update(predicted[: share.samples], labels[: share.samples])

    def _seed(self, epoch: int, index: int) -> int:
        """For a batch's noise and dropout. It depends on no earlier draw, so a resumed run has the same."""
        return zlib.crc32(f"{self.seed} {epoch} {index} {self.global_rank}".encode())

    def on_train_epoch_end(self) -> None:
        self._check_updates()
        means = self._log_epoch("train_")
        if self.trainer.is_last_batch and not validates(self.trainer):
            self.optimization.follow(means)
        rates = {name: means[f"rate_hz/{name}"] for name in self.scorer.spiking if means}
        for key, message in activity_problems(self.graph, rates).items():
            if key not in self.problems:
                self.problems[key] = f"epoch {self.current_epoch}: {message}"
                if self.trainer.is_global_zero:
                    warnings.warn(self.problems[key], stacklevel=1)

    def on_validation_epoch_end(self) -> None:
        means = self._log_epoch("val_")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and self.trainer.is_last_batch:
            self.optimization.follow(means)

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
        # With float16 loss scaling, a fused optimiser would show its gradients to the clipping still scaled.
        with buffers_kept(self.model):
            configured = self.optimization.configure(self.trainer, self.model, self.recipe, fused=not self._scaled)
        if self._resumed:
            self.optimization.check_resumable(self._resumed["optimization"])
        return configured

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        # Lightning would step this kind after the epoch's checkpoint, and a resumed run would miss that step.
        if not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_updates()
        with buffers_kept(self.model):  # Otherwise a run with a quantiser would depend on how often it is saved.
            averaged = averaged_weights(self, "model", checkpoint)
            checkpoint["snnfuse"] = checkpoint_entry(self.model, self._protocol, averaged)
        share_weights(checkpoint, "model")
        if (means := self._means("train_")).update_called:
            checkpoint["epoch_sums"] = self.trainer.strategy.reduce(means.sums.clone(), reduce_op="sum")
        if self._place is not None:
            checkpoint["loader_place"] = self._place.state_dict()
        self.optimization.add_to(checkpoint)
        checkpoint["activity_problems"], checkpoint["confusion_matrix"] = self.problems, self._confusion_matrix

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        accept_checkpoint(self.trainer, checkpoint, self.model.bundle, self._protocol)
        check_pruning_of_checkpoint(self, checkpoint)
        if self.trainer.state.fn == "fit":
            self._resumed = {name: checkpoint[name] for name in ("epoch_sums", "loader_place") if name in checkpoint}
            self._resumed["optimization"] = checkpoint.get("optimization", {})
            self._confusion_matrix = checkpoint.get("confusion_matrix")
        self.problems = dict(checkpoint.get("activity_problems", {}))

    def summary(self) -> dict[str, Any]:
        """What the run's JSON files say besides the metrics."""
        facts = protocol_facts(self._protocol)
        if validation := self._protocol.get("training_iteration", {}).get("validation"):
            facts["data"]["validation"] = validation["dataset_binding"]["source"]
        return {
            **self._placement,
            "processes": self.trainer.world_size,
            "graph_digest": self.graph.digest,
            "warnings": list(self.problems.values()),
            **({"confusion_matrix": self._confusion_matrix} if self._confusion_matrix else {}),
            "execution_protocol": self._protocol,
            "provenance": provenance(**facts),
        }
