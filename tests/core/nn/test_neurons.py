import random

import numpy as np
import pytest
import torch

import snn
from snn import Learnable, SnnError, ms
from snn.nn import Neurons, Recurrent
from tests.core.networks import reference, start


def drive(*shape, scale=1.0, seed=0):
    return scale * torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def plain_loop(x, beta, threshold=1.0):
    """A hard-reset cell with the arctangent surrogate, in ordinary PyTorch."""
    v, spikes = torch.zeros_like(x[0]), []
    for step in x:
        v = beta * v + step
        smooth = torch.atan(torch.pi * (v - threshold)) / torch.pi
        spikes.append((v > threshold).to(x.dtype) + (smooth - smooth.detach()))
        v = v * (1 - spikes[-1].detach())
    return torch.stack(spikes)


def assert_same_run(ours, theirs, our_sources, their_sources):
    assert theirs.any() and torch.equal(ours, theirs)
    weights = drive(*theirs.shape, seed=1).to(theirs) - 0.5
    found = (torch.autograd.grad(y, x, weights) for y, x in ((ours, our_sources), (theirs, their_sources)))
    for own, other in zip(*found, strict=True):
        torch.testing.assert_close(own.view_as(other), other, rtol=0, atol=1e-4 * float(other.abs().max()))


def in_random_order(x, pick):
    """The same values, with the axes in any order in memory, and perhaps with gaps."""
    order = pick.choice([range(x.ndim), [0, 1, *range(3, x.ndim), 2], pick.sample(range(x.ndim), x.ndim)])
    stored = x.permute(*order).contiguous()
    if pick.random() < 0.2:
        stored = stored.repeat_interleave(2, -1)[..., ::2]
    return stored.permute(*np.argsort(order))


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_memory_order_and_sharing_of_constants_gives_the_plain_loop(seed):
    pick = random.Random(seed)
    cells = pick.choice([(1,), (7,), (3, 5), (6, 16, 16), (4, 9, 33), (2, 4, 16, 16), (2048,)])
    x = in_random_order(drive(6, pick.choice([1, 3]), *cells, seed=seed), pick).requires_grad_()
    beta, threshold = (0.4 + 0.5 * drive(*(pick.choice([1, n]) for n in cells), seed=k) for k in (1, 2))
    layer = Neurons(snn.Leaky(Learnable(beta), threshold=threshold, reset="hard"))
    beta.requires_grad_()
    assert_same_run(layer(x), plain_loop(x, beta, threshold), [x, layer.beta], [x, beta])


@pytest.mark.parametrize(
    ("given", "shape", "expected"),
    [(0.8, (), ()), (0.8, 4, (4, 1, 1)), (0.8, (4, 4, 4), (4, 4, 4)), (torch.linspace(0.5, 0.9, 4), (), (4, 1, 1))],
    ids=["shared", "channel", "cell", "a row is by channel"],
)
def test_a_learnable_constant_is_a_parameter_before_the_first_call(given, shape, expected, backend, device):
    layer = Neurons(snn.Leaky(Learnable(given), reset="hard"), shape, backend=backend).to(device)
    assert list(layer.state_dict()) == ["beta"] and layer.beta.numel() == np.prod(expected)
    x, beta = drive(5, 2, 4, 4, 4).to(device), layer.beta.detach().view(expected).requires_grad_()
    assert_same_run(layer(x), plain_loop(x, beta), [layer.beta], [beta])


def test_a_channels_last_tensor_is_read_and_written_in_its_own_order():
    x = drive(10, 8, 12, 12).to(memory_format=torch.channels_last).unflatten(0, (5, 2)).requires_grad_()
    y = Neurons(snn.Leaky(torch.linspace(0.5, 0.9, 8)))(x)
    (d_x,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.stride() == d_x.stride() == x.stride()


def test_a_static_image_can_be_expanded_over_time():
    image = drive(2, 3, 16, 16).requires_grad_()
    x = image.expand(8, *image.shape)
    assert_same_run(Neurons(snn.Leaky(0.9, reset="hard"))(x), plain_loop(x, 0.9), [image], [image])


class Charging(snn.Neuron):
    """It takes only a current, and its spikes are graded."""

    tau: snn.Quantity = snn.constant(5 * ms)

    def initial(self, c):
        return {"voltage": c.tau * 0.1}

    def step(self, state, drive, c, spike):
        v = state.voltage + (drive.current - state.voltage) * (c.dt / c.tau)
        return {"voltage": v * (1 - spike(v - 1).detach()), "spikes": spike(v - 1) * v}


CELLS = [
    (snn.LIF(tau_mem=Learnable(10 * ms), refractory=2 * ms), snn.ExponentialCurrent(tau=Learnable(3 * ms))),
    (snn.COBA_LIF(), None),
    (snn.ALIF(adaptation_mv=Learnable(1.0)), None),
    (snn.AdLIF(), None),
    (snn.AdEx(), None),
    (snn.Izhikevich(b=Learnable(0.2)), None),
    (snn.IF(), None),
    (Charging(tau=Learnable(5 * ms)), None),
]


@pytest.mark.parametrize("recurrent", [False, True], ids=["Neurons", "Recurrent"])
@pytest.mark.parametrize(("cell", "synapse"), CELLS, ids=[type(cell).__name__ for cell, _ in CELLS])
def test_a_layer_is_a_population_behind_an_identity_matrix(cell, synapse, recurrent):
    options = {"synapse": synapse, "dt": 0.5 * ms}
    layer = Recurrent(5, cell, **options) if recurrent else Neurons(cell, 5, **options)
    x = drive(40, 2, 5, scale=8).requires_grad_()
    net, source = start(5, dt=0.5, signal_type="continuous")
    h = net.population("h", size=5, neuron=cell)
    net.connect(source, h.excitatory, name="x_h", synapse=layer.synapse, weight=torch.eye(5))
    if recurrent:
        net.connect(h.spikes, h.excitatory, name="h_h", synapse=layer.synapse, weight=layer.weight)
    net.output("y", h.spikes)
    model = reference(net)
    ours, theirs = layer(x), model({"x": x}).outputs["y"]
    torch.testing.assert_close(ours, theirs)
    assert 0 < theirs.count_nonzero() < theirs.numel()
    ours.sum().backward()
    d_x, x.grad = x.grad, None
    theirs.sum().backward()
    pairs = [(d_x, x.grad)] + [(layer.weight.grad, model.parameter("h_h.weight").grad) for _ in range(recurrent)]
    for name in cell.learnable:
        own = getattr(layer, f"log_{name}" if cell.rules[name].sign == "positive" else name)
        pairs.append((own.grad, model.parameter(f"h.{name}").grad))
    for own, other in pairs:
        torch.testing.assert_close(own, other, rtol=0, atol=1e-3 * float(other.abs().max()))


def test_a_recurrent_layer_gives_the_plain_loop(backend, device):
    weight = ((drive(6, 6) - 0.5) * 16).round() / 16
    layer = Recurrent(6, snn.IF(reset="hard"), weight=weight, allow_autapses=True, backend=backend).to(device)
    x = ((drive(20, 2, 6) * 12).round() / 16).to(device)
    v, spikes = 0, [torch.zeros_like(x[0])]
    for step in x:
        v = v + step + spikes[-1] @ weight.to(device)
        spikes.append((v > 1).float())
        v = v * (1 - spikes[-1])
    assert torch.equal(layer(x), torch.stack(spikes[1:])) and not torch.equal(layer(x), Neurons(layer.cell)(x))


LAYERS = {
    "maps": (lambda **more: Neurons(snn.AdLIF(), synapse=snn.ExponentialCurrent(), **more), (3, 4, 4)),
    "noise": (lambda **more: Neurons(snn.LIF(noise_mv=3.0), **more), (5,)),
    "delayed": (lambda **more: Recurrent(5, snn.ALIF(), delay=4 * ms, **more), (5,)),
    "sparse": (lambda **more: Recurrent(5, snn.LIF(), connectivity=snn.FixedIndegree(2), **more), (5,)),
    "learned delays": (lambda **more: Recurrent(5, snn.LIF(), delay=Learnable(2.5 * ms, high=5 * ms), **more), (5,)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_run_split_in_two_equals_the_whole_run(kind, tmp_path):
    make, cells = LAYERS[kind]
    layer, x = make(), drive(20, 2, *cells, scale=6).requires_grad_()
    with torch.random.fork_rng():
        whole, last = layer(x, return_state=True)
    first, state = layer(x[:3], return_state=True)
    second, final = layer(x[3:], state, return_state=True)
    assert final["voltage"].shape == (2, *cells) and torch.equal(final["voltage"], last["voltage"])
    sources = [x, *layer.parameters()]
    assert_same_run(torch.cat([first, second]), whole, sources, sources)
    snn.save_runtime_state(tmp_path / "state.npz", state)
    assert torch.equal(layer(x[3:], snn.load_runtime_state(tmp_path / "state.npz")), second)


def test_a_starting_voltage_is_used_and_gets_a_gradient():
    voltage = drive(2, 3, 4).requires_grad_()
    y = Neurons(snn.Leaky(0.5), spiking=False)(torch.zeros(3, 2, 3, 4), {"voltage": voltage})
    assert torch.equal(y[-1], voltage / 8)
    assert torch.equal(torch.autograd.grad(y.sum(), voltage)[0], torch.full_like(voltage, 0.875))


def test_constants_are_drawn_for_each_channel_and_kept_within_bounds():
    cell = snn.Leaky(Learnable(snn.Uniform(0.5, 1.0)), threshold=snn.Uniform(0.8, 1.2))
    layer, x = Neurons(cell, 6), drive(10, 2, 6, 3)
    assert len(layer.beta.unique()) == len(layer.constant("threshold").unique()) == 6
    assert torch.equal(layer(x), Neurons(cell, 6)(x)) and not torch.equal(layer.beta, Neurons(cell, 6, seed=1).beta)
    for sign, bound in ((1, 0), (-1, 1)):
        layer.zero_grad()
        (sign * layer(x).sum()).backward()
        torch.optim.SGD(layer.parameters(), lr=1e3).step()
        assert (layer.beta == bound).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("cell", [snn.Leaky(0.9, reset="hard"), snn.LIF(refractory=2 * ms)], ids=repr)
def test_a_bad_input_makes_its_cell_nan_from_then_on(cell, value, backend, device):
    x = drive(6, 2, 3, 16, scale=20).to(device)
    x[2, 1, 0, 5] = value
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[2:, 1, 0, 5] = True
    assert torch.equal(Neurons(cell, backend=backend)(x).isnan(), expected)


@pytest.mark.parametrize("name", ["threshold", "weight"])
def test_a_nan_parameter_shows_even_if_no_cell_fires(name):
    layer = Recurrent(4, snn.IF(threshold=Learnable(1.0), reset="hard"))
    getattr(layer, name).data.view(-1)[1] = torch.nan
    assert layer(torch.zeros(3, 2, 4)).isnan().all()


def state_of(layer, *shape):
    return layer(torch.ones(shape), return_state=True)[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Neurons(snn.IF())(torch.ones(4, 10)), r"\(time, batch, \.\.\.\), got \(4, 10\); the time axis"),
        (lambda: Neurons(snn.IF())(torch.ones(0, 4, 10)), "empty axis"),
        (lambda: Neurons(snn.IF())(torch.ones(()).expand(10**6, 10**3, 10**3)), "past the limit"),
        (lambda: Neurons(snn.IF())(np.ones((2, 2, 2))), "dense tensor.*ndarray"),
        (lambda: Neurons(snn.Leaky(Learnable(0.9)), 12)(torch.ones(4, 12, 9, 9)), r"beta has shape \(12,\).*\(9, 9\)"),
        (lambda: Recurrent(8, snn.IF())(torch.ones(4, 8)), r"\(time, batch, 8\), got \(4, 8\); the time axis"),
        (lambda: Recurrent(8, snn.IF())(torch.ones(4, 2, 9)), r"\(time, batch, 8\), got \(4, 2, 9\)"),
        (lambda: Recurrent(8, snn.Leaky(torch.ones(3))), r"beta has shape \(3,\).*\(8,\)"),
        (lambda: Recurrent(snn.IF(), 8), "size of Recurrent"),
        (lambda: Recurrent(8, snn.IF(), wieght=1), "did you mean 'weight'"),
        (lambda: Recurrent(8, snn.LeakyIntegrator()), "has no spikes"),
        (lambda: Neurons(snn.Leaky), "expected a neuron"),
        (lambda: Neurons(snn.IF(), 0), "shape of Neurons"),
        (lambda: Neurons(snn.IF(), output="membrane"), "voltage, spikes.*'membrane'"),
        (lambda: Neurons(snn.IF(), synapse=snn.AMPA()), "AMPA gives a conductance"),
        (lambda: Neurons(snn.Leaky(snn.Uniform(0.5, 1))), "beta is drawn, so give shape="),
        (lambda: Neurons(snn.IF(), backend="cpu")(torch.ones(2, 2, 2).double()), "computes in float32"),
        (lambda: (n := Neurons(snn.IF()))(torch.ones(2, 3, 4), state_of(n, 2, 2, 4)), r"\(3, 4\) on cpu, got \(2, 4\)"),
        (lambda: Neurons(snn.IF())(torch.ones(2, 2, 4), state_of(Neurons(snn.ALIF()), 2, 2, 4)), "ALIF"),
        (lambda: Neurons(snn.IF())(torch.ones(2, 2, 4), {"mem": torch.ones(2, 4)}), r"\['voltage'\], got 'mem'"),
        (lambda: Neurons(snn.IF())(torch.ones(2, 2, 4), torch.ones(2, 4)), "an earlier call's state"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(SnnError, match=message):
        call()
