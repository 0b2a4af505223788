import copy
import gc
import pickle
import weakref
from collections.abc import Mapping

import pytest
import torch
from torch import nn

import snn
from tests.core.networks import layer, reference, spikes


@pytest.fixture
def model(backend, device):
    return snn.Model(snn.compile(layer()), backend=backend).to(device)


@pytest.fixture
def x(device):
    return spikes(12, density=0.3).to(device)


def output(model, x):
    return model({"x": x}).outputs["y"]


class Sandwich(nn.Module):
    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.front, self.head = nn.Conv2d(1, 6, 3), nn.Linear(3, 2)
        net = layer(synapse=snn.Direct(), signal_type="continuous", recurrent=False)
        self.spiking = snn.Model(snn.compile(net), backend=backend)

    def forward(self, images):
        features = self.front(images).relu().mean((2, 3))
        return self.head(output(self.spiking, 20 * features.expand(10, -1, -1)))


def images(device):
    return torch.rand(4, 1, 5, 5, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_reach_a_front_end_and_a_head(mixed, backend, device):
    module = Sandwich(backend).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
        scores = module(images(device))
    scores.square().sum().backward()
    assert all(p.grad.any() and p.grad.isfinite().all() for p in module.parameters())


def test_it_runs_inside_a_compiled_module(backend, device):
    module, found = Sandwich(backend).to(device), []
    for call in (torch.compile(module, backend="eager"), module):
        scores = call(images(device))
        found.append([scores, *torch.autograd.grad(scores.sum(), module.parameters())])
    torch.testing.assert_close(*found)


def test_autocast_leaves_the_simulation_in_float32(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        run = model({"x": x.bfloat16()})
    assert run.state["h.voltage"].dtype == torch.float32
    assert torch.equal(run.outputs["y"], output(model, x))


def test_a_half_precision_model_keeps_float32_state(model, x):
    assert model.bfloat16()({"x": x}).state["h.voltage"].dtype == torch.float32


def test_it_trains_after_running_in_inference_mode(model, x):
    with torch.inference_mode():
        inferred = output(model, x)
    with torch.no_grad():
        assert torch.equal(output(model, x), inferred)
    trained = output(model, x)
    trained.sum().backward()
    assert torch.equal(trained, inferred) and model.parameter("x_h.weight").grad.any()


def test_any_layout_and_number_type_gives_the_same_output(model, x):
    expected = output(model, x)
    strided = x.float().permute(2, 1, 0).contiguous().permute(2, 1, 0)
    for same in (strided, x.long(), x.to(torch.uint8).repeat_interleave(2, 2)[..., ::2]):
        assert torch.equal(output(model, same), expected)
    assert expected.any()


def test_copies_are_equal_and_independent():
    model, x = reference(layer(p=0.8), seed=3), spikes()
    expected = output(model, x)
    loaded = snn.Model(model.bundle, backend="reference")
    loaded.load_state_dict(model.state_dict())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
    nn.init.zeros_(model.parameter("x_h.weight"))
    assert all(torch.equal(output(twin, x), expected) for twin in copies)
    assert list(model.state_dict()) == ["x_h:weight", "h_h:weight", "out_projection:weight"]


def test_float64_runs_in_float64_or_not_at_all():
    model = snn.Model(snn.compile(layer())).double()
    assert output(model, spikes().double()).dtype == torch.float64
    assert model.backend == "reference"
    with pytest.raises(ValueError, match="float64"):
        output(snn.Model(model.bundle, backend="cpu").double(), spikes())


def test_deleting_a_model_frees_its_memory(backend, device, x):
    model = snn.Model(snn.compile(layer()), backend=backend).to(device)
    output(model, x).sum().backward()
    held = [weakref.ref(item) for item in (model, model.parameter("x_h.weight"), model.bundle.graph)]
    del model
    gc.collect()
    assert [ref() for ref in held] == [None] * 3


@pytest.mark.parametrize("use_buffers", [False, True])
def test_a_masked_model_can_be_averaged(use_buffers):
    model, other = (snn.Model(snn.compile(layer(p=0.5)), seed=seed) for seed in (0, 1))
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers)
    average.update_parameters(model), average.update_parameters(other)
    model.load_weights({name: (weight + other.weights()[name]) / 2 for name, weight in model.weights().items()})
    torch.testing.assert_close(output(average, spikes()), output(model, spikes()))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_kept_loss_does_not_keep_its_input(frozen, model, x):
    for name in ("x_h.weight", "h_h.weight"):
        model.parameter(name).requires_grad_(not frozen)
    losses, inputs = [], []
    for _ in range(5):
        copied = x.float()
        inputs.append(weakref.ref(copied.untyped_storage()))
        losses.append(output(model, copied).square().mean())
        losses[-1].backward()
    del copied
    gc.collect()
    assert [ref() for ref in inputs] == [None] * 5


@pytest.mark.parametrize("backend", ["cpu"])
def test_a_second_backward_pass_needs_a_retained_graph_at_every_call(model, x):
    for _ in range(5):
        run = model({"x": x})
        run.outputs["y"].sum().backward(retain_graph=True)
        run.outputs["y"].sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            run.state["h.voltage"].sum().backward()


def test_readouts_of_a_frozen_network_each_have_a_backward_pass_at_every_call():
    net = layer()
    net.output("z", snn.readouts.SpikeCount(source=net.populations["h"].spikes, classes=2, name="other"))
    model = snn.Model(snn.compile(net))
    for name in ("x_h.weight", "h_h.weight"):
        model.parameter(name).requires_grad_(False)
    for turn in range(1, 6):
        run = model({"x": spikes(density=0.5)}, count="h")
        for value in run.outputs.values():
            value.sum().backward()
        assert torch.equal(model.parameter("other_projection.weight").grad[:, 0], turn * run.counts["h"].sum(0))


def test_a_state_is_a_mapping_of_its_variables():
    state = reference(layer())({"x": spikes()}).state
    assert isinstance(state, Mapping) and list(state) == ["h.voltage", "x_h.current", "h_h.current"]
    assert "h.voltage" in state and "h.spikes" not in state and len(state.values()) == 3
    assert dict(state)["h.voltage"] is state["h.voltage"] and state != state.detach()
