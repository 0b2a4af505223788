"""`capture=True` trains as the plain update does."""

from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import snn
from snn.training import (
    AdamW,
    CrossEntropy,
    MeanSquaredError,
    NonFiniteError,
    OneCycleSchedule,
    PoissonLikelihood,
    RateTarget,
    SlopeAnnealing,
    SpikeBudgetPenalty,
    SpikingModule,
    Trainer,
)
from tests.training.test_loaders import LABELS, LENGTHS, SPIKES, masked_bundle
from tests.training.test_usual_recipe import usual_bundle
from tests.training.tiny import QUIET, STEPS, assert_identical, tiny_bundle

PADDED = SPIKES * (torch.arange(STEPS) < torch.tensor(LENGTHS)[:, None])[..., None]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def fit(folder, bundle, device, capture, inputs=PADDED, ckpt_path=None, **options):
    """Each epoch has six batches of three samples, and then one of two."""
    module = SpikingModule(bundle, batch_first=True, capture=capture)
    trainer = Trainer(folder, **QUIET | {"accelerator": device, "max_epochs": 3} | options)
    loader = DataLoader(TensorDataset(torch.cat([PADDED, inputs]), LABELS.repeat(2)), 3)
    trainer.fit(module, loader, DataLoader(TensorDataset(PADDED, LABELS), 5), ckpt_path=ckpt_path)
    return module, trainer.checkpoints.history.rows


@pytest.mark.parametrize("device", DEVICES)
def test_captured_updates_train_and_resume_as_plain_ones(tmp_path, device):
    bundle = tiny_bundle(
        masked_bundle(),
        optimizer=AdamW(lr=0.01),
        schedule=OneCycleSchedule(epochs=3),
        regularizers=[RateTarget(signals=["h.spikes"], target_hz=50, strength=1e-4)],
        gradient_clip=0.5,
        slope_annealing=SlopeAnnealing(end=2, epochs=0.25),
    )
    plain, history = fit(tmp_path / "plain", bundle, device, False)
    first, _ = fit(tmp_path / "run", bundle, device, True, max_steps=11)
    captured, captured_history = fit(tmp_path / "run", bundle, device, True, ckpt_path="last")
    assert (first._captured.repeats, captured._captured.repeats) == (4, 5)
    # On a GPU, a captured update's learning rate is rounded to float32.
    exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    torch.testing.assert_close(captured.model.weights(), plain.model.weights(), **exactly)
    torch.testing.assert_close(captured.gradients, plain.gradients, **exactly)
    assert captured_history == (history if device == "cpu" else [pytest.approx(row, rel=1e-4) for row in history])


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_batch_in_a_captured_update_changes_no_weight(tmp_path, device):
    class Watch(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 5:
                self.module, self.before = module, {name: x.cpu() for name, x in module.model.weights().items()}

    inputs, watch = PADDED.clone(), Watch()
    inputs[5, 0, 0] = torch.nan
    with pytest.raises(NonFiniteError, match="the loss is nan"):
        fit(tmp_path, tiny_bundle(masked_bundle()), device, True, inputs, callbacks=[watch])
    assert watch.module._captured.repeats == 3
    assert_identical(watch.module.model.cpu().weights(), watch.before)


class GradientHook(Callback):
    def on_after_backward(self, trainer, module):
        assert module.model.parameter("x_h.weight").grad is not None


@pytest.mark.parametrize(
    ("cause", "options"),
    [("dropout", {}), ("a hook", {"callbacks": [GradientHook()]}), ("accumulates", {"accumulate_grad_batches": 2})],
)
def test_what_cannot_be_captured_runs_plainly_and_says_why(tmp_path, cause, options):
    bundle = usual_bundle() if cause == "dropout" else tiny_bundle(masked_bundle())
    bundle = replace(bundle, training=replace(bundle.training, slope_annealing=None))
    with pytest.warns(UserWarning, match=f"capture=True has no effect.*{cause}"):
        module, _ = fit(tmp_path, bundle, "cpu", True, max_epochs=1, **options)
    assert module._captured is None or module._captured.repeats == 0


def test_by_default_the_cpu_captures_unless_someone_could_notice(tmp_path):
    class Reader(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            assert module.model.parameter("x_h.weight").grad is not None

    class LateHook(Callback):
        calls = 0

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.model.parameter("x_h.weight").register_hook(self.count)

        def count(self, _):
            self.calls += 1

    bundle, late = tiny_bundle(masked_bundle()), LateHook()
    assert fit(tmp_path / "read", bundle, "cpu", None, max_epochs=1, callbacks=[Reader()])[0]._captured is None
    module, _ = fit(tmp_path / "late", bundle, "cpu", None, max_epochs=2, callbacks=[late])
    assert (module._captured.repeats, late.calls) == (3, 7)


def swap_the_optimiser(trainer, module):
    if trainer.current_epoch == 1:
        trainer.optimizers = [torch.optim.LBFGS(module.parameters(), lr=0.01, max_iter=2)]


def forget_the_moments(trainer, module):
    trainer.optimizers[0].state.clear()


def break_the_bounds(trainer, module, *_):
    module.model.parameter("h_h.weight").data.sub_(3)


@pytest.mark.filterwarnings("ignore:capture=True has no effect")
@pytest.mark.parametrize(
    ("callback", "capture"),
    [
        (GradientAccumulationScheduler({1: 2}), None),
        (LambdaCallback(on_train_epoch_start=swap_the_optimiser), None),
        (LambdaCallback(on_train_epoch_start=forget_the_moments), None),
        (LambdaCallback(on_validation_end=break_the_bounds), None),
        (LambdaCallback(on_train_batch_end=break_the_bounds), True),
    ],
)
def test_what_a_callback_changes_during_the_run_is_not_missed(tmp_path, callback, capture):
    net = masked_bundle()
    h = net.populations["h"]
    net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta(), constraint=snn.NonNegative())
    options = {"callbacks": [callback], "max_epochs": 2, "val_check_interval": 4}
    plain, history = fit(tmp_path / "plain", tiny_bundle(net), "cpu", False, **options)
    captured, captured_history = fit(tmp_path / "captured", tiny_bundle(net), "cpu", capture, **options)
    assert capture or captured._captured.repeats
    assert captured_history == history
    assert_identical(captured.model.weights(), plain.model.weights())


def test_a_model_of_your_own_class_runs_its_python_at_each_update(tmp_path):
    class Counting(snn.Model):
        calls = 0

        def forward(self, *arguments, **keywords):
            self.calls += 1
            return super().forward(*arguments, **keywords)

    module = SpikingModule(tiny_bundle(masked_bundle()), batch_first=True)
    module.model = Counting(module.model.bundle)
    Trainer(tmp_path, **QUIET).fit(module, DataLoader(TensorDataset(PADDED, LABELS), 1))
    assert module.model.calls == 10


def test_batches_that_are_sorted_by_length_are_not_captured_again_and_again(tmp_path):
    batches = [(PADDED[:3, : 2 + i // 3], LABELS[:3]) for i in range(21)]
    module = SpikingModule(tiny_bundle(masked_bundle()), batch_first=True)
    Trainer(tmp_path, **QUIET).fit(module, DataLoader(batches, None))
    assert module._captured.repeats == 2


def test_every_built_in_term_and_kind_of_parameter_is_repeated_exactly(tmp_path):
    net = masked_bundle()
    neuron = snn.LeakyIntegrator(tau=snn.Learnable(10 * snn.ms))
    out, spikes = net.population("trace", size=3, neuron=neuron), net.populations["h"].spikes
    net.connect(
        spikes,
        out.excitatory,
        name="h_out",
        synapse=snn.Delta(),
        delay=4 * snn.ms,
        bias=True,
        constraint=snn.NonNegative(),
    )
    net.output("voltage", out.voltage)
    objectives = [
        CrossEntropy(prediction="logits", target="label", label_smoothing=0.1),
        CrossEntropy(prediction="voltage", target="label", label_smoothing=0.2, weight=0.5),
        MeanSquaredError(prediction="voltage", target="counts"),
        PoissonLikelihood(prediction="logits", target="totals", weight=1e-3),
    ]
    budget = SpikeBudgetPenalty(signals=[spikes], ceiling_hz=5, strength=1e-4)
    bundle = tiny_bundle(net, objectives=objectives, regularizers=[budget], optimizer=AdamW(lr=0.001, amsgrad=True))
    samples = [(x, {"label": y, "counts": x[:, :3], "totals": x[0, :3]}) for x, y in zip(PADDED, LABELS, strict=True)]
    runs = []
    for capture in (False, None):
        module, trainer = (
            SpikingModule(bundle, batch_first=True, capture=capture),
            Trainer(tmp_path / str(capture), max_epochs=2, **QUIET),
        )
        trainer.fit(module, DataLoader(samples * 2, 3))
        runs.append((module.model.weights(), trainer.checkpoints.history.rows))
    assert module._captured.repeats == 8 and runs[0][1] == runs[1][1]
    assert_identical(runs[0][0], runs[1][0])
