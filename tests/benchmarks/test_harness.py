"""What the benchmark counts, and what it leaves out."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import plot, report
from benchmarks.harness import Settings, check, complete, measure
from benchmarks.results import Machine, Results, Row
from benchmarks.sweep import draw_shapes
from benchmarks.systems.ours import OurRunner
from benchmarks.workloads import WORKLOADS


def timed(system, ms, **fields):
    return Row("rlif", "train", system, median_ms=ms, quartiles_ms=(ms, ms), loss=2.0, **fields)


@pytest.fixture
def results():
    rows = [
        timed("snnfuse", 10.0),
        timed("snnfuse", 5.0, variant="graph"),
        timed("pytorch", 80.0),
        timed("jax", 40.0),
        timed("snntorch", 1.0, status="disagrees"),
        Row("rlif", "train", "spikingjelly", status="failed", note="out of memory"),
    ]
    return Results(Machine("cuda", "a CPU", "a GPU", 1, 1, {"torch": "2"}), {"rlif": "a network"}, rows)


@pytest.mark.parametrize(
    ("loss", "norm", "status"),
    [(2.001, 1.01, "ok"), (2.1, 1.0, "disagrees"), (2.0, 1.2, "disagrees"), (float("nan"), 1.0, "disagrees")],
)
def test_a_row_must_match_the_reference_in_loss_and_gradients(loss, norm, status):
    reference = timed("pytorch", 1.0, gradient_norms={"w": 1.0})
    assert check(replace(reference, loss=loss, gradient_norms={"w": norm}), reference, 0.01).status == status


def test_speedups_are_against_the_fastest_peer_that_agrees(results):
    assert results.speedup("rlif", "train") == 4
    assert results.speedup("rlif", "train", "graph") == 8
    assert not complete(results.rows)


def test_saved_results_give_the_same_tables_and_a_plot(results, tmp_path):
    results.write(tmp_path / "cuda.json")
    saved = Results.read(tmp_path / "cuda.json")
    assert report.markdown(saved) == report.markdown(results)
    assert "SpikingJelly failed on rlif train: out of memory" in report.markdown(saved)
    plot.draw([saved, saved], tmp_path / "both.svg")
    assert "4.0\N{MULTIPLICATION SIGN}" in (tmp_path / "both.svg").read_text()


def test_a_peer_that_cannot_express_a_workload_is_listed_with_the_reason():
    rows = list(measure([WORKLOADS["ping"]], ["snntorch"], ["train"], Settings("cpu", 1, 1, 0.1, 10)))
    assert [(row.status, "no such neuron" in row.note) for row in rows] == [("skipped", True)]


@pytest.mark.parametrize("activity", [0.005, 0.025, 0.5])
def test_layers_fire_at_about_the_activity_asked_for(activity):
    workload = replace(WORKLOADS["rlif"], inputs=100, sizes=(64,), steps=100, batch=16, activity=activity)
    rate_hz = OurRunner(workload, "infer", "cpu", backend="reference").rates_hz()["h0"]
    assert rate_hz / 1000 == pytest.approx(activity, rel=0.3)


def test_a_sweep_is_seeded_and_reaches_the_ends_of_its_ranges():
    shapes = draw_shapes(3, 12)
    assert shapes == draw_shapes(3, 12) != draw_shapes(4, 12)
    densities = [shape.density for shape in shapes if shape.density]
    for values, ends in (
        ([shape.batch for shape in shapes], (1, 256)),
        ([shape.activity for shape in shapes], (0.001, 0.5)),
        (densities, (0.001, 0.5)),
    ):
        np.testing.assert_allclose((min(values), max(values)), ends)
    assert len(densities) == 10
    assert sum(shape.recurrent for shape in shapes) == 6
