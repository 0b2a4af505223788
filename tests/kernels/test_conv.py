"""Convolution and pooling, against `torch.nn.functional` and against the reference backend."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import snn
from snn.kernels import Conv2d, Group, Identity, Link, Pool2d, Program
from snn.kernels.links.conv import cudnn_settings
from snn.kernels.scan import schedule_of
from tests.kernels.programs import assert_agree, fill, lif


def relay(name, size):
    return Group(size, lambda state, drives, _: ({}, {f"{name}.s": sum(drives.values())}), (), (f"{name}.s",))


def random_conv(rng):
    """A kind, and the same map in PyTorch."""
    groups = rng.choice([1, 1, 1, 2, 3])
    size, stride, padding, dilation = (
        (rng.choice(sizes), rng.choice(sizes)) for sizes in ([1, 2, 3, 5], [1, 1, 1, 2, 3], [0, 0, 1, 4], [1, 1, 1, 2])
    )
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, p, d in zip(size, padding, dilation, strict=True)]
    shape = (
        groups * rng.choice([1, 2, 5, 16, 23]),
        least[0] + rng.choice([0, 3, 9]),
        least[1] + rng.choice([0, 5, 14, 70]),
    )
    kind = Conv2d(shape, groups * rng.choice([1, 3, 16, 20, 40, 150]), size, stride, padding, dilation, groups)
    return kind, lambda x, weight: F.conv2d(x, weight, None, stride, padding, dilation, groups)


def random_pool(rng):
    """Many have the usual windows, 2 x 2 and side by side, which have loops of their own."""
    size, operation = (rng.choice([1, 2, 2, 3]), rng.choice([1, 2, 2, 3])), rng.choice(["max", "max", "sum", "mean"])
    stride = rng.choice([None, None, (1, 1), (2, 2), (1, 4)])
    size, stride = ((2, 2), None) if rng.random() < 0.4 else (size, stride)
    shape = rng.choice([1, 3, 12]), size[0] + rng.choice([0, 1, 6]), size[1] + rng.choice([0, 3, 30, 67])
    scale, pool = math.prod(size) if operation == "sum" else 1, F.max_pool2d if operation == "max" else F.avg_pool2d
    return Pool2d(shape, size, operation, stride), lambda x: scale * pool(x, size, stride)


def alone(kind, copies=1):
    """A program whose only result is the link's product. Copies of the link add to one drive."""
    links = {f"in{i}": Link("x", "a", kind=kind, drive="in") for i in range(copies)}
    return Program({"x": math.prod(kind.shape)}, {"a": relay("a", math.prod(kind.out_shape))}, links, ("a.s",))


def check_against(function, kind, rng, backend, device):
    """Each sample has its own density, so that one call takes several algorithms. All sums here are exact."""
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    case = fill(alone(kind, rng.choice([1, 2])), 2, 4)
    active = torch.rand(case.inputs["x"].shape, generator=generator) < torch.tensor([0, 0.03, 0.2, 0.95])[:, None]
    counts = active * torch.randint(1, 4, active.shape, generator=generator)
    x = rng.choice([active, counts.to(torch.uint8), counts / 2 - active * 1.25, counts.float()])
    case = replace(case, inputs={"x": x}).to(device)
    found = case.run(backend).recorded["a.s"]
    d_drive = torch.randint(-4, 5, found.shape, generator=generator).float()
    if found.requires_grad:
        found.backward(d_drive.to(device))

    images = x.double().view(-1, *kind.shape).requires_grad_()
    weights = {name: w.detach().cpu().double().requires_grad_() for name, w in case.weights.items()}
    expected = sum(function(images, *([weights[k]] if weights else [])) for k in case.program.links).view(found.shape)
    expected.backward(d_drive.double())
    pairs = [(found, expected), *((case.weights[name].grad, w.grad) for name, w in weights.items())]
    pairs += [(case.inputs["x"].grad, images.grad.view(x.shape))] if x.is_floating_point() else []
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach().float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("make", [random_conv, random_pool])
def test_random_shapes_on_the_cpu_match_pytorch(make, threads):
    for seed in range(60):
        rng = random.Random(seed)
        threads(1 + seed % 2)
        kind, function = make(rng)
        check_against(function, kind, rng, "cpu", "cpu")


@pytest.mark.parametrize(("sources", "channels", "groups"), [(32, 32, 32), (20, 40, 20), (18, 12, 6), (17, 17, 17)])
def test_narrow_groups_on_the_cpu_match_pytorch(sources, channels, groups):
    kind = Conv2d((sources, 6, 7), channels, 3, padding=1, groups=groups)
    for seed in range(4):
        check_against(lambda x, w: F.conv2d(x, w, padding=1, groups=groups), kind, random.Random(seed), "cpu", "cpu")


@pytest.mark.parametrize("make", [random_conv, random_pool])
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_random_shapes_on_the_other_backends_match_pytorch(make, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    rngs = [random.Random(seed) for seed in range(60)]
    small = [(rng, *pair) for rng in rngs if math.prod((pair := make(rng))[0].out_shape) < 400]
    assert len(small) >= 8
    for rng, kind, function in small[:12]:
        check_against(function, kind, rng, backend, device)


def network(operation="max", delay=0, cycle=False):
    """Convolution, cells, pooling, convolution, cells and a dense layer. A cycle can run through all but the last."""
    first, pool = Conv2d((2, 8, 9), 3, 3), Pool2d((3, 6, 7), 2, operation)
    second = Conv2d((3, 3, 3), 4, 2, padding=1)
    groups = {"a": lif("a", 126), "p": relay("p", 27), "b": lif("b", 64), "c": lif("c", 5)}
    links = {"xa": Link("x", "a", delay, first), "ap": Link("a.s", "p", delay, pool)}
    links |= {"pb": Link("p.s", "b", 2 * delay, second), "bc": Link("b.s", "c")}
    if cycle:
        links |= {"aa": Link("a.s", "a", 2, Conv2d((3, 6, 7), 3, 3, padding=1)), "ba": Link("b.s", "a", 1)}
    case = fill(Program({"x": 144}, groups, links, ("a.s", "b.s", "c.v")), 5, 3, density=0.15)
    return replace(case, weights={name: 4 * w if w.ndim == 4 else w for name, w in case.weights.items()})


@pytest.mark.parametrize(
    ("operation", "delay", "cycle", "budget"),
    [("max", 0, False, None), ("max", 1, False, 1), ("max", 0, True, 1), ("max", 2, True, None), ("mean", 1, True, 1)],
)
def test_a_network_matches_the_reference(operation, delay, cycle, budget, backend, device):
    case = network(operation, delay, cycle)
    expected = case.everything("reference")
    assert expected["recorded", "b.s"].any() and all(expected["d_weights", name].any() for name in case.weights)
    assert_agree(case.everything(backend, device, memory_budget=budget), expected)


@pytest.mark.parametrize("shape", [(9, 7, 35), (3, 4, 64), (20, 2, 3)])
def test_the_gradient_of_pooled_spikes_goes_to_the_first_that_fired(shape, backend, device):
    pool, size = Pool2d(shape, 2, "max"), math.prod(shape)
    groups = {"a": lif("a", size), "p": relay("p", math.prod(pool.out_shape))}
    links = {"xa": Link("x", "a", kind=Identity()), "ap": Link("a.s", "p", kind=pool)}
    case = fill(Program({"x": size}, groups, links, ("p.s",)), 3, 2, continuous=("x",))
    assert_agree(case.everything(backend, device), case.everything("reference"))


@pytest.mark.parametrize("size", [2, 3])
def test_a_maximum_treats_nan_and_infinity_as_pytorch_does(size, backend, device):
    choices = torch.tensor([float("nan"), -math.inf, -math.inf, -math.inf, math.inf, 0.0, -1.0])
    x = choices[torch.randint(7, (2, 3, 2 * 6 * 40), generator=torch.Generator().manual_seed(0))]
    case = replace(fill(alone(Pool2d((2, 6, 40), size, "max")), 2, 3), inputs={"x": x})
    found, expected = case.everything(backend, device), case.everything("reference")
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_a_samples_result_depends_on_no_batch_chunk_thread_or_type(threads):
    """These weights are off the binary grid, so any change in the order of a sum would show."""
    generator = torch.Generator().manual_seed(0)
    case = fill(alone(Conv2d((30, 12, 13), 40, 3, padding=1)), 4, 7)
    x = torch.rand(4, 7, 30 * 12 * 13, generator=generator) < torch.linspace(0.02, 0.9, 7)[:, None]
    weights = {"in0": torch.randn(40, 30, 3, 3, generator=generator)}

    def run(x, **options):
        start = {"a": case.state["a"][:, :1]}
        return replace(case, inputs={"x": x}, weights=weights, state=start).run("cpu", **options).recorded["a.s"]

    threads(1)
    expected = run(x)
    threads(3)
    assert torch.equal(run(x), expected) and torch.equal(run(x.float(), memory_budget=1), expected)
    assert torch.equal(torch.cat([run(x[:, b : b + 1]) for b in range(7)], 1), expected)


@pytest.mark.parametrize(("asked", "given"), [("ieee", "ieee"), ("none", "ieee"), ("tf32", "tf32")])
def test_cudnn_is_as_precise_as_matrix_products(asked, given):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before, usual = (cudnn.conv.fp32_precision, cudnn.deterministic), matmul.fp32_precision
    matmul.fp32_precision = asked
    try:
        with cudnn_settings(torch.device("cuda")):
            assert (cudnn.conv.fp32_precision, cudnn.deterministic) == (given, True)
    finally:
        matmul.fp32_precision = usual
    assert (cudnn.conv.fp32_precision, cudnn.deterministic) == before


def test_a_captured_call_follows_its_weights():
    net = snn.Network("captured", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 4, 9, 9), signal_type="spikes")
    for name, shape, groups in ("a", (4, 7, 7), 4), ("b", (5, 1, 1), 1):
        cells = net.population(name, shape=shape, neuron=snn.Leaky(beta=0.5))
        convolution = snn.Conv2d(3, groups=groups)
        net.connect(x, cells.excitatory, name=f"to_{name}", synapse=snn.Delta(), connectivity=convolution)
        x = snn.ops.pool(cells.spikes, size=2, operation="max", name="pooled") if name == "a" else cells.spikes
    net.output("y", snn.readouts.SpikeCount(source=x, classes=2, name="out"))
    models = [snn.Model(snn.compile(net), backend=backend) for backend in ("cpu", "reference")]
    for call in range(6):
        found = []
        for model in models:
            generator = torch.Generator().manual_seed(call)
            for parameter in model.parameters():
                parameter.data.copy_(torch.randint(-32, 64, parameter.shape, generator=generator) / 64)
            y = model({"x": torch.rand(6, 2, 4, 9, 9, generator=generator) < 0.2}).outputs["y"]
            found.append((y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))))
        assert all(gradient.any() for gradient in found[1])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_only_the_maximum_of_spikes_is_stored_as_spikes():
    assert "p.s" in schedule_of(network("max").program).binary
    assert "p.s" not in schedule_of(network("sum").program).binary
    assert not schedule_of(alone(Pool2d((1, 2, 2), 2, "max"))).binary


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conv2d((2, 4, 4), 3, 5), r"spans \(5, 5\) does not fit an image of \(4, 4\)"),
        (lambda: Conv2d((2, 4, 4), 3, 3, groups=2), "cannot be cut into 2 groups"),
        (lambda: Conv2d((2, 4, 4), 3, 3, stride=0), "stride must be .* at least 1; got 0"),
        (lambda: Conv2d((4, 4), 3, 3), r"must be \(channels, height, width\); got \(4, 4\)"),
        (lambda: Pool2d((2, 4, 4), 2, "median"), "one of max, sum, mean; got 'median'"),
        (lambda: Pool2d((2, 4, 4), 2, "max").weight_shape(32, 9), "cannot join 32 sources to 9 cells"),
        (lambda: Conv2d((2, 4, 4), 3, 3).weight_shape(31, 12), "cannot join 31 sources to 12 cells"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
