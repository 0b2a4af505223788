"""Training weights that PyTorch's `prune`, `parametrize` or `weight_norm` computes from other tensors."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelPruning

from snn.errors import SnnError
from snn.model.draw_marks import is_mark
from snn.training.private import has_parameters_to_prune, prunes_at_epoch_end


def check_pruning_callbacks(trainer: Any) -> None:
    """Refuse a `ModelPruning` that would prune nothing, or prune between a validation and the saving of its weights."""
    for callback in _pruning_callbacks(trainer):
        if not has_parameters_to_prune(callback):
            raise SnnError(
                "ModelPruning finds no parameter by itself; name them, as in "
                'parameters_to_prune=[(module.model, "x_h:weight")]'
            )
        if not prunes_at_epoch_end(callback):
            raise SnnError("ModelPruning needs prune_on_train_epoch_end=True, or best.ckpt would hold unscored weights")


def check_pruning_of_checkpoint(module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose masks would be lost, or whose weights are stored differently from the module's."""
    if module.trainer.state.fn == "fit" and _pruning_callbacks(module.trainer):
        raise SnnError("a run with ModelPruning cannot be resumed, as its masks are not restored; start a new run")
    different = checkpoint["state_dict"].keys() ^ module.state_dict().keys()
    if module.strict_loading and (
        keys := sorted(key for key in different if key.startswith("model.") and not is_mark(key))
    ):
        raise SnnError(
            f"the checkpoint and the module differ in {', '.join(keys)}; prune or parametrise the module as that run "
            "did, or take only the weights with SpikingModule.load_from_checkpoint"
        )


def _pruning_callbacks(trainer: Any) -> list[ModelPruning]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelPruning)]
