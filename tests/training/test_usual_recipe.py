"""Label smoothing, rate targets, the one-cycle schedule, an annealed slope and dropout, through the trainer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.nn import functional

import snn
from snn import SnnError
from snn.training import Activity, CrossEntropy, OneCycleSchedule, RateTarget, SlopeAnnealing, Trainer
from snn.training.losses import objective_loss
from tests.training.tiny import (
    QUIET,
    assert_identical,
    parts,
    run,
    simulated_loss,
    tiny_bundle,
    tiny_network,
    tiny_spec,
)


@pytest.mark.parametrize("shape", [(4, 3), (5, 4, 3)])
def test_label_smoothing_is_pytorchs(shape):
    output = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    labels = output.flip(0).argmax(-1)
    ours = objective_loss(CrossEntropy(prediction="y", target="t", label_smoothing=0.2), output, labels)
    theirs = functional.cross_entropy(output.flatten(0, -2), labels.flatten(), label_smoothing=0.2)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("rise", [0.3, 0.05, 0.9])
def test_one_cycle_has_the_rates_of_pytorchs_and_then_stays(rise):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=35, pct_start=rise)
    ours = OneCycleSchedule(epochs=5, rise=rise)
    for update in range(35):
        assert ours.factor(update, 7) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    assert ours.factor(100, 7) == pytest.approx(4e-6)
    assert OneCycleSchedule(epochs=1, rise=rise).factor(0, 1) == 1


@pytest.mark.parametrize(
    ("limits", "distances"),
    [
        ({"target_hz": 10}, [10, 0, 30]),
        ({"target_hz": np.array([1, 10, 42])}, [1, 0, 2]),
        ({"floor_hz": 5}, [5, 0, 0]),
        ({"ceiling_hz": [0, 4, 50]}, [0, 6, 0]),
        ({"floor_hz": 2, "ceiling_hz": 30}, [2, 0, 10]),
    ],
)
def test_a_rate_target_measures_each_cells_mean_over_the_batch(limits, distances):
    counts, seconds = torch.tensor([[0.0, 10, 20], [0, 0, 10]]), torch.tensor([0.5, 0.25])
    penalty = RateTarget(signals=["h.spikes"], strength=1, **limits).penalty(Activity([counts], seconds))
    assert penalty == pytest.approx(np.square(distances).mean())


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({}, "give target_hz"),
        ({"target_hz": 1, "floor_hz": 1}, "give target_hz"),
        ({"floor_hz": 5, "ceiling_hz": 4}, "above ceiling_hz"),
        ({"floor_hz": -1}, "not negative"),
        ({"floor_hz": float("nan")}, "finite"),
        ({"target_hz": [1, 2]}, "each of the 7 cells"),
    ],
)
def test_bad_rate_targets_are_refused(limits, message):
    with pytest.raises(SnnError, match=message):
        tiny_bundle(regularizers=[RateTarget(signals=["h.spikes"], strength=1, **limits)])


def test_training_moves_each_cell_towards_its_own_rate(tmp_path):
    wanted = torch.tensor([20.0, 120, 20, 120, 20, 120, 20])
    spec = tiny_spec(tmp_path, validation_binding=None)
    bundle = tiny_bundle(
        regularizers=[RateTarget(signals=["h.spikes"], target_hz=wanted, strength=1)],
        optimizer=snn.training.AdamW(lr=0.5),
    )
    model = run(replace(spec, bundle=bundle), updates=60, batch_size=None).model
    inputs = snn.resolve_dataset_snapshot_binding(bundle.graph, spec.dataset_binding)[0].tensors
    rates = model(inputs, count=["h"]).counts["h"].mean(0) / 0.016
    assert (rates - wanted).abs().max() < 30


def usual_bundle():
    net = tiny_network()
    cells = net.populations["h"]
    net.connect(net.inputs["x"], cells.excitatory, name="dropped", synapse=snn.Delta(), dropout=0.5)
    return tiny_bundle(
        net,
        objectives=[CrossEntropy(prediction="logits", target="label", label_smoothing=0.1)],
        regularizers=[RateTarget(signals=[cells.spikes], floor_hz=np.arange(7), ceiling_hz=80, strength=1e-4)],
        schedule=OneCycleSchedule(epochs=3),
        slope_annealing=SlopeAnnealing(start=0.2, end=0.8, epochs=2),
    )


def test_the_usual_recipe_is_stored_and_resumes_exactly(tmp_path):
    spec = tiny_spec(tmp_path, usual_bundle())
    assert snn.load_bundle(spec.bundle.write(tmp_path / "bundle")).training == spec.bundle.training
    whole = run(spec, epochs=3)
    first = run(spec, epochs=3, out_dir=tmp_path / "run", trainer={"max_steps": 4})
    resumed = run(replace(spec, bundle=None, checkpoint=first.last_checkpoint), epochs=3)
    assert_identical(resumed.parameters, whole.parameters)
    assert resumed.history == whole.history


def test_only_training_drops_and_anneals(tmp_path):
    plain = [CrossEntropy(prediction="logits", target="label")]
    spec = tiny_spec(tmp_path, usual_bundle())
    spec = replace(
        spec, bundle=replace(spec.bundle, training=replace(spec.bundle.training, objectives=plain, regularizers=()))
    )
    (module, data), seen = parts(spec), []

    class Watch(Callback):
        def on_fit_start(self, trainer, module):
            module.model.register_forward_pre_hook(lambda model, _: seen.append((model.training, model.slope_factor)))

    trainer = Trainer(tmp_path / "run", max_epochs=3, callbacks=[Watch()], **QUIET)
    trainer.fit(module.eval(), datamodule=data)
    slopes = [slope for training, slope in seen if training]
    assert slopes == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.8, 0.8])
    assert [slope for training, slope in seen if not training] == [1] * 6
    assert trainer.checkpoints.history.rows[-1]["val_loss"] == simulated_loss(spec, tmp_path / "run/last.ckpt")
