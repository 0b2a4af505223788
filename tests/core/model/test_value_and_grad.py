import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import snn
from snn import Learnable, ms
from tests.core.networks import layer, spikes


@pytest.fixture
def model(backend, device):
    return snn.Model(snn.compile(layer(snn.ALIF(tau_mem=Learnable(15 * ms)))), backend=backend).to(device)


@pytest.fixture
def batch(device):
    def draw(seed, size=4):
        labels = torch.randint(3, (size,), generator=torch.Generator().manual_seed(seed))
        return spikes(12, size, density=0.3, seed=seed).to(device), labels.to(device)

    return draw


def logits(model, x):
    return model({"x": x}).outputs["y"]


def train(module, loss, batches, whole):
    """Every step's value and gradients, with the buffers at the end."""
    module, seen = copy.deepcopy(module), []
    torch.manual_seed(0)
    optimizer, step = (
        torch.optim.Adam(module.parameters(), 0.01),
        snn.value_and_grad(module, lambda *a: loss(module, *a)),
    )
    for arguments in batches:
        optimizer.zero_grad()
        if whole:
            value, gradients = step(*arguments)
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        else:
            value = loss(module, *arguments)
            (value[0] if isinstance(value, tuple) else value).backward()
        seen.append((value, [p.grad for p in module.parameters()]))
        optimizer.step()
    return seen, list(module.buffers())


def assert_trains_as_backward(module, loss, batches, tolerance=0):
    found, expected = (train(module, loss, batches, whole) for whole in (True, False))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_it_trains_bit_for_bit_as_backward_does(model, batch, repeats):
    def loss(model, x, labels, weight):
        run = model({"x": x}, count="h")
        scores = run.outputs["y"]
        return cross_entropy(scores, labels) + weight * run.counts["h"].mean(), scores, scores.argmax(1)

    batches = [(*batch(i, 3 if i % 5 == 4 else 4), 0.1 if i < 10 else 0.5) for i in range(16)]
    with warnings.catch_warnings(action="error"):
        assert_trains_as_backward(model, loss, batches)
    assert repeats


class Front(nn.Module):
    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.front = nn.Sequential(nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.2))
        self.unused, self.head = nn.Parameter(torch.ones(2)), nn.Linear(3, 3)
        self.head.bias.requires_grad_(False)
        net = layer(synapse=snn.Direct(), signal_type="continuous", recurrent=False)
        self.spiking = snn.Model(snn.compile(net), backend=backend)

    def forward(self, x):
        return self.head(logits(self.spiking, 20 * self.front(x.float().permute(1, 2, 0)).permute(2, 0, 1)))


def test_dropout_and_running_statistics_advance_once_a_call(backend, device, batch, repeats):
    module = Front(backend).to(device)
    assert_trains_as_backward(module, lambda m, x, y: cross_entropy(m(x), y), [batch(i) for i in range(6)], 1e-4)
    assert repeats


def test_it_follows_held_parameters_and_tensors_changed_in_place(model, batch, device, repeats):
    weight, strength = model.parameter("x_h.weight"), torch.ones((), device=device)

    def loss(x, labels):
        return cross_entropy(logits(model, x), labels) + strength * weight.square().sum()

    step = snn.value_and_grad(model, loss)
    for turn in range(6):
        strength += 1
        value, gradients = step(*batch(turn))
        expected = loss(*batch(turn))
        torch.testing.assert_close((value, gradients[weight]), (expected, *torch.autograd.grad(expected, weight)))
        del expected
    assert repeats and weight.grad is None


def test_an_earlier_loss_may_still_be_held(model, batch, repeats):
    def loss(x, labels):
        return cross_entropy(logits(model, x), labels)

    held, step = loss(*batch(0)), snn.value_and_grad(model, loss)
    held.backward()
    for _ in range(5):
        value, gradients = step(*batch(0))
        torch.testing.assert_close((value, *gradients.values()), (held, *(p.grad for p in model.parameters())))


def test_it_follows_changes_to_the_module(backend, device, batch, repeats):
    module = Front(backend).to(device)
    module.front[3].p, module.again = 0.0, module.head  # a layer that is registered twice

    def loss(x, labels):
        return cross_entropy(module(x), labels)

    step = snn.value_and_grad(module, loss)
    for change in (
        module.train,
        module.front[1].eval,
        lambda: module.load_state_dict({k: 2 * x for k, x in module.state_dict().items()}, assign=True),
        lambda: module.head.weight.register_hook(lambda gradient: 0 * gradient),
    ):
        change()
        wanted = [module.front[0].weight, module.head.weight]
        for turn in range(6):
            value, gradients = step(*batch(turn))
            expected = loss(*batch(turn))
            found = value, *(gradients[p] for p in wanted)
            torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected, wanted)), rtol=1e-4, atol=1e-4)
        assert module.head.weight is wanted[1]
    assert repeats


@pytest.mark.filterwarnings("error")
def test_large_inputs(backend, device, repeats):
    model = snn.Model(snn.compile(layer(width=700)), backend=backend).to(device)
    data = spikes(20, 80, 700, 0.03).to(device)
    assert_trains_as_backward(model, lambda m, x: logits(m, x).square().mean(), [(x,) for x in data.split(10, 1)])
    assert repeats


def test_gradients_pass_through_arguments(model, batch):
    weight = model.parameter("x_h.weight")
    step = snn.value_and_grad(model, lambda w: w.square().sum())
    for _ in range(6):
        torch.testing.assert_close(step(2 * weight)[1][weight], 8 * weight)


@pytest.mark.parametrize("backend", ["cpu"])
def test_it_follows_a_variable_and_a_setting_that_change_now_and_then(model, batch):
    criterion, x, labels = nn.CrossEntropyLoss(), *batch(0)

    def loss(inputs):
        run = model(inputs, count="h")
        return criterion(run.outputs["y"], labels) + strength * run.counts["h"].mean()

    step, weight = snn.value_and_grad(model, loss), model.parameter("x_h.weight")
    for call in range(24):
        strength, criterion.label_smoothing = call // 10, call // 7 / 10
        value, gradients = step({"x": x})
        expected = loss({"x": x})
        assert torch.equal(value, expected) and torch.equal(gradients[weight], *torch.autograd.grad(expected, weight))


def test_it_works_on_every_backend(model, batch):
    assert_trains_as_backward(model, lambda m, x, y: cross_entropy(logits(m, x), y), [*map(batch, range(6))])


def test_mistakes_are_named():
    model, x = snn.Model(snn.compile(layer()), backend="reference"), spikes()
    for function, arguments, message in [
        (lambda x: logits(model, x), [x], r"one element.*shape \(2, 3\)"),
        (lambda x: 1.0, [x], "one element.*float"),
        (lambda x: logits(model, x).sum().detach(), [x], "depends on no parameter"),
    ]:
        with pytest.raises(snn.SnnError, match=message):
            snn.value_and_grad(model, function)(*arguments)
    with pytest.raises(snn.SnnError, match="Module and a function"):
        snn.value_and_grad(logits, model)


def test_lazy_parameters_and_sparse_buffers_are_accepted():
    module, x = torch.nn.LazyLinear(2), torch.ones(1, 3)
    step = snn.value_and_grad(module, lambda x: module(x).sum())
    for turn in range(12):
        if turn == 6:
            module.register_buffer("sparse", torch.eye(3).to_sparse())
        assert torch.equal(step(x)[1][module.weight], torch.ones(2, 3))
