"""The fused backends against the reference loop and its autograd gradients."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from snn.kernels import KernelError, Link, Masked, Program, choose_backend, scan
from snn.kernels.cpu import memory
from tests.kernels.programs import assert_agree, fill, layer, lif, random_case


def interpreted(backend, device):
    return backend == "triton" and device.type == "cpu"


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_the_reference(backend, device, seed):
    case = random_case(seed, *((5, (1, 2)) if interpreted(backend, device) else ()))
    expected = case.everything("reference")
    assert_agree(case.everything(backend, device, memory_budget=1 if seed % 2 else None), expected)


@pytest.mark.parametrize("density", [0.0, 0.02, 0.6, 1.0])
@pytest.mark.parametrize(("inputs", "size", "batch"), [(1, 1, 1), (64, 16, 2), (300, 83, 7), (65, 270, 77)])
def test_cpu_products_hold_at_any_density_and_shape(density, inputs, size, batch):
    case = fill(layer(inputs, size, delay=2), 21, batch, density=density)
    assert_agree(case.everything("cpu"), case.everything("reference"))


@pytest.mark.parametrize("density", [0.03, 0.5, 0.99])
def test_absent_connections_count_as_zero_and_get_no_gradient(backend, device, density):
    generator = torch.Generator().manual_seed(0)
    masks = {
        "in": torch.rand(70, 45, generator=generator) < density,
        "loop": torch.rand(45, 45, generator=generator) < density,
    }
    dense = fill(layer(70, 45, delay=1), 6, 2, density=0.5)
    dense.weights = {name: 4 * w * masks[name] for name, w in dense.weights.items()}
    expected = dense.everything("reference")
    expected |= {("d_weights", name): expected["d_weights", name] * mask for name, mask in masks.items()}
    links = {name: replace(link, kind=Masked(masks[name])) for name, link in dense.program.links.items()}
    weights = {name: w.masked_fill(~masks[name], 9) for name, w in dense.weights.items()}
    case = replace(dense, program=replace(dense.program, links=links), weights=weights)
    assert_agree(case.everything(backend, device), expected)
    assert_agree(case.everything("reference"), expected)


def test_these_tests_start_every_buffer_as_nan():
    assert memory.empty(3).isnan().all() and memory.empty(1 << 21).isnan().all() and torch.empty(3).isnan().all()
    assert memory.empty(8, dtype=torch.uint8).view(torch.float32).isnan().all()


def test_a_run_longer_than_a_cpu_block_matches_the_reference():
    case = fill(layer(9, 12, delay=530), 1100, 2)
    assert_agree(case.everything("cpu"), case.everything("reference"))
    assert_agree(case.everything("cpu", memory_budget=20_000), case.everything("reference"))


def test_a_run_split_in_two_has_the_same_bits_and_gradients(backend, device):
    links = {"in": Link("x", "a", 2), "loop": Link("a.s", "a", 4)}
    case = fill(Program({"x": 20}, {"a": lif("a", 9)}, links, ("a.v",)), 9, 2).to(device)
    case.history, case.weights = {}, {k: (w.detach() * 1.2345).requires_grad_() for k, w in case.weights.items()}
    whole = case.run(backend).recorded["a.v"]
    first = replace(case, inputs={"x": case.inputs["x"][:3]}).run(backend)
    state = {"a": torch.stack(first.state["a"])}
    second = replace(case, inputs={"x": case.inputs["x"][3:]}, state=state, history=first.history).run(backend)
    joined = torch.cat([first.recorded["a.v"], second.recorded["a.v"]])
    assert torch.equal(joined, whole)
    weights = list(case.weights.values())
    torch.testing.assert_close(*(torch.autograd.grad(v.square().sum(), weights) for v in (joined, whole)))


@pytest.mark.parametrize("form", ["uint8", "true as 255", "float", "batch first", "strided", "unaligned"])
def test_the_form_of_the_input_changes_no_bit(backend, device, form):
    case = fill(layer(70, 5, recorded=("a.v",)), 4, 3).to(device, grad=False)
    case.weights["in"] *= 1.2345
    x = case.inputs["x"]
    forms = {
        "uint8": x.to(torch.uint8),
        "true as 255": (x.to(torch.uint8) * 255).view(torch.bool),
        "float": x.float(),
        "batch first": x.transpose(0, 1).contiguous().transpose(0, 1),
        "strided": x.float().repeat_interleave(2, 2)[:, :, ::2],
        "unaligned": torch.cat([x[:, :, :1], x], 2)[:, :, 1:],
    }
    found = replace(case, inputs={"x": forms[form]}).run(backend)
    assert torch.equal(found.recorded["a.v"], case.run(backend).recorded["a.v"])


def test_float_products_have_float32_accuracy(backend, device):
    case = fill(layer(300, 20, recorded=("a.v",)), 2, 5, continuous=("x",))
    generator = torch.Generator().manual_seed(1)
    case.inputs["x"] = torch.randn(2, 5, 300, generator=generator)
    case.weights["in"] = torch.randn(300, 20, generator=generator) / 200
    assert_agree(case.everything(backend, device), case.everything("reference"), tolerance=2e-6)


def test_only_the_weights_that_ask_get_gradients(backend, device):
    groups = {"a": lif("a", 6), "b": lif("b", 5)}
    program = Program({"x": 7}, groups, {"xa": Link("x", "a"), "ab": Link("a.s", "b", 1)})
    gradients = []
    for name, where in (("reference", "cpu"), (backend, device)):
        case = fill(program, 6, 2, density=0.5).to(where, grad=False)
        case.weights["ab"].requires_grad_()
        case.run(name).state["b"][1].sum().backward()
        assert case.weights["xa"].grad is None
        gradients.append(case.weights["ab"].grad.cpu())
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_a_retained_graph_gives_the_same_gradients_again(backend, device):
    case = fill(layer(7, 6, delay=1), 5, 2).to(device)
    loss = case.run(backend).recorded["a.s"].sum()
    first, second = (torch.autograd.grad(loss, case.weights["loop"], retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


@pytest.mark.parametrize("part", ["inputs", "weights"])
def test_changing_a_tensor_before_the_backward_pass_is_an_error(backend, device, part):
    case = fill(layer(7, 6), 3, 2).to(device)
    loss = case.run(backend).recorded["a.s"].sum()
    next(iter(getattr(case, part).values())).detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_nan_is_not_hidden(backend, device):
    case = fill(layer(7, 6, delay=1, recorded=("a.v",)), 4, 2, continuous=("x",))
    case.inputs["x"][1, 0, 3] = torch.nan
    found = case.everything(backend, device)
    assert found["recorded", "a.v"][1:, 0].isnan().all() and found["recorded", "a.v"][:, 1].isfinite().all()
    assert found["d_weights", "in"].isnan().any()


def test_a_stream_is_read_a_chunk_at_a_time():
    class Stream:
        shape, longest = (400, 2, 7), 0

        def read(self, start, stop, device):
            self.longest = max(self.longest, stop - start)
            return case.inputs["x"][start:stop]

    case, stream = fill(layer(7, 6, delay=1), 400, 2).to("cpu", grad=False), Stream()
    found = replace(case, inputs={"x": stream}).run("cpu", memory_budget=10_000)
    assert stream.longest < 50
    assert torch.equal(found.recorded["a.s"], case.run("reference").recorded["a.s"])


def test_a_program_is_freed_with_its_last_reference(backend, device):
    case = fill(layer(7, 6, delay=1), 3, 2)
    for _ in range(5):
        case.everything(backend, device)
    group = weakref.ref(case.program.groups["a"])
    del case
    gc.collect()
    assert group() is None


@pytest.mark.parametrize("part", ["inputs", "weights", "state", "history"])
def test_a_wrong_shape_never_reaches_a_kernel(part):
    case = fill(layer(7, 6, delay=1), 3, 2)
    name, x = next(iter(getattr(case, part).items()))
    getattr(case, part)[name] = x[..., :-1]
    with pytest.raises(KernelError, match=f"{name!r} must have shape"):
        case.run("cpu")


def test_a_cycle_without_delay_is_named():
    program = Program({"x": 2}, {"a": lif("a", 2)}, {"in": Link("x", "a"), "loop": Link("a.s", "a")})
    case = fill(program, 2, 1)
    with pytest.raises(KernelError, match="no delay: a"):
        scan(program, case.inputs, case.weights, {}, case.state)


def test_a_named_backend_runs_or_says_why_not():
    cpu = torch.device("cpu")
    assert choose_backend("auto", cpu, torch.float32) == "cpu"
    assert choose_backend("auto", cpu, torch.float64) == "reference"
    with pytest.raises(KernelError, match="float64"):
        choose_backend("cpu", cpu, torch.float64)
    with pytest.raises(KernelError, match="needs CPU tensors"):
        choose_backend("cpu", torch.device("meta"), torch.float32)
