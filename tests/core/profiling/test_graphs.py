"""A graph's profile against counts that are made the slow way, one connection and one step at a time."""

import json
import math

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import snn
from snn import ms
from snn.cli import main
from snn.profiling import graphs
from tests.core.deploy.cases import mixed, mixed_inputs
from tests.core.networks import layer, reference, spikes, start


def slow_count(model, name, sent, valid):
    """The mean number of values that reach a valid step through a weight that is not zero."""
    listed, weight = model.connections(name), model.weights()[f"{name}.weight"]
    weight = weight[listed.sources, listed.targets] if weight.dim() == 2 else weight
    total = 0
    for source, delay, value in zip(listed.sources, listed.delays_ms.tolist(), weight, strict=True):
        for steps in {math.floor(delay), math.ceil(delay)} if value else ():
            total += ((sent[: len(sent) - steps, :, source] != 0) & valid[steps:]).sum().item()
    return total / sent.shape[1]


@pytest.mark.parametrize("window", [1, 4, 100])
@pytest.mark.parametrize("seed", [0, 1])
def test_masked_sparse_and_delayed_counts_in_any_window(monkeypatch, window, seed):
    monkeypatch.setattr(graphs, "WINDOW_VALUES", window * 3 * 21)
    model, inputs = mixed(seed, backend="reference"), mixed_inputs(seed, steps=14)
    model.parameter("b_b.delay").data.uniform_(1, 3, generator=torch.Generator().manual_seed(seed))[0] = 2
    prune.l1_unstructured(model, "a_b:weight", 0.2)
    inputs["valid"][7:, 1] = 0
    sent, valid = model(inputs, record=["a.spikes", "b.spikes"]).recordings, inputs["valid"].bool()
    found = snn.profile(model, inputs)
    for name, source in ("x_a", inputs["x"]), ("a_b", sent["a.spikes"]), ("b_b", sent["b.spikes"]):
        assert found.projections[name].accumulates == pytest.approx(slow_count(model, name, source, valid)) != 0
    fired = {name: x[valid] for name, x in sent.items()}
    assert found.projections["rate_projection"].accumulates == pytest.approx(3 * fired["b.spikes"].sum().item() / 3)
    assert found.activation_sparsity == pytest.approx(1 - torch.cat([*fired.values()], 1).mean().item())
    assert found.projections["a_b"].connection_sparsity == pytest.approx(1 - 17 / 56)
    assert found.multiply_accumulates == 0 and found.steps == pytest.approx(valid.sum().item() / 3)


def test_every_backend_gives_the_same_figures(backend, device):
    found, expected = (snn.profile(mixed(backend=b).to(device), mixed_inputs()) for b in (backend, "reference"))
    assert found == expected and found.accumulates


def test_a_worked_example():
    net, x = start(width=2, signal_type="continuous")
    h = net.population("h", size=3, neuron=snn.Leaky(0.0, reset="hard"))
    edges = snn.Edges([0, 0, 0, 1], [0, 0, 1, 2])
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), connectivity=edges, weight=np.array([1, 1, 0, 4.0]))
    count = snn.ops.reduce(h.spikes, operation="sum", over="time", name="count")
    net.output("y", snn.ops.linear(count, size=5, name="head"))
    x = torch.tensor([[0.75, 0], [0.75, 0.5], [0, 0], [0.25, 0]])[:, None]
    found = snn.profile(reference(net), x, multiply_accumulate_pj=2)
    first, head = found.projections.values()
    assert (first.accumulates, first.multiply_accumulates, first.dense_operations) == (0, 3 * 2 + 1, 4 * 6)
    assert (first.activation_sparsity, first.connections, first.energy_pj) == (0.5, 2, 14)
    # Cell 0 fires twice and cell 2 once, and the head reads those counts once.
    assert (head.multiply_accumulates, head.dense_operations, found.populations["h"].activations) == (10, 15, 3)
    assert found.footprint_bytes == (4 * 4 + 4 * 2 + 3 * 8) + 15 * 4 == first.footprint_bytes + head.footprint_bytes
    assert str(found).splitlines()[3].split() == ["x_h", "0", "7", "24", "50.0%", "66.7%", "48", "B", "14", "pJ"]


def test_a_loader_gives_the_figures_of_one_batch():
    model, x = reference(layer()), spikes(batch=5)
    loader = DataLoader(TensorDataset(x.transpose(0, 1), torch.arange(5)), batch_size=2, shuffle=True)
    assert snn.profile(model, loader, batch_first=True) == snn.profile(model, {"x": x})
    with pytest.raises(snn.SnnError, match="batch_first=False"):
        snn.profile(model, loader)


def test_padding_does_not_count():
    model, x = reference(layer()), spikes(batch=1, density=0.5)
    mask = torch.arange(50)[:, None] < 30
    assert snn.profile(model, torch.cat([x, x[:20]]), mask=mask) == snn.profile(model, x)


def test_dropout_is_off_and_the_model_is_left_as_it_was():
    noisy = snn.LIF(noise_mv=2.0)
    model, x = reference(layer(noisy, dropout=0.5)), spikes()
    generator = torch.get_rng_state()
    found = snn.profile(model, x, seed=4)
    assert model.training and torch.equal(torch.get_rng_state(), generator)
    assert found.projections["x_h"].accumulates == x.sum() * 5 / 2
    assert found.populations["h"].activations == model.eval()({"x": x}, seed=4, count="h").counts["h"].sum() / 2


def test_a_background_counts_its_expected_events():
    net = snn.Network("background", dt=1 * ms)
    cells = net.population("e", size=10, neuron=snn.LIF())
    net.poisson(cells.excitatory, name="drive", sources=50, rate=20 * snn.Hz, weight=2 * snn.mV, synapse=snn.Delta())
    found = snn.profile(reference(net), steps=40, batch=2)
    assert found.accumulates == pytest.approx(10 * 50 * 20 * 0.04) and found.populations["e"].activations


def test_plastic_projections(monkeypatch):
    monkeypatch.setattr(graphs, "WINDOW_VALUES", 200)
    net, x = start()
    h, delta = net.population("h", size=4, neuron=snn.LIF()), snn.Delta()
    rule = snn.STDP(tau_pre=20 * ms, tau_post=20 * ms, a_plus=1.0, a_minus=0.1, w_max=9.0)
    net.connect(x, h.excitatory, name="learns", synapse=delta, weight=0.0, p=0.5, plasticity=rule)
    depressing = snn.TsodyksMarkram(U=0.5, tau_rec=10 * ms, tau_fac=1 * ms)
    net.connect(x, h.excitatory, name="tires", synapse=delta, weight=9.0, short_term=depressing)
    model, sent = reference(net), spikes()
    found, fan_out = snn.profile(model, sent), model.connections("learns").sources.bincount(minlength=6)
    assert found.projections["learns"].accumulates == (sent * fan_out).sum() / 2
    assert found.projections["tires"].multiply_accumulates == sent.sum() * 4 / 2
    run = model({"x": sent}, count="h")
    assert found.populations["h"].activations == run.counts["h"].sum() / 2 != 0
    reset = model.reset_state(run.state, [1])
    again = model({"x": sent}, reset).state["learns.weight"]
    assert torch.equal(again[1], run.state["learns.weight"][1]) and not torch.equal(again[0], reset["learns.weight"][0])


def test_slices_and_stimuli(monkeypatch):
    monkeypatch.setattr(graphs, "WINDOW_VALUES", 300)
    net, options = snn.Network("sliced", dt=1 * ms), {"synapse": snn.Delta(), "weight": 1 * snn.mV}
    e = net.population("e", size=12, neuron=snn.LIF())
    net.inject(e[:6], snn.Step(np.array([[2.0], [4.0]]) * snn.nA, start=5 * ms), name="pulse")
    net.connect(e[[7, 1, 3]].spikes, e[6:].excitatory, name="dense", delay=2 * ms, **options)
    drawn = {"connectivity": snn.FixedIndegree(2), "delay": snn.Uniform(1 * ms, 4 * ms)}
    net.connect(e[2:8].spikes, e[[11, 9]].inhibitory, name="sparse", **drawn, **options)
    net.poisson(e[8:].excitatory, name="burst", sources=5, rate=snn.Step(100 * snn.Hz, stop=17 * ms), **options)
    net.output("y", snn.readouts.SpikeCount(source=e[:4].spikes, classes=3, name="out"))
    model = reference(net)
    found, sent = snn.profile(model, steps=40), model({}, steps=40, seed=0, record=["e.spikes"]).recordings["e.spikes"]
    valid = torch.ones(40, 2, dtype=bool)
    assert found.projections["dense"].accumulates == 6 * sent[:-2, :, [7, 1, 3]].sum() / 2 != 0
    assert found.projections["dense"].activation_sparsity == pytest.approx(1 - sent[..., [7, 1, 3]].mean().item())
    assert found.projections["sparse"].accumulates == slow_count(model, "sparse", sent, valid) != 0
    assert found.projections["burst"].accumulates == pytest.approx(4 * 5 * 100 * 0.017)
    assert found.projections["out_projection"].accumulates == 3 * sent[..., :4].sum() / 2
    # A reset leaves the clock, and so the stimulus, running.
    state = model.reset_state(model({}, steps=10).state, [0])
    assert state["e.voltage"][0].unique().tolist() == [-65] and state.completed_steps == 10


@pytest.mark.parametrize(
    ("data", "message"),
    [([], "no batch"), (np.zeros((3, 1, 6)), "got ndarray"), (torch.full((3, 1, 6), torch.nan), "not finite")],
)
def test_bad_input_is_refused(data, message):
    with pytest.raises(snn.SnnError, match=message):
        snn.profile(reference(layer()), data)


def test_the_command_prints_the_same_figures(tmp_path, capsys):
    model, x = reference(layer(), seed=2), spikes()
    np.save(tmp_path / "x.npy", x.numpy())
    np.savez(tmp_path / "data.npz", features=x.numpy(), labels=np.arange(2))
    command = ["profile", str(model.save(tmp_path / "m.ckpt")), "--backend", "reference", "--accumulate-pj", "2"]
    expected = snn.profile(model, x, accumulate_pj=2)
    main([*command, "--input-file", str(tmp_path / "x.npy")])
    assert capsys.readouterr().out == f"{expected}\n"
    snapshot = ["--dataset-file", str(tmp_path / "data.npz"), "--dataset-encoder", "prebinned-spikes", "--t-ms", "30"]
    main([*command, *snapshot, "--n-batch", "1", "--json"])
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_json()))
