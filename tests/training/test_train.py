import csv
import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import Trainer as PlainTrainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snn
from snn.training import (
    AdamW,
    CrossEntropy,
    MeanSquaredError,
    NonFiniteError,
    ParameterGroup,
    PoissonLikelihood,
    SnapshotData,
    SpikeBudgetPenalty,
    SpikingModule,
    StepSchedule,
    StopGradient,
    TrainSpec,
)
from tests.core.golden import golden_inputs, golden_network
from tests.training.tiny import STEPS, WIDTH, assert_identical, run, tiny_bundle, tiny_network, tiny_snapshot, tiny_spec

INPUT, READOUT = "x_h.weight", "out_projection.weight"


class Watch(Callback):
    """Keeps each training batch, and the learning rates of its update."""

    def __init__(self):
        self.batches, self.rates = [], []

    def on_train_batch_end(self, trainer, module, outputs, share, index):
        self.batches.append(share.batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_golden_ping_update_is_reproduced(backend):
    net, case, arrays, ids = golden_network("ping")
    step = case["train_step"]
    budgeted = [net.populations[name].spikes for name in step["budget_populations"]]
    recipe = TrainSpec(
        [CrossEntropy(prediction=step["readout"], target="label")],
        [ParameterGroup(list(ids.values()), "all", step["lr"])],
        AdamW(weight_decay=step["weight_decay"]),
        [SpikeBudgetPenalty(signals=budgeted, ceiling_hz=step["ceiling_hz"], strength=step["strength"])],
        gradient_clip=step["clip_norm"],
        surrogate=snn.FastSigmoid(slope=case["surrogate_slope"]),
    )
    data = {"inputs": golden_inputs(arrays), "targets": {"label": torch.tensor(arrays["labels"])}}
    result = run(snn.ExecutionSpec(bundle=snn.compile(net), training=recipe, backend=backend, device="cpu", **data))
    assert result.history[0]["train_loss"] == pytest.approx(arrays["loss.train_step"].item(), rel=1e-3)
    for name, parameter in ids.items():
        gradient = arrays[f"grad.train_step.{name}"]
        np.testing.assert_allclose(result.gradients[parameter], gradient, rtol=0, atol=1e-3 * np.abs(gradient).max())
        after = arrays[f"weight_after_step.{name}"]
        np.testing.assert_allclose(result.parameters[parameter], after, rtol=0, atol=0.01 * step["lr"])


def test_a_run_learns_and_leaves_its_checkpoints_and_logs(tmp_path):
    out = tmp_path / "run é"
    result = run(tiny_spec(tmp_path, tiny_bundle(epochs=6)), out_dir=out, tensorboard=True, progress=True)
    with (out / "metrics.csv").open() as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    assert rows == result.history
    assert [(row["epoch"], row["step"]) for row in rows] == [(epoch, 3 * epoch + 3) for epoch in range(6)]
    assert rows[-1]["val_accuracy"] == 1
    metrics = json.loads((out / "metrics.json").read_text())
    assert metrics["best"] == min(rows, key=lambda row: row["val_loss"])
    assert metrics["confusion_matrix"] == [[2, 0, 0], [0, 2, 0], [0, 0, 1]]
    assert metrics["execution_protocol"]["dataset_binding"]["source"]["digest"].startswith("sha256:")
    assert torch.load(out / "best.ckpt", weights_only=True)["epoch"] == metrics["best"]["epoch"]
    assert_identical(torch.load(out / "last.ckpt", weights_only=True)["snnfuse"]["weights"], result.parameters)
    events = EventAccumulator(str(out / "tensorboard" / "version_0")).Reload().Scalars("train_rate_hz/h")
    assert [event.value for event in events] == pytest.approx([row["train_rate_hz/h"] for row in rows])


def test_validation_metrics_are_those_of_simulating_the_checkpoint(tmp_path):
    spec = tiny_spec(tmp_path)
    result = run(spec, out_dir=tmp_path / "run")
    alone = {"checkpoint": result.last_checkpoint, "dataset_binding": spec.validation_binding}
    simulated = snn.simulate(snn.ExecutionSpec(**alone, recording="full", backend="reference", device="cpu"))
    logits, labels, row = simulated.outputs["logits"], torch.arange(5) % 3, result.history[-1]
    assert row["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert row["val_accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert row["val_rate_hz/h"] == pytest.approx(simulated.recordings["h.spikes"].float().mean().item() * 500, rel=1e-5)


def test_each_epoch_visits_every_sample_once_in_a_new_order_with_new_spikes(tmp_path):
    run(tiny_spec(tmp_path), epochs=2, batch_size=10, trainer={"callbacks": [watch := Watch()]})
    first, second = watch.batches
    assert sorted(first.indices.tolist()) == sorted(second.indices.tolist()) == list(range(10))
    assert first.indices.tolist() != second.indices.tolist()
    assert not torch.equal(*(batch.inputs["x"][:, batch.indices.argsort()] for batch in watch.batches))


def test_training_leaves_the_global_generator_alone(tmp_path):
    before = torch.get_rng_state()
    run(tiny_spec(tmp_path))
    assert torch.equal(torch.get_rng_state(), before)


def test_groups_follow_the_schedule_from_their_own_rates(tmp_path):
    groups = [ParameterGroup([INPUT], "a", 0.4), ParameterGroup([READOUT], "b", 0.1)]
    bundle = tiny_bundle(parameter_groups=groups, schedule=StepSchedule(gamma=0.5), epochs=2)
    run(tiny_spec(tmp_path, bundle), trainer={"callbacks": [watch := Watch()]})
    assert watch.rates == [[0.4, 0.1]] * 3 + [[0.2, 0.05]] * 3


@pytest.mark.parametrize(
    "recipe",
    [
        {"parameter_groups": [ParameterGroup([INPUT], "a", 0, frozen=True), ParameterGroup([READOUT], "b", 0.1)]},
        {"stop_gradients": [StopGradient.at("h.spikes")]},
    ],
)
def test_frozen_and_stopped_weights_neither_learn_nor_decay(tmp_path, recipe):
    bundle = tiny_bundle(**recipe)
    start, end = snn.Model(bundle).weights(), run(tiny_spec(tmp_path, bundle)).parameters
    assert torch.equal(start[INPUT], end[INPUT])
    assert not torch.equal(start[READOUT], end[READOUT])


def test_learnable_constants_learn_within_their_bounds_and_do_not_decay(tmp_path):
    tau = snn.Learnable(20 * snn.ms, low=19.99 * snn.ms, high=20.01 * snn.ms)
    net = tiny_network(snn.LIF(threshold_mv=snn.Learnable(-50.0), tau_mem=tau))
    model = run(tiny_spec(tmp_path, tiny_bundle(net, optimizer=AdamW(lr=0.01, weight_decay=10)))).model
    assert 0 < (model.constant("h.threshold_mv") + 50).abs().max() < 0.04  # decay would move it by 13 mV
    assert 0 < (model.constant("h.tau_mem") - 20).abs().max() < 0.0101


def test_a_spike_budget_lowers_the_firing_rate(tmp_path):
    budget = [SpikeBudgetPenalty(signals=["h.spikes"], ceiling_hz=5, strength=1)]
    bundles = (tiny_bundle(regularizers=terms, optimizer=AdamW(lr=0.5), epochs=3) for terms in ([], budget))
    free, held = (run(tiny_spec(tmp_path, bundle)).history[-1]["val_rate_hz/h"] for bundle in bundles)
    assert held < free / 2


def test_early_stopping_waits_for_its_patience_and_keeps_the_best_weights(tmp_path):
    spec = tiny_spec(tmp_path)
    with np.load(spec.validation_binding.path) as stored:  # wrong labels: learning can only raise the loss
        snn.write_snapshot(spec.validation_binding.path, features=stored["features"], labels=(stored["labels"] + 1) % 3)
    result = run(spec, epochs=50, patience=2, out_dir=tmp_path / "run")
    assert (len(result.history), result.metrics["best"]["epoch"], result.metrics["stopped_early"]) == (3, 0, True)
    assert_identical(result.best_parameters, run(spec, epochs=1).parameters)
    resumed = run(replace(spec, checkpoint=result.last_checkpoint), epochs=50, patience=2, out_dir=tmp_path / "run")
    assert resumed.history == result.history


@pytest.mark.parametrize(("weight", "problem"), [(0.0, "silent"), (500.0, "saturated")])
def test_a_silent_or_saturated_population_is_reported_by_name(tmp_path, weight, problem):
    net = tiny_network(snn.LIF(refractory=2 * snn.ms), snn.Constant(weight, scaling="direct"))
    with pytest.warns(UserWarning, match=f"population 'h' is {problem}") as caught:
        result = run(tiny_spec(tmp_path, tiny_bundle(net)), epochs=2)
    assert sum(problem in str(warning.message) for warning in caught) == len(result.metrics["warnings"]) == 1


def test_a_healthy_run_warns_of_nothing(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        run(tiny_spec(tmp_path, validation_binding=None, device="auto"))
    assert [str(warning.message) for warning in caught if warning.category is UserWarning] == []


def test_a_non_finite_gradient_reaches_no_weight_and_no_checkpoint(tmp_path):
    class Poison(Callback):
        def on_after_backward(self, trainer, module):
            self.model = module.model
            if trainer.current_epoch == 1:
                module.model.parameter(INPUT).grad[0, 0] = float("nan")

    spec, out, poison = tiny_spec(tmp_path), tmp_path / "run", Poison()
    with pytest.raises(NonFiniteError, match=f"gradient of {INPUT}"):
        run(spec, epochs=3, out_dir=out, trainer={"callbacks": [poison]})
    healthy = run(spec, epochs=1).parameters
    assert_identical(poison.model.weights(), healthy)
    assert_identical(SpikingModule.load_from_checkpoint(out / "last.ckpt").model.weights(), healthy)


def test_mixed_precision_keeps_state_and_thresholds_in_float32(tmp_path):
    spec = tiny_spec(tmp_path)
    mixed = run(spec, trainer={"precision": "bf16-mixed"})
    assert_identical(mixed.parameters, run(spec).parameters)
    with pytest.raises(snn.SnnError, match="use bf16-mixed"):
        run(spec, trainer={"precision": "bf16-true"})


@pytest.mark.parametrize("kind", [MeanSquaredError, PoissonLikelihood, CrossEntropy])
def test_per_step_targets_train_under_a_mask_whatever_the_padding(tmp_path, kind):
    net = snn.Network("steps", dt=2 * snn.ms)
    x = net.input("x", shape=("time", "batch", 2), signal_type="continuous")
    h = net.population("h", size=4, neuron=snn.LeakyIntegrator(tau=4 * snn.ms))
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Direct())
    net.output("y", snn.ops.linear(h.voltage, size=2, name="y_linear"))
    features = np.random.default_rng(0).normal(size=(STEPS, 6, 2))
    target = features.argmax(-1) if kind is CrossEntropy else 2.0 * (features > 0)
    valid = np.arange(STEPS)[:, None] < np.arange(3, 9)
    keys = {"label_key": None, "step_targets": {"y": "y"}, "mask_key": "valid"}
    binding = snn.DatasetSnapshotBinding(
        tmp_path / "s.npz", "x", "s", "train", snn.DatasetEncoder("continuous"), **keys
    )
    bundle, results = tiny_bundle(net, objectives=[kind(prediction="y", target="y")], epochs=3), []
    for padding in (1, -99):
        features[~valid] = target[~valid] = padding
        snn.write_snapshot(binding.path, features=features, y=target, valid=valid)
        results.append(run(snn.ExecutionSpec(bundle=bundle, dataset_binding=binding, backend="reference")))
    assert_identical(results[0].parameters, results[1].parameters)
    assert results[0].history[-1]["train_loss"] < results[0].history[0]["train_loss"]


@pytest.mark.parametrize("source", ["snapshot", "arrays"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_rates_and_their_penalty_count_only_each_samples_valid_steps(tmp_path, source, backend):
    net = tiny_network()
    if source == "arrays":
        net.input("valid", shape=("time", "batch"), signal_type="mask")
    spikes = np.random.default_rng(0).random((20, 4, WIDTH)) < 0.6  # The padding is not silent.
    valid, labels = np.arange(20)[:, None] < np.array([5, 9, 14, 20]), np.arange(4) % 3
    data = {"inputs": {"x": torch.tensor(spikes), "valid": torch.tensor(valid)}, "targets": {"label": labels}}
    if source == "snapshot":
        snn.write_snapshot(tmp_path / "s.npz", features=spikes, labels=labels, valid=valid)
        encoder = snn.DatasetEncoder("prebinned_spikes")
        binding = snn.DatasetSnapshotBinding(tmp_path / "s.npz", "x", "s", "train", encoder, "label", mask_key="valid")
        data = {"dataset_binding": binding}
    budget = [SpikeBudgetPenalty(signals=["h.spikes"], ceiling_hz=1, strength=0.01)]
    free, held = (
        run(snn.ExecutionSpec(bundle=tiny_bundle(net, regularizers=terms), backend=backend, **data)).history[0]
        for terms in ([], budget)
    )
    model = snn.Model(tiny_bundle())
    alone = [model({"x": torch.tensor(spikes[valid[:, i], i : i + 1])}, count=["h"]) for i in range(4)]
    rates = np.array([each.counts["h"].mean().item() for each in alone]) / (valid.sum(0) * 0.002)
    assert rates.min() > 1
    assert held["train_rate_hz/h"] == pytest.approx(rates.mean(), rel=1e-5)
    assert held["train_loss"] - free["train_loss"] == pytest.approx(0.01 * np.square(rates - 1).mean(), rel=1e-4)


def dense_spec(targets, **recipe):
    spikes = torch.rand(STEPS, 4, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.5
    return snn.ExecutionSpec(bundle=tiny_bundle(**recipe), inputs={"x": spikes}, targets=targets, backend="reference")


def test_updates_repeat_one_batch_of_all_the_samples():
    result = run(dense_spec({"label": torch.tensor([0, 1, 2, 0])}), updates=3)
    assert [(row["step"], row["train_samples"]) for row in result.history] == [(1, 4), (2, 4), (3, 4)]
    assert result.last_checkpoint is None


@pytest.mark.parametrize(
    ("kind", "target", "message"),
    [
        (CrossEntropy, torch.tensor([1, 2, 3, 1]), "must lie in 0 to 2; got labels 1 to 3"),
        (CrossEntropy, torch.zeros(STEPS, 4, dtype=torch.long), "the output has one value a sample"),
        (MeanSquaredError, torch.zeros(4), "must be 3 wide"),
        (PoissonLikelihood, -torch.ones(4, 3), "must hold counts"),
    ],
)
def test_a_target_that_does_not_fit_its_objective_is_refused(kind, target, message):
    with pytest.raises(snn.SnnError, match=message):
        run(dense_spec({"t": target}, objectives=[kind(prediction="logits", target="t")]))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"epoch": 3}, r"no options \['epoch'\]"),
        ({}, {"batch_size": 0}, "batch_size: expected a positive whole number, got 0"),
        ({}, {"monitor": "val_acc"}, "cannot select on 'val_acc'.*val_accuracy"),
        ({"bundle": snn.compile(tiny_network())}, {}, "has no recipe"),
        ({"protocol": {"seeds": 1}}, {}, "reserved"),
        ({"inputs": {"x": torch.zeros(1, 1, WIDTH)}}, {}, "cannot be combined"),
    ],
)
def test_a_faulty_request_is_refused_by_name(tmp_path, fields, options, message):
    with pytest.raises(snn.SnnError, match=message):
        run(replace(tiny_spec(tmp_path), **fields), **options)


def test_labels_bound_to_another_target_are_refused(tmp_path):
    binding = tiny_snapshot(tmp_path / "other.npz", target_id="digit")
    with pytest.raises(snn.SnnError, match=r"needs the target 'label'.*\['digit'\]"):
        run(tiny_spec(tmp_path, dataset_binding=binding))


def test_an_earlier_run_is_not_overwritten_unasked(tmp_path):
    spec, out = tiny_spec(tmp_path), tmp_path / "run"
    with pytest.raises(snn.SnnError, match="needs the target"):  # a refused run does not claim the folder
        run(replace(spec, dataset_binding=replace(spec.dataset_binding, target_id="y")), out_dir=out, tensorboard=True)
    before = run(spec, out_dir=out).last_checkpoint.read_bytes()
    with pytest.raises(snn.SnnError, match="not empty"):
        run(replace(spec, seed=1), out_dir=out)
    assert (out / "last.ckpt").read_bytes() == before
    assert run(replace(spec, seed=1), out_dir=out, overwrite=True).last_checkpoint.read_bytes() != before


def test_lightnings_own_trainer_gives_the_same_weights(tmp_path):
    spec = tiny_spec(tmp_path)
    module = SpikingModule(spec.bundle, backend="reference")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = PlainTrainer(default_root_dir=tmp_path, max_epochs=2, accelerator="cpu", **quiet)
    data = SnapshotData(spec.dataset_binding, spec.validation_binding, batch_size=4)
    trainer.validate(module, datamodule=data, verbose=False)
    trainer.fit(module, datamodule=data)
    assert_identical(module.model.weights(), run(spec, epochs=2).parameters)
