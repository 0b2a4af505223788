"""Plastic links on the fused backends, against the plain loop. tests/peers has the loop against Brian2."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import Identity, KernelError, Link, Plastic, Program, Sparse
from tests.kernels.plastic_programs import continued, plastic, plastic_case, with_traces
from tests.kernels.programs import fill, smooth
from tests.kernels.sparse_programs import random_sparse
from tests.kernels.test_cpu_strips import assert_same_bits, strips  # noqa: F401


def on_cpu(result):
    return torch.utils._pytree.tree_map(torch.Tensor.cpu, result._asdict())


def assert_equal(found, expected):
    torch.testing.assert_close(on_cpu(found), on_cpu(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_have_the_bits_of_the_reference(seed, backend, device):
    interpreted = backend == "triton" and device.type == "cpu"  # which takes milliseconds for each spike
    case = plastic_case(seed, steps=7, batches=(1, 2), sizes=(1, 3, 5)) if interpreted else plastic_case(seed)
    expected = case.run("reference", sample_after=(1, 5, 7))
    assert not torch.equal(expected.weights["ra"][:1], case.weights["ra"])
    given = case.to(device, grad=False)
    assert_equal(given.run(backend, sample_after=(1, 5, 7), memory_budget=[None, 1][seed % 2]), expected)
    assert torch.equal(given.weights["ra"].cpu(), case.weights["ra"])


@pytest.mark.parametrize("seed", range(6))
def test_a_split_run_equals_the_whole_at_any_thread_count(seed, strips, threads):  # noqa: F811
    case, cut = plastic_case(seed, steps=40, batches=(1, 1, 2), sizes=(40, 130, 1100)), 1 + 7 * seed
    case.weights["xa"] = case.weights["xa"] * 0.7123  # so that the order of sums shows
    threads(1)
    whole = case.run("cpu")
    threads(3)
    first = replace(case, inputs={name: x[:cut] for name, x in case.inputs.items()}).run("cpu")
    threads(4)
    second = continued(case, first, cut).run("cpu")
    recorded = {name: torch.cat([x, second.recorded[name]]) for name, x in first.recorded.items()}
    assert_same_bits(second._replace(recorded=recorded), whole)
    assert strips == {1, 3, 4}


def layer(sources, cells, count, readout=False):
    groups = {"r": with_traces("r", sources, relay=True), "a": with_traces("a", cells)}
    kind = plastic(random_sparse(0, sources, cells, count), "r", "a")
    links = {"x": Link("x", "r", kind=Identity()), "ra": Link("r.s", "a", kind=kind)}
    if readout:
        groups["c"], links["ac"] = smooth("c", 3), Link("a.s", "c")
    case = fill(Program({"x": sources}, groups, links, ("c.h",) if readout else ("a.s",)), 10, 2, density=0.4)
    case.weights["ra"] = case.weights["ra"].abs()[None]
    return case


@pytest.mark.parametrize(("sources", "cells"), [(2, 300), (300, 2)])
def test_a_cell_with_more_connections_than_are_gathered_at_once(sources, cells, backend, device):
    """The two cells fire. Of the 300, few do."""
    case = layer(sources, cells, 700)
    case.inputs["x"] = case.inputs["x"][:4] & (torch.arange(sources) % 50 < 2)
    case.state["a"][0] = torch.where(torch.arange(cells) % 50 < 2, 4.0, -64.0)
    expected = case.run("reference")
    assert (expected.weights["ra"] != case.weights["ra"]).sum(1).min() > 256
    assert_equal(case.to(device, grad=False).run(backend), expected)


@pytest.mark.parametrize("budget", [None, 1])
def test_what_follows_a_plastic_link_still_gets_gradients(budget, backend, device):
    def gradient(case, backend):
        case.weights["ac"].requires_grad_()
        result = case.run(backend, memory_budget=budget)
        result.recorded["c.h"].square().sum().backward()
        return case.weights["ac"].grad.cpu(), result.weights["ra"].cpu()

    found = gradient(layer(3, 4, 12, readout=True).to(device, grad=False), backend)
    torch.testing.assert_close(found, gradient(layer(3, 4, 12, readout=True), "reference"))
    assert found[0].any()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_gradient_through_a_plastic_link_is_refused_by_name(backend):
    case = layer(9, 12, 60)
    case.inputs["x"] = case.inputs["x"].float().requires_grad_()
    spikes = case.run(backend).recorded["a.s"]
    with pytest.raises(KernelError, match=r"plastic projection 'ra', but the input of 'x' requires one"):
        spikes.sum().backward()


def test_a_constant_for_each_connection_is_refused():
    with pytest.raises(ValueError, match=r"one number, but 'rate' has shape \(16,\)"):
        Plastic(random_sparse(0, 3, 4, 9), "a.s", None, None, constants={"rate": torch.ones(16)})


@pytest.mark.parametrize(
    ("fired", "of_source", "of_target", "side"),
    [("r.s", (), (), "target"), ("a.s", ("a.before",), (), "source"), ("a.s", (), ("r.before",), "target")],
)
def test_a_rule_cannot_read_the_signals_of_another_group(fired, of_source, of_target, side):
    case = layer(9, 12, 60)
    links = case.program.links
    kind = Plastic(links["ra"].kind.connections, fired, None, None, of_source, of_target)
    case.program = replace(case.program, links=links | {"ra": replace(links["ra"], kind=kind)})
    with pytest.raises(KernelError, match=f"the plastic link 'ra' reads .*, which its {side} does not emit"):
        case.run("cpu")


@pytest.mark.parametrize("steps", [(0, 2), (2, 11), (2, 2, 3), (1, 40, 5), (1, 7, 3, 9)])
def test_weights_are_sampled_only_at_ascending_steps_of_the_run(steps):
    with pytest.raises(KernelError, match="sample_after must ascend from 1 to at most 10 steps"):
        layer(9, 12, 60).run("cpu", sample_after=steps)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_wide_groups_and_long_delays_straight_from_an_input(dtype, strips, threads):  # noqa: F811
    """Past 65,536 cells and 255 steps of delay, the indices and the delays are stored in wider types."""
    kind = Plastic(random_sparse(0, 9, 66_000, 3000, 300), "a.s", lambda w, n, *_: w + n / 64, lambda w, *_: w / 2)
    case = fill(Program({"x": 9}, {"a": with_traces("a", 66_000)}, {"xa": Link("x", "a", kind=kind)}, ("a.s",)), 4, 1)
    case.inputs["x"], case.weights["xa"] = (2 * case.inputs["x"]).to(dtype), 4 * case.weights["xa"][None]
    threads(3)
    assert_equal(case.run("cpu"), case.run("reference"))
    assert strips == {3}


def test_an_operation_that_cannot_be_compiled_is_named():
    one = Sparse(np.array([0, 1]), np.zeros(1, np.uint16), 1)
    kind = Plastic(one, "a.s", lambda w, *_: w.cumsum(-1), None)
    case = fill(Program({"x": 1}, {"a": with_traces("a", 1)}, {"xa": Link("x", "a", kind=kind)}), 3, 1)
    case.weights["xa"] = case.weights["xa"][None]
    with pytest.raises(KernelError, match=r"xa \(its plasticity rule\).* uses the operation cumsum"):
        case.run("cpu")
