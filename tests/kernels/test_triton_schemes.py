"""Each GPU scheme against the reference: forced onto small programs anywhere, and at its real widths on a GPU."""

import pytest
import torch

from snn.kernels import Link, Program
from tests.kernels.programs import assert_agree, fill, layer, lif, random_case

sweep = pytest.importorskip("snn.kernels.gpu.sweep")
tiling = pytest.importorskip("snn.kernels.gpu.tiling")

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture
def schemes(monkeypatch):
    """The names of the schemes that a test has used."""
    used, tile = set(), sweep.tile

    def spy(*args):
        chosen = tile(*args)
        used.add(chosen.scheme.name)
        return chosen

    monkeypatch.setattr(sweep, "tile", spy)
    return used


@pytest.mark.parametrize("seed", [0, 2, 5] if GPU else [2])
@pytest.mark.parametrize(("shared", "expected"), [(99 << 10, {"TILES"}), (0, {"EVENTS", "STEPPED"})])
def test_random_programs_match_on_the_schemes_for_wide_circuits(monkeypatch, schemes, seed, shared, expected):
    monkeypatch.setattr(tiling, "_REGISTER_WEIGHTS", 0)
    monkeypatch.setattr(sweep, "shared_bytes", lambda device: shared)
    case = random_case(seed, *(() if GPU else (5, (2,))))
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert expected <= schemes


def test_solo_reads_the_weights_that_it_cannot_hold(schemes):
    case = fill(layer(10, 203, delay=1), 3, 2)
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))
    assert schemes == {"SOLO"}


@on_gpu
@pytest.mark.parametrize(
    ("size", "batch", "expected"),
    [
        (128, 300, "SOLO"),
        (203, 1, "SOLO"),
        (256, 140, "SOLO"),
        (300, 1030, "TILES"),
        (500, 37, "TILES"),
        (1500, 70, "EVENTS"),
    ],
)
def test_real_widths_match_the_reference(schemes, size, batch, expected):
    case = fill(layer(101, size, delay=1), 12, batch)
    expected_values = case.everything("reference")
    for budget in (None, 1):
        assert_agree(case.everything("triton", DEVICE, memory_budget=budget), expected_values)
    assert expected in schemes


@on_gpu
@pytest.mark.parametrize("sizes", [(256, 64), (250, 101), (400, 100), (1000, 24), (3200, 800)])
def test_two_groups_with_a_same_step_link_match_the_reference(sizes):
    groups = {name: lif(name, size) for name, size in zip("ab", sizes, strict=True)}
    links = {"in": Link("x", "a"), "ab": Link("a.s", "b"), "ba": Link("b.s", "a", 3)}
    case = fill(Program({"x": 50}, groups, links, ("a.s", "b.s")), 12, 19)
    assert_agree(case.everything("triton", DEVICE), case.everything("reference"))


@on_gpu
@pytest.mark.parametrize("size", [100, 256, 400, 1024, 1500])
def test_long_runs_repeat_bit_for_bit(size):
    """A race between programs would show as a difference."""
    case = fill(layer(101, size, delay=1), 200, 40)
    case.weights["loop"] /= 8
    first = case.everything("triton", DEVICE)
    assert first["recorded", "a.s"].any() and first["d_weights", "loop"].isfinite().all()
    for _ in range(5):
        assert_agree(case.everything("triton", DEVICE), first, tolerance=0)


@on_gpu
@pytest.mark.parametrize("size", [256, 400, 1500])
def test_nan_does_not_stall_waiting_programs(size):
    case = fill(layer(20, size, delay=1, recorded=("a.v",)), 6, 3)
    case.state["a"][0, 0].view(torch.int32).fill_(-1)  # the NaN whose bits mean "unwritten"
    assert case.everything("triton", DEVICE)["d_weights", "in"].isnan().any()
