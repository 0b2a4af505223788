"""Kinds of link: the built-in ones, and one that exists only here and so has no fast form on any engine."""

import random
from dataclasses import replace

import pytest
import torch

from snn.kernels import Dense, Identity, KernelError, Link, LinkKind, Masked, Program
from snn.kernels.cpu import simd
from snn.kernels.cpu.links import FAST_FORMS
from snn.kernels.cpu.links.base import CpuLink, Routine
from snn.kernels.cpu.rows import read_element
from snn.kernels.cpu.workspace import open_call
from snn.kernels.fused.schedule import Schedule
from tests.kernels.programs import assert_agree, fill, layer, lif, random_case, smooth


class Neighbours(LinkKind):
    """On a ring, each cell hears the sources to its left, opposite and to its right, with three shared weights."""

    SHIFTS = (-1, 0, 1)

    def weight_shape(self, sources, cells):
        return (3,)

    def product(self, x, weight):
        return sum(w * x.roll(shift, 1) for w, shift in zip(weight, self.SHIFTS, strict=True))

    def transpose(self, d_drive, weight):
        return sum(w * d_drive.roll(-shift, 1) for w, shift in zip(weight, self.SHIFTS, strict=True))

    def weight_gradient(self, x, d_drive, weight):
        return torch.stack([(x.roll(shift, 1) * d_drive).sum() for shift in self.SHIFTS])


class SlowDense(Dense):
    """A subclass has no fast form, so every engine runs these methods."""


def ring(cycle):
    """x -> a -> b, where the toy kind feeds `a`, joins it to `b`, and may close a cycle of both and a loop on `b`."""
    links = {"xa": Link("x", "a", 1, Neighbours()), "ab": Link("a.s", "b", 0, Neighbours()), "xb": Link("x", "b")}
    if cycle:
        links |= {"ba": Link("b.s", "a", 2, Neighbours()), "bb": Link("b.s", "b", 3)}
    return Program({"x": 9}, {"a": lif("a", 9), "b": lif("b", 9)}, links, ("a.s", "b.v"))


@pytest.mark.parametrize("kind", [Dense(), Masked(torch.arange(25).view(5, 5) % 3 == 0), Identity(), Neighbours()])
def test_a_kinds_transpose_and_weight_gradient_are_those_of_its_product(kind):
    generator = torch.Generator().manual_seed(0)
    x, d_drive = torch.randn(2, 7, 5, generator=generator).requires_grad_()
    shape = kind.weight_shape(5, 5)
    weight = shape and torch.randn(shape, generator=generator).requires_grad_()
    drive = kind.product(x, kind.prepare(weight))
    expected = torch.autograd.grad(drive, [x, weight] if shape else [x], d_drive)
    torch.testing.assert_close(kind.transpose(d_drive, kind.prepare(weight)), expected[0])
    if shape:
        torch.testing.assert_close(kind.weight_gradient(x, d_drive, weight), expected[1])


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("cycle", [False, True])
def test_a_kind_with_only_a_pytorch_form_matches_the_reference(cycle, budget, backend, device):
    case = fill(ring(cycle), 7, 3, density=0.5, continuous=("x",))
    case.weights = {name: 2 * weight for name, weight in case.weights.items()}
    expected = case.everything("reference")
    assert expected["recorded", "a.s"].any() and all(expected["d_weights", name].any() for name in case.weights)
    assert_agree(case.everything(backend, device, memory_budget=budget), expected)


@pytest.mark.parametrize("cycle", [False, True])
@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_a_kind_with_only_a_pytorch_form_trains(cycle, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    links = {"in": Link("x", "c", kind=Neighbours())} | ({"loop": Link("c.h", "c", 1, Neighbours())} if cycle else {})
    teacher = fill(Program({"x": 8}, {"c": smooth("c", 8)}, links, ("c.h",)), 4, 4, continuous=("x",))
    teacher = teacher.to(device, grad=False)
    target = teacher.run("reference").recorded["c.h"]
    student = replace(teacher, weights={k: torch.zeros_like(w).requires_grad_() for k, w in teacher.weights.items()})
    optimizer, losses = torch.optim.SGD(student.weights.values(), 6.0), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((student.run(backend).recorded["c.h"] - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10 and all(weight.any() for weight in student.weights.values())


@pytest.mark.parametrize("seed", range(24))
def test_the_cpu_cuts_random_programs_into_segments_anywhere(seed, threads):
    rng, case = random.Random(seed), random_case(seed, steps=[9, 40][seed % 2], batches=(1, 3, 80))
    threads(1 + seed % 3)
    slow = [name for name, link in case.program.links.items() if type(link.kind) is Dense and rng.random() < 0.4]
    links = {
        name: replace(link, kind=SlowDense()) if name in slow else link for name, link in case.program.links.items()
    }
    case = replace(case, program=replace(case.program, links=links))
    assert_agree(case.everything("cpu", memory_budget=rng.choice([None, 1])), case.everything("reference"))


@pytest.mark.parametrize("width", [1, 6])
def test_an_identity_link_on_a_cycle_has_the_reference_gradients(width, backend, device):
    groups = {"c": smooth("c", width), "d": smooth("d", 6)}
    links = {"in": Link("x", "c"), "cc": Link("c.h", "c", 1, Identity()), "cd": Link("c.h", "d", 2, Identity())}
    links |= {"dc": Link("d.h", "c", 1), "yd": Link("y", "d", kind=Identity())}
    case = fill(Program({"x": 4, "y": width}, groups, links, ("d.h",)), 6, 2, continuous=("x", "y"))
    assert_agree(case.everything(backend, device), case.everything("reference"))


def sparse_mask(sources, cells):
    return Masked(torch.rand(sources, cells, generator=torch.Generator().manual_seed(0)) < 0.03)


@pytest.mark.parametrize("density", [0.05, 0.9])
@pytest.mark.parametrize(
    ("sources", "kind"),
    [(40, Dense()), (40, sparse_mask(40, 40)), (40, SlowDense()), (40, Identity()), (1, Identity())],
    ids=["dense", "masked", "pytorch", "identity", "broadcast"],
)
def test_every_product_honours_add(sources, kind, density, backend, device, monkeypatch):
    """This schedule does each product a second time, and the drive must double."""
    plain = Schedule._forward_stage

    def twice(*args):
        stage = plain(*args)
        return stage._replace(before=(*stage.before, *(product._replace(add=True) for product in stage.before)))

    monkeypatch.setattr(Schedule, "_forward_stage", twice)
    program = Program({"x": sources}, {"c": smooth("c", 40)}, {"in": Link("x", "c", kind=kind)}, ("c.h",))
    case = fill(program, 20, 3, density=density).to(device, grad=False)
    doubled = replace(case, inputs={"x": 2.0 * case.inputs["x"]})
    torch.testing.assert_close(case.run(backend).recorded, doubled.run("reference").recorded)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_result_of_the_wrong_shape_is_named(backend):
    class Narrow(SlowDense):
        def product(self, x, weight):
            return (x @ weight)[:, :-1]

    program = replace(layer(7, 6), links={"in": Link("x", "a", kind=Narrow())})
    with pytest.raises(KernelError, match=r"product of link 'in' must have shape \(2, 6\); got \(2, 5\)"):
        fill(program, 1, 2).run(backend)


class Doubled(Identity):
    """One weight for each cell, which `prepare` doubles."""

    def weight_shape(self, sources, cells):
        return (cells,)

    def prepare(self, weight):
        return 2 * weight

    def product(self, x, weight):
        return x * weight

    transpose = product

    def weight_gradient(self, x, d_drive, weight):
        return 2 * (x * d_drive).sum(0)


def multiply(address):
    call, lists = open_call(address)
    for r in range(call.rows):
        for k in range(call.cells):
            y = read_element(lists.sources[r], k, call.element) * simd.read_float(call.weight + 4 * k)
            simd.write_float(
                lists.targets[r] + 4 * k, y + (simd.read_float(lists.targets[r] + 4 * k) if call.add else 0)
            )


def correlate(address):
    call, lists = open_call(address)
    for k in range(call.cells):
        total = simd.read_float(call.weight + 4 * k) if call.add else 0
        for r in range(call.rows):
            total += 2 * read_element(lists.sources[r], k, call.element) * simd.read_float(lists.targets[r] + 4 * k)
        simd.write_float(call.weight + 4 * k, total)


def test_a_cpu_form_needs_only_its_routines(monkeypatch, threads):
    class Fast(CpuLink):
        def product(self):
            return Routine("multiply", multiply)

        def weight_gradient(self):
            return Routine("correlate", correlate)

    monkeypatch.setitem(FAST_FORMS, Doubled, Fast)
    threads(2)
    links = {"in": Link("x", "c", kind=Doubled()), "loop": Link("c.h", "c", 2, Doubled())}
    case = fill(Program({"x": 21}, {"c": smooth("c", 21)}, links, ("c.h",)), 40, 80)
    assert_agree(case.everything("cpu"), case.everything("reference"))
