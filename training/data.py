"""Lightning data modules over dataset snapshots."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningDataModule, Trainer

from snn.errors import SnnError
from snn.graph import Bundle
from snn.graph.recipe_terms import check_count
from snn.inputs import DatasetEncoder, DatasetSnapshotBinding, open_snapshot
from snn.training.batches import ArraySamples, Batches, Samples
from snn.training.convert import read_digits, write_splits
from snn.training.convert.splits import snapshot_path
from snn.training.losses import check_target

ITERATION_SCHEMA = "tools/snnsim.dataset-iteration/v1"
STAGE_SPLITS = {"fit": "train", "validate": "validation", "test": "test", "predict": "test"}


class SnapshotData(LightningDataModule):
    """Serves snapshots to a `SpikingModule`. Training samples are encoded and augmented afresh in each epoch.

    Args:
        test: What `test` and `predict` run on.
        batch_size: The samples of one update, over all processes together.
        shuffle: Whether each epoch visits the training samples in a new order.
        seed: The seed of that order.
        workers: Loader processes for training batches. With 0, the training process encodes them.
        metadata: The caller's own fields for the execution protocol.
    """

    def __init__(
        self,
        train: DatasetSnapshotBinding | ArraySamples | None = None,
        validation: DatasetSnapshotBinding | None = None,
        test: DatasetSnapshotBinding | None = None,
        *,
        batch_size: int = 32,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.bindings = {"train": train, "validation": validation, "test": test}
        self.batch_size, self.shuffle, self.seed, self.workers = batch_size, shuffle, seed, workers
        for name, least in (("batch_size", 1), ("seed", 0), ("workers", 0)):
            check_count(self, name, least)
        self.save_hyperparameters({"batch_size": batch_size, "shuffle": shuffle, "order_seed": seed})
        self.metadata = metadata
        self.samples: dict[str, Samples] = {}

    def setup(self, stage: str) -> None:
        module = cast(Any, self.trainer).lightning_module
        split = STAGE_SPLITS[stage]
        self.open(module.model.bundle, split, scored=stage != "predict")
        if stage == "fit" and self.binding("validation", module.model.bundle) is not None:
            self.open(module.model.bundle, "validation")

    def binding(self, split: str, bundle: Bundle) -> DatasetSnapshotBinding | ArraySamples | None:
        """Where a split's samples come from, if it has any."""
        return self.bindings[split]

    def open(self, bundle: Bundle, split: str, *, scored: bool = True) -> Samples:
        """Read a split once, and check it against the graph and, if it is to be `scored`, the recipe."""
        if split not in self.samples:
            binding = self.binding(split, bundle)
            if binding is None:
                raise SnnError(f"there is no {split} data; give the data module a {split} snapshot")
            self.samples[split] = binding if isinstance(binding, ArraySamples) else open_snapshot(bundle.graph, binding)
        samples = self.samples[split]
        for objective in bundle.training.objectives if scored and bundle.training else ():
            check_target(objective, bundle.graph, samples.targets, samples.steps, f"the {split} data")
        return samples

    def protocol(self, split: str) -> dict[str, Any]:
        """The execution protocol of a split. That of training includes the order of its epochs and the validation."""
        trainer = cast(Any, self.trainer)
        record = self.samples[split].protocol(trainer.lightning_module.seed, self.metadata, self.batch_size)
        if split == "train":
            record["training_iteration"] = {
                "schema": ITERATION_SCHEMA,
                "epochs": trainer.max_epochs,
                "drop_last": False,
                "order_seed": self.seed if self.shuffle else None,
                "accumulated_batches": trainer.accumulate_grad_batches,
                "validation": self.protocol("validation") if "validation" in self.samples else None,
            }
        return record

    def train_dataloader(self) -> Batches:
        order_seed = self.seed if self.shuffle else None
        return Batches(
            cast(Trainer, self.trainer), self.samples["train"], self.batch_size, True, order_seed, self.workers
        )

    def val_dataloader(self) -> Batches | list[Batches]:
        return self._in_order("validation") if "validation" in self.samples else []

    def test_dataloader(self) -> Batches:
        return self._in_order("test")

    def predict_dataloader(self) -> Batches:
        return self._in_order("test")

    def _in_order(self, split: str) -> Batches:
        return Batches(cast(Trainer, self.trainer), self.samples[split], self.batch_size, False, None, 0)


class SnapshotFolder(SnapshotData):
    """The `train.npz`, `validation.npz` and `test.npz` that `snn data` writes.

    Args:
        folder: Where they are.
        dataset: The dataset's name, for the protocol. "digits" is written to `folder` if it is not there.
        encoder: The kind of `DatasetEncoder`.
        duration_ms: The length of a presentation, where the data does not fix it.
        max_rate_hz: The rate of a feature of 1, for rate_poisson.
        batch_size: The samples of one update, over all processes together.
        target_id: The target that the labels become. Defaults to the recipe's only one.
        sample_targets: Further targets, as target id -> key of a (samples, ...) array.
        step_targets: Further targets, as target id -> key of a (time, samples, ...) array.
        mask_key: The key of a (time, samples) array of valid steps.
        label_key: The key of the labels; null if there are none.
        time_shift_ms: In training, move each sample by up to this much, either way.
        channel_dropout: In training, the chance that a channel is silent for a whole sample.
        seed: The seed of the order, the encoder and the augmentation.
        workers: Loader processes for training batches.
    """

    def __init__(
        self,
        folder: str | Path,
        dataset: str,
        encoder: str,
        duration_ms: float | None = None,
        max_rate_hz: float | None = None,
        batch_size: int = 32,
        target_id: str | None = None,
        sample_targets: dict[str, str] | None = None,
        step_targets: dict[str, str] | None = None,
        mask_key: str | None = None,
        label_key: str | None = "labels",
        time_shift_ms: float = 0.0,
        channel_dropout: float = 0.0,
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        super().__init__(batch_size=batch_size, seed=seed, workers=workers)
        self.folder, encoder = Path(folder), encoder.replace("-", "_")  # as --dataset-encoder spells it
        self._template = DatasetSnapshotBinding(
            path=snapshot_path(folder, "train"),
            input_id="",
            dataset_id=dataset,
            split="train",
            encoder=DatasetEncoder(encoder, duration_ms, max_rate_hz, seed if encoder == "rate_poisson" else 0),
            target_id=target_id,
            label_key=label_key,
            sample_targets=sample_targets or {},
            step_targets=step_targets or {},
            mask_key=mask_key,
            time_shift_ms=time_shift_ms,
            channel_dropout=channel_dropout,
            augmentation_seed=seed,
        )

    def prepare_data(self) -> None:
        if self._template.dataset_id == "digits" and not any(self.folder.glob("[!.]*")):
            write_splits(read_digits(), self.folder, overwrite=True)  # A killed run may have left hidden files.

    def setup(self, stage: str) -> None:
        if not (path := snapshot_path(self.folder, STAGE_SPLITS[stage])).is_file():
            raise SnnError(f"{path} does not exist; write it with `snn data DATASET SOURCE --out-dir {self.folder}`")
        super().setup(stage)

    def binding(self, split: str, bundle: Bundle) -> DatasetSnapshotBinding | None:
        if not (path := snapshot_path(self.folder, split)).is_file():
            return None
        fed = (name for name, declared in bundle.graph.inputs.items() if declared.signal_type != "mask")
        return with_default_target(replace(self._template, path=path, split=split, input_id=next(fed, "")), bundle)


def with_default_target(binding: DatasetSnapshotBinding, bundle: Bundle) -> DatasetSnapshotBinding:
    """Bind the labels to the one target of the recipe that nothing else supplies, unless they are bound already."""
    needed = {objective.target for objective in bundle.training.objectives} if bundle.training else set()
    missing = needed - {*binding.sample_targets, *binding.step_targets}
    unbound = binding.target_id is None and binding.label_key is not None
    return replace(binding, target_id=missing.pop()) if unbound and len(missing) == 1 else binding
