"""Learnable delays, against autograd through a plain convolution with two taps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import Group, Interpolated, Link, Program, Sparse, scan
from tests.kernels.programs import assert_agree
from tests.kernels.sparse_programs import random_sparse, sparse_case


def learning_case(seed, **options):
    """A random sparse program in which most links learn their delays. Quarters of a step keep the sums exact."""
    case, rng = sparse_case(seed, **options), np.random.default_rng(seed)
    links, weights = dict(case.program.links), dict(case.weights)
    for name, link in case.program.links.items():
        if isinstance(old := link.kind, Sparse) and old.spread and rng.random() < 0.8:
            connections = Sparse(old.starts, old.targets, old.cells, places=old.places)
            links[name] = replace(link, kind=Interpolated(connections, old.spread))
            delays = torch.tensor(rng.integers(4 * old.spread + 1, size=old.count) / 4).float()
            weights[name] = torch.stack([weights[name], delays])
    return replace(case, program=replace(case.program, links=links), weights=weights)


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize(("steps", "batch", "spread"), [(9, 3, 4), (21, 18, 25), (1, 1, 1)])
def test_drives_and_gradients_are_those_of_a_two_tap_convolution(steps, batch, spread, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    generator, sources, cells = torch.Generator().manual_seed(0), 19, 7
    x, mix = (torch.randn(steps, batch, width, generator=generator) for width in (sources, cells))
    weight = torch.randn(2, sources, cells, generator=generator)
    weight[1] = spread * torch.rand(sources, cells, generator=generator)
    pairs = np.arange(sources + 1) * cells, np.tile(np.arange(cells, dtype=np.uint16), sources)
    link = Link("x", "a", kind=Interpolated(Sparse(*pairs, cells, shape=(sources, cells)), spread))
    group = Group(cells, lambda state, drives, _: (state, {"y": drives["in"]}), ("v",), ("y",))
    program = Program({"x": sources}, {"a": group}, {"in": link}, ("y",))

    def fused(x, weight):
        state = {"a": torch.zeros(1, 1, cells, device=device)}
        return scan(program, {"x": x.to(device)}, {"in": weight.to(device)}, {}, state, backend=backend).recorded["y"]

    def convolved(x, weight):
        kernel = weight[0, ..., None] * torch.relu(1 - (torch.arange(spread, -1, -1) - weight[1, ..., None]).abs())
        padded = torch.nn.functional.pad(x.permute(1, 2, 0), (spread, 0))
        return torch.nn.functional.conv1d(padded, kernel.transpose(0, 1)).permute(2, 0, 1)

    results = []
    for function in fused, convolved:
        y = function(x.requires_grad_(), weight.requires_grad_()).cpu()
        results.append((y, *torch.autograd.grad(y, (x, weight), mix)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_a_fused_backend_equals_the_reference_on_random_programs(seed, backend, device):
    case = learning_case(seed, steps=7, batches=(1, 3))
    assert_agree(case.everything(backend, device, memory_budget=[None, 1][seed % 2]), case.everything("reference"))


@pytest.mark.parametrize("seed", range(6, 40))
def test_the_cpu_equals_the_reference_at_any_batch_and_thread_count(seed, threads, monkeypatch):
    monkeypatch.setattr("snn.kernels.cpu.links.interpolated._WORTH_A_THREAD", 1)
    threads(1 + seed % 3)
    case = learning_case(seed, steps=[3, 70][seed % 2], batches=(1, 5, 40))
    assert_agree(case.everything("cpu", memory_budget=[None, 1][seed // 2 % 2]), case.everything("reference"))


def test_a_sample_depends_on_neither_its_batch_nor_the_chunks():
    link = Link("x", "a", kind=Interpolated(random_sparse(0, 50, 30, 900), 6))
    group = Group(30, lambda state, drives, _: (state, {"y": drives["in"]}), ("v",), ("y",))
    program, generator = Program({"x": 50}, {"a": group}, {"in": link}, ("y",)), torch.Generator().manual_seed(0)
    x, weights = torch.randn(90, 21, 50, generator=generator), {"in": 6 * torch.rand(2, 900, generator=generator)}
    whole, alone = (
        scan(program, {"x": part}, weights, {}, {"a": torch.zeros(1, 1, 30)}, memory_budget=budget).recorded["y"]
        for part, budget in ((x, None), (x[:, 17:18], 1))
    )
    assert torch.equal(whole[:, 17:18], alone)
