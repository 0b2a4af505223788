"""Every supported operation against PyTorch, and the errors for the rest."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from snn.kernels import Group, Identity, KernelError, Link, Program, scan
from snn.kernels.fused.schedule import Needs, Schedule
from snn.kernels.private.pytorch import Interceptor
from tests.kernels.programs import layer

FUNCTIONS = {
    "arithmetic": lambda x, c: torch.addcmul(3 - x, x, c, value=2) / (x * x + 1) - torch.sub(-x, c, alpha=2),
    "exp": lambda x, c: torch.exp(x * c),
    "expm1": lambda x, c: torch.expm1(x / 1000) + torch.expm1(x),
    "log": lambda x, c: torch.log(x.abs() + c) + torch.log1p(x * x / 1000),
    "roots": lambda x, c: (x * x + 1).sqrt() + (x * x + c).rsqrt() + (x.abs() + 1).reciprocal(),
    "powers": lambda x, c: x**3 + x.square() + (x.abs() + 1) ** -2 + (x.abs() + 1) ** 0.7 + (x * x + 1) ** 0.5,
    "tanh": lambda x, c: torch.tanh(x * c),
    "sigmoid": lambda x, c: torch.sigmoid(x * 30),
    "softplus": lambda x, c: functional.softplus(x, beta=8) + functional.softplus(x),
    "waves": lambda x, c: x.sin() * x.cos(),
    "steps": lambda x, c: x * (x.floor() + x.ceil() + x.sign()) + x.relu(),
    "clamps": lambda x, c: x.clamp(-1, 2) + x.clamp(min=0.5) + x.clamp(max=c) + x.clamp_min(-2),
    "extremes": lambda x, c: torch.maximum(x, c) * torch.minimum(x, -c),
    "logic": lambda x, c: torch.where((x > 0) & ~(x >= c) | (x == -4) ^ (x != 1), x, 2.0).masked_fill(x <= -3, 7),
    "lerp": lambda x, c: torch.lerp(x, x * x, c) + (x < c).float() * torch.ones_like(x) + x.detach(),
    "constants": lambda x, c: x * torch.erf(c) + (1 - torch.exp(-1 / c)) * x + torch.exp(c.detach()) * c * x,
}


def program_of(functions, size):
    def step(state, drives, constants):
        return {}, {name: f(drives[name], constants["c"]) for name, f in functions.items()}

    group = Group(size, step, (), tuple(functions), learned=("c",))
    links = {name: Link(f"x {name}", "g", kind=Identity()) for name in functions}
    return Program({f"x {name}": size for name in functions}, {"g": group}, links, tuple(functions))


def test_operations_and_their_adjoints_match_pytorch(backend, device):
    values, c = torch.linspace(-4, 4, 129), torch.linspace(0.3, 1.7, 129, device=device).requires_grad_()
    inputs = {f"x {name}": values.to(device, copy=True)[None, None].requires_grad_() for name in FUNCTIONS}
    state = {"g": torch.zeros(0, 1, 129, device=device)}
    found = scan(program_of(FUNCTIONS, 129), inputs, {}, {"c": c}, state, backend=backend).recorded
    expected = {name: function(inputs[f"x {name}"], c) for name, function in FUNCTIONS.items()}
    torch.testing.assert_close(found, expected, rtol=3e-6, atol=1e-6)
    leaves = inputs | {"c": c}
    gradients = (torch.autograd.grad(sum(r.values()).sum(), list(leaves.values())) for r in (found, expected))
    torch.testing.assert_close(*(dict(zip(leaves, g, strict=True)) for g in gradients), rtol=1e-5, atol=1e-5)


def test_the_cpu_exponential_is_within_two_ulp_and_keeps_special_values():
    x = torch.cat([torch.linspace(-87, 88, 20_001), torch.tensor([-torch.inf, -200, 200, torch.inf, torch.nan])])
    program, state = program_of({"y": lambda x, c: x.exp()}, len(x)), {"g": torch.zeros(0, 1, len(x))}
    y = scan(program, {"x y": x[None, None]}, {}, {"c": torch.ones(())}, state, backend="cpu").recorded["y"]
    torch.testing.assert_close(y[0, 0], x.double().exp().float(), rtol=2.4e-7, atol=0, equal_nan=True)


def test_expm1_is_accurate_near_zero_and_keeps_special_values(backend, device):
    small = torch.logspace(-30, 1.9, 500)
    x = torch.cat([small, -small, torch.tensor([0, -torch.inf, -200, 200, torch.inf, torch.nan])]).to(device)
    program, state = program_of({"y": lambda x, c: x.expm1()}, len(x)), {"g": x.new_zeros(0, 1, len(x))}
    y = scan(program, {"x y": x[None, None]}, {}, {"c": x.new_ones(())}, state, backend=backend).recorded["y"]
    exact, near = x.double().expm1().float(), ~(x > 1)  # a GPU's own exp loses digits on large arguments
    torch.testing.assert_close(y[0, 0][near], exact[near], rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(y[0, 0], exact, rtol=2e-5, atol=0, equal_nan=True)


def test_only_signals_that_must_be_0_or_1_take_the_binary_path():
    proven = {
        "step": lambda x, c: (x > c).float(),
        "gated": lambda x, c: (x > c).float().masked_fill(x > 5, 0) * (1 - (x < 2).float()),
    }
    others = {
        "ternary": lambda x, c: (x > c).float() - (x < -c).float(),
        "double": lambda x, c: (x > c).float() + (x > 2 * c).float(),
        "graded": lambda x, c: (x > c) * c,
        "clamped": lambda x, c: x.clamp(0, 1),
    }
    assert Schedule(program_of(proven | others, 2)).binary == proven.keys()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, c: torch.erf(x), "operation erf"),
        (lambda x, c: x - x.mean(), "operation mean"),
        (lambda x, c: x.flip(1), "operation flip"),
        (lambda x, c: x * c.sum(), "operation sum"),
        (lambda x, c: x + torch.randn_like(x), "operation randn_like"),
        (lambda x, c: x if x[0] > 0 else -x, "operation select"),
        (lambda x, c: (x * 2).add_(1), "in-place operation add_"),
        (lambda x, c: x**c, "exponent is a tensor"),
        (lambda x, c: x / x.shape[-1], "shape of a tensor"),
        (lambda x, c: x * (c / torch.tensor(float(x.numel()))), "shape of a tensor"),
        (lambda x, c: x.double(), "conversion to torch.float64"),
        (lambda x, c: x * torch.tensor([1.0, 2.0]), "not one of its constants"),
    ],
)
def test_an_unsupported_operation_is_named(function, named):
    with pytest.raises(KernelError, match=f"step of 'g' uses.* {named}"):
        Schedule(program_of({"y": function}, 2))


def test_a_plain_lif_keeps_one_value_a_step():
    assert Schedule(layer(3, 4, delay=1)).rules["a"].tape == 1


def test_generated_source_holds_no_name_from_the_program():
    pytest.importorskip("triton")
    from snn.kernels.cpu.emit import update_source
    from snn.kernels.gpu.sweep import Sweep

    name = 'marker"); import os #'
    work = Schedule(program_of({name: lambda x, c: x * c}, 2)).forward(Needs())
    (stage,) = work.stages
    for source in (
        update_source(stage.updates[0], dict.fromkeys(work.binary, 8)),
        Sweep(work, stage, torch.device("cpu")).source.text,
    ):
        assert "store" in source and "marker" not in source


def test_a_steps_numbers_go_to_a_device_only_once():
    """A copy from the host is not allowed while a CUDA graph is being captured."""
    sent, program, meta = [], program_of({"y": lambda x, c: 0.9 * x * c}, 2), torch.device("meta")

    class Watcher(Interceptor):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sent.extend(x for x in args if isinstance(x, torch.Tensor) and x.is_cpu and result.is_meta)
            return result

    table = Schedule(replace(program, groups={"g": replace(program.groups["g"], numbers_vary=True)})).tables["g"]
    for expected in (True, False):
        sent.clear()
        with Watcher():
            table.values({"c": torch.ones(2, device=meta)}, meta, pad=False)
        assert bool(sent) == expected
