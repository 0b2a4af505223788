"""A sparse network, with a delay for each connection and a Poisson background, trains like any other."""

from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning

import snn
from snn import ms, mV
from snn.training import ParameterGroup, SnapshotData, SpikingModule, Trainer
from tests.training.tiny import CLASSES, QUIET, WIDTH, assert_identical, run, tiny_bundle, tiny_spec


def sparse_network(size=30):
    net = snn.Network("sparse", dt=2 * ms)
    x = net.input("x", shape=("time", "batch", WIDTH), signal_type="spikes")
    h = net.population("h", size=size, neuron=snn.LIF(initial_voltage_mv=snn.Normal(-65 * mV, 2 * mV)))
    shared = {"synapse": snn.Delta(), "connectivity": snn.FixedIndegree(4), "delay": snn.Uniform(0 * ms, 6 * ms)}
    net.connect(x, h.excitatory, name="x_h", weight=snn.Normal(4 * mV, 4 * mV), **shared)
    net.connect(h.spikes, h.inhibitory, name="h_h", **shared)
    net.poisson(h.excitatory, name="background", sources=100, rate=10 * snn.Hz, weight=0.25 * mV, synapse=snn.Delta())
    net.output("logits", snn.readouts.SpikeCount(source=h.spikes, classes=CLASSES, name="out"))
    return net


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_learns_leaves_the_background_alone_and_resumes_bit_identically(tmp_path, backend):
    spec = tiny_spec(tmp_path, tiny_bundle(sparse_network()), backend=backend)
    whole, start = run(spec, epochs=6), snn.Model(spec.bundle).weights()
    assert whole.history[-1]["train_loss"] < 0.5 * whole.history[0]["train_loss"]
    changed = {name for name, weight in whole.parameters.items() if not torch.equal(weight, start[name])}
    assert changed == {"x_h.weight", "h_h.weight", "out_projection.weight"}
    assert whole.parameters["h_h.weight"].min() >= 0
    run(spec, epochs=3, out_dir=tmp_path / "run")
    resumed = run(replace(spec, checkpoint=tmp_path / "run" / "last.ckpt"), epochs=6, out_dir=tmp_path / "run")
    assert_identical(resumed.parameters, whole.parameters)


def test_a_checkpoint_grows_with_the_connections(tmp_path):
    bundle = tiny_bundle(sparse_network(size=5000))
    run(tiny_spec(tmp_path, bundle), epochs=1, out_dir=tmp_path / "run")
    values = sum(parameter.count for parameter in bundle.graph.parameters.values())
    assert values == 5000 * (4 + 4 + 1 + CLASSES)
    assert (tmp_path / "run" / "last.ckpt").stat().st_size < 20 * values  # weights, best weights and two moments


def test_parameter_groups_need_not_list_the_background_and_cannot_train_it():
    names = ["x_h.weight", "h_h.weight", "out_projection.weight"]
    bundle = tiny_bundle(sparse_network(), parameter_groups=[ParameterGroup(names, "all", 0.1)])
    assert not SpikingModule(bundle).model.parameter("background.weight").requires_grad
    with pytest.raises(snn.SnnError, match=r"'background\.weight' is declared not trainable"):
        tiny_bundle(sparse_network(), parameter_groups=[ParameterGroup([*names, "background.weight"], "all", 0.1)])


def test_its_weights_can_be_pruned(tmp_path):
    spec = tiny_spec(tmp_path, tiny_bundle(sparse_network()))
    module = SpikingModule(spec.bundle, backend="reference")
    pruning = ModelPruning(
        "l1_unstructured", [(module.model, "x_h:weight")], amount=0.5, use_lottery_ticket_hypothesis=False
    )
    trainer = Trainer(tmp_path / "run", max_epochs=2, callbacks=[pruning], **QUIET)
    trainer.fit(module, datamodule=SnapshotData(spec.dataset_binding, spec.validation_binding, batch_size=4))
    assert module.model.weights()["x_h.weight"].count_nonzero() == 120 // 4
