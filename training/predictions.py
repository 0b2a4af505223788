"""Writes what `predict` returns to one file."""

from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from snn.storage import write_arrays
from snn.training.run_folder import PREDICTIONS, RunFolder

PREDICTIONS_FORMAT = 1


class PredictionWriter(Callback):
    """Saves `indices` and an `output.<name>` for each output, in the order of the snapshot, from all processes."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._batches: list[tuple[Tensor, dict[str, Tensor]]] = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._batches.append(outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parts = [self._batches] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(parts, self._batches)
        self._batches = []
        if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            batches = [batch for part in parts for batch in part]
            indices, order = torch.cat([indices for indices, _ in batches]).sort()
            arrays = {}
            for name, signal in cast(Any, pl_module).graph.outputs.items():
                axis = int(signal.is_sequence)
                arrays[f"output.{name}"] = torch.cat([part[name] for _, part in batches], axis).index_select(
                    axis, order
                )
            with self.folder.writing() as draft:
                write_arrays(draft / PREDICTIONS, {"snnfuse_format": PREDICTIONS_FORMAT, "indices": indices, **arrays})
            print(f"wrote the outputs for {len(indices):,} samples to {self.folder.path / PREDICTIONS}")
