"""A call that recurs is recorded and replayed, which must change nothing that a caller can see."""

from dataclasses import replace

import pytest
import torch

from snn.kernels import Connectivity, replay
from tests.kernels.programs import assert_agree, fill, layer, random_case


@pytest.fixture(autouse=True)
def replays(backend, device, monkeypatch):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("the interpreter records nothing")
    calls, call = [], replay._Recording.__call__
    monkeypatch.setattr(replay._Recording, "__call__", lambda *args: calls.append(1) or call(*args))
    yield
    assert calls, "nothing was replayed"


def test_replays_follow_new_values_and_keep_earlier_results(backend, device):
    program = random_case(1).program
    cases = [fill(program, 9, 3, seed, continuous=("y", "z")) for seed in range(6)]
    for case in cases:
        assert_agree(case.everything(backend, device), case.everything("reference"))

    # Several forward passes before any backward pass: all but the last have lost their tape to a later replay.
    moved = [case.to(device) for case in cases[:3]]
    results = [case.run(backend).recorded["d.h"] for case in moved]
    for _ in range(3):
        sum(result.square().sum() for result in results).backward(retain_graph=True)
    for case, on_device, result in zip(cases, moved, results, strict=False):
        case = case.to("cpu")
        expected = case.run("reference").recorded["d.h"]
        (3 * expected.square().sum()).backward()
        torch.testing.assert_close(result.cpu(), expected)
        torch.testing.assert_close(
            on_device.learned["d.tau"].grad.cpu(), case.learned["d.tau"].grad, rtol=1e-4, atol=1e-5
        )


def test_replays_work_in_and_out_of_inference_mode(backend, device):
    case = fill(layer(20, 30, delay=1), 9, 3)
    expected, moved = case.run("reference").recorded["a.s"], case.to(device)
    for mode in [torch.inference_mode] * 4 + [torch.no_grad] * 2 + [torch.enable_grad] * 4:
        with mode():
            assert torch.equal(moved.run(backend).recorded["a.s"].cpu(), expected)


@pytest.mark.parametrize("density", [0.03, 0.5, 0.99])
def test_replays_apply_masks_to_new_weights(backend, device, density):
    program, generator = layer(40, 40, delay=2), torch.Generator().manual_seed(0)
    mask = Connectivity(torch.rand(40, 40, generator=generator) < density)
    program = replace(program, links={name: replace(link, connectivity=mask) for name, link in program.links.items()})
    for seed in range(6):
        case = fill(program, 9, 3, seed)
        assert_agree(case.everything(backend, device), case.everything("reference"))


def test_losses_of_different_results_each_get_their_own_gradients(backend, device):
    program = random_case(3).program
    for seed in range(8):
        case, gradients = fill(program, 9, 3, seed, continuous=("y", "z")), []
        for name, where in (("reference", "cpu"), (backend, device)):
            moved = case.to(where)
            result = moved.run(name)
            losses = [result.recorded["b.v"].square().sum(), result.state["a"][1].sum()][:: 1 if seed % 2 else -1]
            for loss in losses[: 1 + seed // 4]:
                loss.backward(retain_graph=True)
            gradients.append(
                {("d", k): torch.zeros(w.shape) if w.grad is None else w.grad.cpu() for k, w in moved.weights.items()}
            )
        assert_agree(*gradients)
