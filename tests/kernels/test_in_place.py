"""Feed-forward cells read a float input, and write their recording and the input's gradient, without copies."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from snn.kernels import Identity, Link, Program
from snn.kernels.scan import schedule_of
from tests.kernels.programs import assert_agree, fill, lif


def cells(size=32, **more_links):
    links = {"in": Link("x", "a", kind=Identity()), **more_links}
    program = Program({"x": size}, {"a": lif("a", size, learned=True)}, links, ("a.s",))
    return fill(program, 7, 3, continuous=("x",))


def test_a_layer_of_cells_is_nothing_but_its_updates():
    schedule = schedule_of(cells().program)
    needs = schedule.needs((("input", "x"),))._replace(groups=frozenset("a"), inputs=frozenset("x"))
    assert schedule.written_in_place == {"a.s"}
    assert not schedule.forward(needs, schedule.drive_inputs).link_operations
    assert not schedule.backward(needs, frozenset({"a.s"})).link_operations


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize(
    "case",
    [cells(), cells(33), cells(dense=Link("x", "a")), cells(late=Link("x", "a", 2)), cells(loop=Link("a.s", "a", 1))],
    ids=["alone", "padded", "read twice", "with a history", "recurrent"],
)
def test_results_and_gradients_match_the_reference(case, budget, backend, device):
    assert_agree(case.everything(backend, device, memory_budget=budget), case.everything("reference"))


@pytest.mark.parametrize(
    "relaid",
    [
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x[0, 0, :1], x.flatten()])[1:].view_as(x),
    ],
    ids=["batch first", "unaligned"],
)
def test_inputs_and_gradients_may_lie_anyhow(relaid, backend, device):
    case = cells().to(device)
    x, found = case.inputs["x"], []
    for change, name in (relaid, backend), (torch.clone, "reference"):
        spikes = replace(case, inputs={"x": change(x)}).run(name).recorded["a.s"]
        found.append((spikes, *torch.autograd.grad(spikes, x, change(x.detach()))))
    torch.testing.assert_close(*found)


def test_a_recording_can_be_changed_and_is_freed_without_a_backward_pass(backend, device):
    case = cells().to(device)
    spikes, doubled = case.run(backend).recorded["a.s"], case.run(backend).recorded["a.s"].mul_(2)
    once, twice = (torch.autograd.grad(y.sum(), case.inputs["x"], retain_graph=True)[0] for y in (spikes, doubled))
    assert once.any() and torch.equal(2 * once, twice)
    gc.disable()
    try:
        memory = weakref.ref(spikes.untyped_storage())
        del spikes
        assert memory() is None
    finally:
        gc.enable()
