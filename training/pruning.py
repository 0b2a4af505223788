"""Training weights that PyTorch's `prune`, `parametrize` or `weight_norm` computes from other tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelPruning
from torch import nn

from snn.errors import SnnError
from snn.model import Model
from snn.training.private import has_parameters_to_prune, prunes_at_epoch_end


@torch.enable_grad()
def stored_parameters(model: Model, parameter_id: str) -> dict[str, nn.Parameter]:
    """What an optimiser must update to change one of the graph's parameters.

    That is the parameter itself, under its id. For a computed one, it is the trainable tensors that it is computed
    from, under their keys in the model's `state_dict`.
    """
    value: torch.Tensor = model.parameter(parameter_id)
    if isinstance(value, nn.Parameter):
        return {parameter_id: value}
    if not value.requires_grad:
        return {}
    trainable = {key: stored for key, stored in model.named_parameters() if stored.requires_grad}
    gradients = torch.autograd.grad(value.sum(), list(trainable.values()), allow_unused=True)
    return {key: trainable[key] for key, gradient in zip(trainable, gradients, strict=True) if gradient is not None}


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
    if module.strict_loading and (keys := sorted(key for key in different if key.startswith("model."))):
        raise SnnError(
            f"the checkpoint and the module differ in {', '.join(keys)}; prune or parametrise the module as that run "
            "did, or take only the weights with SpikingModule.load_from_checkpoint"
        )


def _pruning_callbacks(trainer: Any) -> list[ModelPruning]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelPruning)]
