"""Transposes that skip the cells whose surrogate derivative is zero, or that round to bfloat16 under autocast."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import snn
from snn.kernels import Group, Link, Masked, Program
from snn.kernels.cpu.processor import HAS_AVX512, HAS_BFLOAT16
from snn.kernels.fused.schedule import Schedule
from snn.kernels.links import Dense
from tests.kernels.programs import assert_agree, fill

BACKWARDS = {
    "boxcar": lambda g, u, w: g * (u.abs() < w),
    "triangle": lambda g, u, w: g * (1 - u.abs() / w).clamp(min=0) / w,
    "parabola": lambda g, u, w: g * torch.relu(w - u.abs()) ** 2,
    "chosen": lambda g, u, w: torch.where(u.abs() < w, g * torch.cos(u), 0.0),
    "filled": lambda g, u, w: g.masked_fill((u < -w) | (u > w), 0.0),
    "one minus": lambda g, u, w: g * (1 - (u.abs() > w).float()),
    "leaky boxcar": lambda g, u, w: g * ((u.abs() < w) + 0.01),
    "sum": lambda g, u, w: g * (u.abs() < w) + g * torch.exp(-u * u),
    "gaussian": lambda g, u, w: g * torch.exp(-u * u),
}
NEVER_ZERO = "leaky boxcar", "sum", "gaussian"


def cells(name, size, surrogate="boxcar", width=0.25, detached_reset=True):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, u, w):
            ctx.save_for_backward(u, w)
            return (u >= 0).to(u.dtype)

        @staticmethod
        def backward(ctx, g):
            return BACKWARDS[surrogate](g, *ctx.saved_tensors), None

    def step(state, drives, c):
        u = state["v"] * 0.5 + sum(drives.values())
        s = Spike.apply(u - 1, c["width"])
        v = torch.where(s.bool(), 0.0, u) if detached_reset else u - s
        return {"v": v}, {f"{name}.s": s, f"{name}.v": v}

    return Group(size, step, ("v",), (f"{name}.s", f"{name}.v"), {"width": torch.tensor(width)})


def loop(size, **options):
    links = {"in": Link("x", "a"), "loop": Link("a.s", "a", 1)}
    return Program({"x": 20}, {"a": cells("a", size, **options)}, links, ("a.s", "a.v"))


@pytest.mark.parametrize("surrogate", BACKWARDS)
def test_a_gate_is_found_for_the_spikes_of_any_compact_surrogate(surrogate):
    schedule = Schedule(loop(3, surrogate=surrogate, detached_reset=False))
    gates = dict(zip(schedule.signals["a"], schedule.rules["a"].backward.gates, strict=True))
    assert (gates["a.s"] is None) == (surrogate in NEVER_ZERO)
    assert gates["a.v"] is None


@pytest.mark.parametrize("surrogate", ["triangle", "chosen", "filled"])
def test_gated_gradients_match_the_reference(surrogate):
    case = fill(loop(130, surrogate=surrogate, detached_reset=False), 8, 9)
    assert_agree(case.everything("cpu"), case.everything("reference"))


class PlainDense(Dense):
    """It has no fast form, so PyTorch runs it between the machine's jobs."""


@pytest.mark.parametrize("seed", range(14))
def test_any_wiring_of_gated_groups_matches_the_reference(seed, threads):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    threads(rng.choice([1, 2]))
    sizes = {name: rng.choice([5, 128, 131, 270, 530]) for name in "ab"}
    groups = {name: cells(name, size, width=rng.choice([0.01, 0.25, 0.5, 9.0])) for name, size in sizes.items()}

    def kind(source, target):
        return rng.choice(
            [Dense(), Dense(), Masked(torch.rand(sizes[source], sizes[target], generator=generator) < 0.9)]
        )

    links = {
        "xa": Link("x", "a"),
        "aa": Link("a.s", "a", rng.choice([1, 3]), kind("a", "a")),
        "ab": Link("a.s", "b", rng.choice([0, 2]), kind("a", "b")),
        "last": Link("b.s", rng.choice("ab"), 1, PlainDense() if seed % 4 == 0 else Dense()),
    }
    program = Program({"x": 30}, groups, links, ("b.s", "b.v"))
    case = fill(program, 7, rng.choice([1, 3, 17, 41]), seed, continuous=("x",))
    budget = rng.choice([None, 1])
    assert_agree(case.everything("cpu", memory_budget=budget), case.everything("reference"))


def test_threads_that_share_the_dot_products_change_no_bit(threads):
    case, found = fill(loop(1030, width=0.1), 6, 1), []
    for count in 1, 2:
        threads(count)
        found.append(case.everything("cpu"))
    assert_agree(*found, tolerance=0)


def model(neuron, surrogate, backend="cpu"):
    net = snn.Network("loop", dt=1 * snn.ms)
    x = net.input("x", shape=("time", "batch", 30), signal_type="spikes")
    h = net.population("h", size=257, neuron=neuron)
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta())
    net.connect(h.spikes, h.excitatory, name="h_h", synapse=snn.Delta())
    net.output("y", snn.readouts.SpikeCount(source=h.spikes, classes=3, name="out"))
    return snn.Model(snn.compile(net), surrogate=surrogate, backend=backend)


def gradients(model, dtype=None):
    x = torch.rand(20, 6, 30, generator=torch.Generator().manual_seed(0)) < 0.3
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        y = model({"x": x}).outputs["y"]
    return [y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))]


@pytest.mark.parametrize(
    ("neuron", "surrogate", "is_gated"),
    [(snn.ALIF(), snn.Triangle(), True), (snn.COBA_LIF(), snn.Boxcar(), True), (snn.COBA_LIF(), None, False)],
)
def test_explain_says_when_a_transpose_is_gated(neuron, surrogate, is_gated, capsys):
    text = model(neuron, surrogate).explain(steps=10, batch=4)
    assert ("surrogate derivative is not zero" in f"{text}{capsys.readouterr().out}") == is_gated


@pytest.mark.parametrize("surrogate", [snn.Boxcar(slope=4), snn.ArcTan()])
def test_only_bfloat16_autocast_rounds_and_only_the_gradients(surrogate):
    ours = model(snn.Leaky(beta=0.5), surrogate)
    exact = gradients(ours)
    torch.testing.assert_close(exact, gradients(model(snn.Leaky(beta=0.5), surrogate, "reference")))
    for _ in range(5):  # the later calls repeat captures, which must not stand in for each other
        rounded = gradients(ours, torch.bfloat16)
        assert torch.equal(rounded[0], exact[0])
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(rounded[1:], exact[1:], strict=True)]
        assert max(errors) < 2**-7 and (max(errors) > 1e-6) == HAS_BFLOAT16
        for other in None, torch.float16:
            torch.testing.assert_close(gradients(ours, other), exact, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "batch", "width"), [(33, 1, 9.0), (64, 130, 9.0), (513, 5, 0.1), (600, 13, 9.0)])
def test_a_rounded_transpose_is_the_product_of_the_rounded_factors(size, batch, width):
    groups = {"a": cells("a", 21, width=width), "b": cells("b", size)}
    program = Program({"x": 9}, groups, {"xa": Link("x", "a"), "ab": Link("a.s", "b")}, ("b.v",))
    case = fill(program, 1, batch, continuous=("x",))
    case.weights["ab"] = torch.randn(21, size, generator=torch.Generator().manual_seed(0)) / 99
    rounded = (lambda x: x.bfloat16().float()) if HAS_BFLOAT16 else (lambda x: x)
    d_v = torch.randn(1, batch, size, generator=torch.Generator().manual_seed(1))

    def d_x(backend, case, d_v):
        case = replace(case, state={k: 0 * x for k, x in case.state.items()}).to("cpu")
        with torch.autocast("cpu", torch.bfloat16):
            v = case.run(backend).recorded["b.v"]
        return torch.autograd.grad(v, case.inputs["x"], d_v)

    expected = d_x("reference", replace(case, weights=case.weights | {"ab": rounded(case.weights["ab"])}), rounded(d_v))
    assert expected[0].any()
    torch.testing.assert_close(d_x("cpu", case, d_v), expected, rtol=0, atol=1e-5 * float(expected[0].abs().max()))


@pytest.mark.skipif(not HAS_AVX512, reason="the other tests already run without AVX-512")
def test_the_kernels_for_avx2_match_the_reference():
    source = f"""
from {__name__} import *
assert not HAS_AVX512 and not HAS_BFLOAT16
for size, batch, width in (130, 9, 0.1), (200, 13, 9.0):
    case = fill(loop(size, width=width), 4, batch)
    assert_agree(case.everything("cpu"), case.everything("reference"))
"""
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2,+popcnt"}
    subprocess.run([sys.executable, "-c", source], env=os.environ | avx2, cwd=Path(__file__).parents[2], check=True)
