"""Convolutional networks and learned delays in recipes, checkpoints, the commands and the plots."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import snn
from snn import Learnable, SnnError, ms
from snn.cli import main
from snn.storage import read_arrays, read_checkpoint
from snn.training import (
    CrossEntropy,
    DelaySmoothing,
    MeanSquaredError,
    ParameterGroup,
    SnapshotData,
    SpikeBudgetPenalty,
    SpikingModule,
    Trainer,
    TrainSpec,
)
from snn.training.convert import read_nmnist
from snn.training.optimizer import build_optimizer
from snn.training.predictions import PredictionWriter
from tests.training.tiny import (
    QUIET,
    assert_identical,
    run,
    simulated_loss,
    tiny_bundle,
    tiny_network,
    tiny_snapshot,
    tiny_spec,
)


def delayed_network():
    net = tiny_network()
    delay = Learnable(snn.Uniform(0 * ms, 8 * ms), high=8 * ms)
    weight, h = snn.Normal(2, 5, scaling="direct"), net.populations["h"]
    net.connect(net.inputs["x"], h.excitatory, name="late", synapse=snn.Delta(), weight=weight, delay=delay, bias=True)
    return net


def convolutional_network(shape=(1, 3, 3)):
    net = snn.Network("maps", dt=2 * ms)
    x = net.input("x", shape=("time", "batch", *shape), signal_type="spikes")
    maps = net.population("maps", shape=(4, *shape[1:]), neuron=snn.LIF())
    window = snn.Conv2d(3, padding="same")
    net.connect(x, maps.excitatory, name="conv", synapse=snn.Delta(), connectivity=window, bias=True)
    pooled = snn.ops.pool(maps.spikes, size=(1, 3), operation="sum", name="pooled")
    net.output("logits", snn.readouts.SpikeCount(source=pooled, classes=3, name="out"))
    net.expose(maps.spikes, maps.voltage)
    return net


def test_delays_get_their_own_rate_unless_a_group_lists_them():
    def rates(**recipe):
        model = SpikingModule(tiny_bundle(delayed_network(), **recipe)).model
        recipe = model.bundle.training
        built = build_optimizer(model, recipe.optimizer, recipe.parameter_groups)
        delay = model.parameter("late.delay")
        return [(g["lr"], g["weight_decay"]) for g in built.param_groups if any(p is delay for p in g["params"])]

    weights = ParameterGroup(["x_h.weight", "late.weight", "late.bias", "out_projection.weight"], "weights", lr=0.01)
    assert rates() == rates(parameter_groups=[weights]) == [(0.2, 0.0)]
    assert rates(parameter_groups=[weights, ParameterGroup(["late.delay"], "delays", lr=0.5)]) == [(0.5, 0.0)]
    assert rates(parameter_groups=[weights, ParameterGroup(["late.delay"], "delays", lr=0, frozen=True)]) == []


def test_smoothing_anneals_in_training_only_and_resumes_to_the_same_bits(tmp_path, monkeypatch):
    bundle = tiny_bundle(delayed_network(), delay_smoothing=DelaySmoothing(width=0.006 * snn.s, epochs=2))
    assert snn.load_bundle(bundle.write(tmp_path / "bundle")) == bundle
    spec, widths, forward = tiny_spec(tmp_path, bundle), [], snn.Model.forward

    def noting(model, *args, **keywords):
        widths.append((model.training, model.delay_smoothing.value))
        return forward(model, *args, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(snn.Model, "forward", noting)
        whole = run(spec, epochs=3)
    assert [width for training, width in widths if training] == pytest.approx([6, 5, 4, 3, 2, 1, 0, 0, 0])
    assert {width for training, width in widths if not training} == {0} == {whole.model.delay_smoothing.value}
    assert not torch.equal(whole.parameters["late.delay"], snn.Model(bundle).weights()["late.delay"])

    first = run(spec, epochs=1, out_dir=tmp_path / "run")
    assert first.metrics["best"]["val_loss"] == simulated_loss(spec, first.best_checkpoint)
    assert_identical(read_checkpoint(first.last_checkpoint)["snnfuse"]["weights"], first.parameters)
    assert_identical(run(replace(spec, checkpoint=first.last_checkpoint), epochs=3).parameters, whole.parameters)


def test_recipes_that_do_not_fit_are_refused():
    with pytest.raises(SnnError, match="delay_smoothing needs a learnable delay"):
        tiny_bundle(delay_smoothing=DelaySmoothing(width=2 * ms, epochs=1))
    with pytest.raises(SnnError, match="width: expected a time"):
        DelaySmoothing(width=2, epochs=1)
    net = convolutional_network()
    net.output("maps", net.populations["maps"].voltage)
    with pytest.raises(SnnError, match=r"row of class scores.*4, 3, 3"):
        tiny_bundle(net, objectives=[CrossEntropy(prediction="maps", target="label")])


def test_a_convolutional_network_trains_simulates_replays_and_plots(tmp_path):
    budget = SpikeBudgetPenalty(signals=["maps.spikes"], ceiling_hz=50, strength=1e-4)
    bundle = tiny_bundle(convolutional_network(), regularizers=[budget])
    folder = bundle.write(tmp_path / "bundle")
    assert snn.load_bundle(folder) == bundle
    assert "Conv2d(3, padding=1)" in bundle.report() and "sum pool (1, 3)" in bundle.report()
    spec = tiny_spec(tmp_path, bundle)
    result = run(spec, epochs=8, out_dir=tmp_path / "run")
    assert result.metrics["best"]["val_accuracy"] == 1

    data = replace(spec.validation_binding, path=tmp_path / "shaped.npz")
    flat = read_arrays(spec.validation_binding.path)
    snn.write_snapshot(data.path, features=flat["features"].reshape(5, 1, 3, 3), labels=flat["labels"])
    request = snn.ExecutionSpec(
        bundle=folder, checkpoint=result.best_checkpoint, spike_times=["maps"], backend="reference"
    )
    whole = snn.simulate(replace(request, dataset_binding=spec.validation_binding))
    in_batches = snn.simulate(replace(request, dataset_binding=data, options={"batch_size": 2}))
    assert whole.recordings["maps_spikes"].shape == (8, 5, 4, 3, 3)
    assert torch.equal(in_batches.recordings["maps_spikes"], whole.recordings["maps_spikes"])
    assert whole.outputs["logits"].argmax(1).tolist() == flat["labels"].tolist()

    poisson = snn.PoissonInputBinding("x", steps_count=30, batch_size=2, rates_hz=(100,), seed=0)
    out_dir = snn.simulate(replace(request, poisson_bindings=[poisson])).write(tmp_path / "simulated")
    assert snn.replay(out_dir).identical
    main(["plot", str(out_dir), "--out-dir", str(tmp_path / "plots")])
    assert {"raster", "voltage", "circuit"} <= {path.stem for path in (tmp_path / "plots").iterdir()}


def test_a_shaped_output_is_fitted_and_predicted(tmp_path):
    net = convolutional_network()
    net.output("image", snn.ops.reduce(net.populations["maps"].voltage, operation="mean", over="time", name="mean"))
    bundle = snn.compile(net, training=TrainSpec([MeanSquaredError(prediction="image", target="image")]))
    binding = tiny_snapshot(tmp_path / "data.npz", target_id=None, sample_targets={"image": "image"})
    image = np.random.default_rng(0).normal(-60, 1, (10, 4, 3, 3)).astype(np.float32)
    snn.write_snapshot(binding.path, **read_arrays(binding.path, ["features", "labels"]), image=image)
    module, data = SpikingModule(bundle, backend="reference"), SnapshotData(binding, binding, binding, batch_size=4)
    trainer = Trainer(tmp_path / "run", **QUIET)
    trainer.callbacks.append(PredictionWriter(trainer.checkpoints.files))
    (scores,) = trainer.test(module, datamodule=data, verbose=False)
    trainer.predict(module, datamodule=data)
    predicted = read_arrays(tmp_path / "run" / "predictions.npz")["output.image"]
    assert scores["test_loss"] == pytest.approx(np.square(predicted - image).mean(), rel=1e-5)


def test_every_binding_fills_a_shaped_input_in_c_order(tmp_path):
    net = snn.Network("echo", dt=1 * ms)
    x = net.input("x", shape=("time", "batch", 2, 34, 34), signal_type="spikes")
    net.output("x", snn.ops.pool(x, size=1, operation="max", name="same"))
    bundle, expected = snn.compile(net), torch.zeros(4, 1, 2, 34, 34)
    expected[2, 0, 1, 7, 30] = 1

    (tmp_path / "Test" / "3").mkdir(parents=True)
    column, row, polarity, microseconds = 30, 7, 1, 2500
    (tmp_path / "Test" / "3" / "1.bin").write_bytes(bytes([column, row, polarity << 7, *microseconds.to_bytes(2)]))
    events = read_nmnist(tmp_path)["test"]
    arrays = {"event_sample": [0], "event_time_ms": events.times[0], "event_channel": events.channels[0]}
    snn.write_snapshot(tmp_path / "events.npz", labels=events.labels, **arrays)
    snapshot = snn.DatasetSnapshotBinding(tmp_path / "events.npz", "x", "n", "test", snn.DatasetEncoder("event_bin", 4))
    listed = snn.EventStreamBinding("x", *expected.flatten(2).nonzero().T, steps_count=4, batch_size=1)
    for route in ({"dataset_binding": snapshot}, {"event_bindings": [listed]}, {"inputs": {"x": expected}}):
        result = snn.simulate(snn.ExecutionSpec(bundle=bundle, backend="reference", **route))
        assert torch.equal(result.outputs["x"].cpu(), expected)
        assert result.metrics["execution_protocol"]["inputs"][0]["shape"] == [4, 1, 2, 34, 34]
    assert torch.equal(snn.resolve_dataset_snapshot_binding(bundle, snapshot)[0].tensors["x"], expected)

    snn.write_snapshot(snapshot.path, features=np.zeros((4, 1, 34, 34, 2), bool), labels=[0])
    with pytest.raises(SnnError, match=r"\(2, 34, 34\).*2312.*got shape \(4, 1, 34, 34, 2\)"):
        snn.open_snapshot(bundle, replace(snapshot, encoder=snn.DatasetEncoder("prebinned_spikes")))
