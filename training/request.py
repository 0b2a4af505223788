"""`train`: an `ExecutionSpec` in, a trained model out."""

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from torch import Tensor

from snn.errors import SnnError
from snn.execution.sources import load_network
from snn.execution.spec import ExecutionSpec
from snn.graph import Bundle
from snn.graph.recipe_terms import check_count
from snn.inputs import DatasetSnapshotBinding, resolve_target_array_bindings
from snn.inputs.resolve import check_dense_size
from snn.inputs.streams import whole_tensor
from snn.inputs.targets import Target
from snn.model import Model
from snn.storage import read_checkpoint, read_json
from snn.training.batches import ArraySamples
from snn.training.data import SnapshotData, with_default_target
from snn.training.losses import is_per_step
from snn.training.module import SpikingModule
from snn.training.optimization import OptimizerFactory, SchedulerFactory
from snn.training.run_folder import BEST, LAST
from snn.training.trainer import Trainer, device_options

_ALL_SAMPLES = 2**62


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """What `ExecutionSpec.options` and the keywords of `train` may hold.

    Args:
        out_dir: The folder for checkpoints and logs. Without one, nothing stays on disk.
        epochs: The total, earlier epochs of a resumed run included. Defaults to the recipe's.
        updates: In place of `epochs` and `batch_size`: this many updates, each on all the samples.
        batch_size: The samples of one update, over all processes together. Defaults to 32.
        initial_weights: A checkpoint whose weights start a new run.
        optimizer: With `scheduler`, `scheduler_interval` and `capture`, as for `SpikingModule`.
        trainer: Further keywords for Lightning's Trainer, such as `devices` and `precision`.
    """

    out_dir: str | Path | None = None
    overwrite: bool = False
    epochs: int | None = None
    updates: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    workers: int = 0
    monitor: str | None = None
    patience: int | None = None
    initial_weights: str | Path | None = None
    optimizer: OptimizerFactory | None = None
    scheduler: SchedulerFactory | None = None
    scheduler_interval: Literal["step", "epoch"] | None = None
    capture: bool | None = None
    tensorboard: bool = True
    progress: bool = True
    trainer: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("epochs", "updates", "batch_size", "patience"):
            if getattr(self, name) is not None:
                check_count(self, name)
        if self.updates and (self.epochs or self.batch_size):
            raise SnnError("updates trains on all the samples at once; give it, or epochs and batch_size, not both")


@dataclass(frozen=True)
class TrainResult:
    """What a run ends with. Tensors are by parameter id, on the CPU."""

    model: Model
    """In evaluation mode, with the last update's weights or, under weight averaging, their average."""
    parameters: dict[str, Tensor]
    best_parameters: dict[str, Tensor]
    """Those that had the best score."""
    gradients: dict[str, Tensor]
    """The last update's, before clipping."""
    history: list[dict[str, float]]
    """The rows of `metrics.csv`."""
    metrics: dict[str, Any]
    """The content of `metrics.json`."""
    last_checkpoint: Path | None
    best_checkpoint: Path | None


def train(spec: ExecutionSpec, **options: Any) -> TrainResult:
    """Train `spec.bundle` by its recipe, or resume `spec.checkpoint`. `options` add to `spec.options`."""
    if not isinstance(spec, ExecutionSpec):
        raise SnnError(f"train: expected an snn.ExecutionSpec(bundle=..., ...), got {type(spec).__name__}")
    options = {**spec.options, **options}
    known = [option.name for option in fields(TrainOptions)]
    if unknown := sorted(options.keys() - set(known)):
        raise SnnError(f"train has no options {unknown}; it has {known}")
    settings = TrainOptions(**options)
    if unused := [name for name in ("runtime_state", "interventions") if getattr(spec, name)]:
        raise SnnError(f"train takes no {unused[0]}: every presentation starts from rest and runs the graph as it is")
    if settings.initial_weights is not None and spec.checkpoint is not None:
        raise SnnError("give a checkpoint to resume, or initial weights for a new run, not both")

    own = {name: getattr(settings, name) for name in ("optimizer", "scheduler", "scheduler_interval", "capture")}
    module = SpikingModule(_bundle(spec), spec.seed, spec.backend, **own)
    if settings.initial_weights is not None:
        module.model.load_weights(read_checkpoint(settings.initial_weights)["snnfuse"]["weights"])
    bundle = module.model.bundle
    data = SnapshotData(
        _training_data(spec, bundle),
        spec.validation_binding and with_default_target(spec.validation_binding, bundle),
        batch_size=_ALL_SAMPLES if settings.updates else settings.batch_size or 32,
        shuffle=settings.shuffle and not settings.updates,
        seed=spec.seed,
        workers=settings.workers,
        metadata=spec.protocol,
    )
    kept = settings.out_dir is not None
    with TemporaryDirectory() if settings.out_dir is None else nullcontext(settings.out_dir) as folder:
        trainer = Trainer(
            folder,
            monitor=settings.monitor,
            patience=settings.patience,
            overwrite=settings.overwrite,
            tensorboard=settings.tensorboard and kept,
            max_epochs=settings.updates or settings.epochs,
            enable_progress_bar=settings.progress,
            **{**device_options(spec.device, spec.backend), **settings.trainer},
        )
        if settings.initial_weights is not None:
            trainer.checkpoints.files.sources.append(settings.initial_weights)
        trainer.fit(module, datamodule=data, ckpt_path=spec.checkpoint)
        # Other processes of a DDP run must wait for the first one's files, and read them where it put them.
        trainer.strategy.barrier()
        result = _result(trainer, module, Path(trainer.strategy.broadcast(folder)), kept)
        trainer.strategy.barrier()
    return result


def _result(trainer: Trainer, module: SpikingModule, folder: Path, kept: bool) -> TrainResult:
    """Collect the result of a run whose files are in `folder`, which outlasts the call only if it is `kept`."""
    saved = trainer.checkpoints.leaves_files(trainer)
    metrics = read_json(folder / "metrics.json") if saved else trainer.checkpoints.metrics(trainer)
    last = folder / LAST if saved else None
    best = folder / BEST if saved and metrics["best"] and (folder / BEST).exists() else None
    if last is not None and (stored := read_checkpoint(last)["snnfuse"]).get("averaged"):
        module.model.load_weights(stored["weights"])  # Lightning loads the average only if there was more to train.
    weights = module.model.weights()
    return TrainResult(
        model=module.model.eval(),
        parameters=weights,
        best_parameters=weights if best is None else read_checkpoint(best)["snnfuse"]["weights"],
        gradients={name: gradient.cpu() for name, gradient in module.gradients.items()},
        history=trainer.checkpoints.history.rows,
        metrics=metrics,
        last_checkpoint=last if kept else None,
        best_checkpoint=best if kept else None,
    )


def _bundle(spec: ExecutionSpec) -> Bundle:
    if spec.bundle is None and spec.checkpoint is None:
        raise SnnError("train needs a bundle, or a checkpoint to resume")
    # Given both, the trainer compares them, and names the field that differs.
    bundle = load_network(spec.bundle, spec.checkpoint if spec.bundle is None else None).bundle
    return bundle if spec.training is None else replace(bundle, training=spec.training.resolve(bundle.graph))


def _training_data(spec: ExecutionSpec, bundle: Bundle) -> DatasetSnapshotBinding | ArraySamples:
    spec.check_routes()
    if spec.dataset_binding is not None:
        if spec.targets or spec.target_bindings:
            raise SnnError("a snapshot holds its own targets; name them with target_id, sample_targets or step_targets")
        return with_default_target(spec.dataset_binding, bundle)
    assert bundle.training is not None
    values, protocol = spec.bind_inputs(bundle.graph)
    for name, value in values.items():
        if not isinstance(value, Tensor):
            check_dense_size(name, value.shape)
    inputs = {name: whole_tensor(value, "cpu") for name, value in values.items()}
    for name in protocol["masks"]:
        if not inputs[name].any(0).all():
            raise SnnError(f"mask {name!r} leaves sample {int(inputs[name].any(0).byte().argmin())} with no valid step")
    axes = tuple(next(iter(inputs.values())).shape[:2])
    tensors, protocol["targets"] = resolve_target_array_bindings(
        bundle.training, bindings=spec.target_bindings, targets=spec.targets, sample_count=axes[1]
    )
    targets = {}
    for objective in bundle.training.objectives:
        tensor = tensors[objective.target]
        per_step = is_per_step(objective, bundle.graph, tensor.shape, axes[1])
        targets[objective.target] = Target(objective.target, tensor.numpy(), int(per_step))
    arrays = {**inputs, **tensors}
    for row in (*protocol["inputs"], *protocol["targets"]):  # so that a resumed run can tell changed data
        content = arrays[row.get("input_id") or row["target_id"]].detach().contiguous().numpy()
        row["content_digest"] = "sha256:" + hashlib.sha256(content.data).hexdigest()
    return ArraySamples(inputs, targets, protocol)
