"""Training a model whose weights are pruned or parametrised."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelPruning
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import snn
from snn.training import SpikingModule, Trainer
from tests.training.tiny import QUIET, assert_identical, parts, run, simulated_loss, tiny_bundle, tiny_spec

KEY = "x_h:weight"


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, weight):
        return self.gain * weight


def share_a_gain(model):
    gain = Gain()
    for key, _ in list(model.named_parameters()):
        parametrize.register_parametrization(model, key, gain)


TOOLS = {
    "prune": lambda model: prune.l1_unstructured(model, KEY, 0.5),
    "weight_norm": lambda model: parametrizations.weight_norm(model, KEY),
    "a shared parametrisation": share_a_gain,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_every_tensor_behind_a_weight_is_clipped_trained_and_resumed(tmp_path, tool):
    spec, norms = tiny_spec(tmp_path, tiny_bundle(gradient_clip=1e-3)), []

    def note_norm(trainer, module, *_):
        norms.append(nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()]).item())

    def fit(folder, epochs, checkpoint=None):
        module, data = parts(spec)
        TOOLS[tool](module.model)
        before = [parameter.clone() for parameter in module.parameters()]
        callbacks = [LambdaCallback(on_train_batch_end=note_norm)]
        trainer = Trainer(tmp_path / folder, max_epochs=epochs, callbacks=callbacks, **QUIET)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        assert not any(map(torch.equal, before, module.parameters()))
        return module.model.weights(), trainer.checkpoints

    weights, checkpoints = fit("whole", 2)
    assert norms == pytest.approx([1e-3] * 6, rel=1e-3)
    assert (weights["x_h.weight"] == 0).sum() == (32 if tool == "prune" else 0)
    assert checkpoints.best["val_loss"] == simulated_loss(spec, checkpoints.best_path)
    assert_identical(SpikingModule.load_from_checkpoint(checkpoints.last_path).model.weights(), weights)
    fit("parts", 1)
    assert_identical(fit("parts", 2, "last")[0], weights)
    plain, data = parts(spec)
    with pytest.raises(snn.SnnError, match="prune or parametrise the module as that run did"):
        Trainer(tmp_path / "whole", **QUIET).test(plain, datamodule=data, ckpt_path="best")


def test_model_pruning_prunes_the_weights_that_it_is_given_and_cannot_be_resumed(tmp_path):
    spec = tiny_spec(tmp_path)

    def fit(checkpoint=None, **options):
        module, data = parts(spec)
        pruning = ModelPruning("l1_unstructured", [(module.model, KEY)], amount=10, **options)
        trainer = Trainer(tmp_path / "run", max_epochs=3, callbacks=[pruning], **QUIET)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
        return module, trainer.checkpoints

    with pytest.raises(snn.SnnError, match="parameters_to_prune"):
        run(spec, trainer={"callbacks": [ModelPruning("l1_unstructured")]})
    with pytest.raises(snn.SnnError, match="prune_on_train_epoch_end"):
        fit(prune_on_train_epoch_end=False)
    module, checkpoints = fit()
    assert (module.model.weights()["x_h.weight"] == 0).sum() == 30
    assert "x_h.weight" in module.gradients
    assert checkpoints.best["val_loss"] == simulated_loss(spec, checkpoints.best_path)
    with pytest.raises(snn.SnnError, match="cannot be resumed"):
        fit("last")
