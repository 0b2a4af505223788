"""Keeps the weights of a checkpoint equal to those that were scored, under Lightning's `WeightAveraging` callbacks.

Those callbacks validate a running average of the weights. They store it as the checkpoint's "state_dict", and the
optimiser's own weights as its "current_model_state".
"""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.func import functional_call

from snn.model import Model


def _averagers(trainer: Any) -> list[WeightAveraging]:
    return [callback for callback in trainer.callbacks if isinstance(callback, WeightAveraging)]


def averages_at_epoch_end(trainer: Trainer) -> bool:
    """Whether the average moves once more when this epoch ends, which is after its validation."""
    return any(callback.should_update(epoch_idx=trainer.current_epoch) for callback in _averagers(trainer))


class _Weights(nn.Module):
    """Makes `Model.weights` a forward pass, which `functional_call` can run on other values of the parameters."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> dict[str, Tensor]:
        return self.model.weights()


def averaged_weights(module: LightningModule, path: str, checkpoint: dict[str, Any]) -> dict[str, Tensor] | None:
    """The average weights of the `Model` at `path` in `module`, for a checkpoint that is being saved, if any."""
    if "callbacks" not in checkpoint:  # Lightning does not ask the callbacks when it saves weights only.
        for callback in _averagers(module.trainer):
            callback.on_save_checkpoint(module.trainer, module, checkpoint)
    if "current_model_state" not in checkpoint:
        return None
    state = {
        "model" + key.removeprefix(path): value.to(module.device)
        for key, value in checkpoint["state_dict"].items()
        if key.startswith(f"{path}.")
    }
    model: Any = module.get_submodule(path)
    return functional_call(_Weights(model), state)


def evaluate_the_average(checkpoint: dict[str, Any]) -> None:
    """Prepare a loaded checkpoint for evaluation. The callback would hand `test` the optimiser's own weights."""
    if "current_model_state" in checkpoint:
        checkpoint["current_model_state"] = checkpoint["state_dict"]
