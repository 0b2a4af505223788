"""The benchmark of large circuits gives every system the same network, and says which rows cannot be compared."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import snn
from benchmarks.circuits import report
from benchmarks.circuits.__main__ import main
from benchmarks.circuits.cases import WORKLOADS, Workload, plan
from benchmarks.circuits.models import Brunel, Microcircuit, VogelsAbbott
from benchmarks.circuits.parent import ROOT, measure
from benchmarks.circuits.regimes import variability
from benchmarks.circuits.simulation import Schedule
from benchmarks.circuits.systems import SYSTEMS, ours, torch_loops
from benchmarks.harness import check
from benchmarks.results import Machine, Results, Row
from snn.recipes import microcircuit


@pytest.mark.parametrize("system", ["torch-sparse", "torch-masked"])
def test_a_pytorch_loop_gives_our_loss_and_a_gradient_for_every_connection(system):
    shape = dict(inputs=30, sizes=(60,), probability=0.1, classes=3, steps=30, batch=3, density=0.2, activity=0.1)
    layer = replace(WORKLOADS["training"].model, **shape)
    expected, loop = ours.trainer(layer, "cpu", "snnfuse").call(), torch_loops.trainer(layer, "cpu", system, "eager")
    for outcome in loop.call(), loop.call():  # the second call finds the buffers of the first
        assert float(outcome.loss) == pytest.approx(float(expected.loss), rel=1e-5)
        for name, wanted in expected.gradients.items():
            assert wanted.count_nonzero() > wanted.numel() / 2, name
            torch.testing.assert_close(outcome.gradients[name], wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))


def test_ours_and_brian2_fire_at_the_same_rate_in_processes_of_their_own():
    schedules = dict.fromkeys(("brian2", "snnfuse"), Schedule(100, 200, 2))
    cases = list(plan({"coba": Workload(VogelsAbbott(), schedules)}, SYSTEMS, threads=1, device="cpu"))
    (brian, versions), (our, _) = measure(cases, {}, timeout=600)
    assert (brian.status, our.status, our.checked_against) == ("ok", "ok", "brian2")
    assert 14 < our.loss < 20
    assert brian.repeats == our.repeats == 2
    assert our.peak_mb > our.imports_mb > 0
    assert "brian2" in versions


def test_the_peers_microcircuit_is_the_published_one_and_the_recipes():
    model = Microcircuit()
    assert (sum(model.sizes.values()), len(model.totals)) == (77_169, 55)
    assert sum(model.totals.values()) == pytest.approx(298.9e6, abs=0.05e6)
    small = replace(model, scale=0.002)
    graph = snn.compile(microcircuit.network(small.scale)).graph
    assert {name: population.size for name, population in graph.populations.items()} == small.sizes
    for (source, target), total in small.totals.items():
        assert len(graph.connections(f"{source}_{target}")) == total


def test_the_peers_connections_have_the_indegree_of_their_model():
    model = Brunel(cells=500, indegree=50)
    for source, indegree in ("E", 40), ("I", 10):
        matrix = model.connections(source)
        assert matrix.shape == (model.sizes[source], 500)
        assert set(np.bincount(matrix.indices, minlength=500)) == {indegree}


def test_the_variability_of_nests_spikes_is_defined_as_ours_is():
    steps, cells = (torch.rand(2000, 30, generator=torch.Generator().manual_seed(0)) < 0.002).nonzero().int().T
    spikes = snn.SpikeTimes(steps, torch.zeros_like(steps), cells, 0.1, 30, 1, 0, 2000)
    found = variability(spikes.times_ms.numpy(), cells.numpy(), least_intervals=2)
    assert found == pytest.approx(float(spikes.cv_isi().nanmean()))


def test_a_child_needs_neither_pytorch_nor_snn_until_its_system_does():
    code = (
        "import sys, benchmarks.circuits.child, benchmarks.circuits.regimes; print({'torch', 'snn'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"


def test_a_missing_environment_is_reported_and_an_update_keeps_other_rows(tmp_path):
    missing = str(tmp_path / "python")
    common = ["--workloads", "coba-4k", "--threads", "1", "--out", str(tmp_path), "--update"]
    for system in "nest", "brainpy", "nest":
        assert main([*common, "--systems", system, f"--{system}-python", missing]) == 0
    rows = Results.read(tmp_path / "cpu.json").rows
    assert [(row.system, row.status) for row in rows] == [("nest", "skipped"), ("brainpy", "skipped")]
    assert "environment was not found" in (tmp_path / "cpu.md").read_text()


def test_a_row_that_overruns_its_time_fails_by_itself():
    cases = list(plan({"brunel": WORKLOADS["brunel"]}, ["brian2"], threads=1, device="cpu"))
    ((row, _),) = measure(cases, {}, timeout=0.01)
    assert (row.status, row.note) == ("failed", "not finished in 0.01 s")


def test_a_peer_at_another_rate_is_flagged_and_left_out_of_the_comparison():
    def timed(system, ms, rate_hz):
        return Row("brunel", "simulate", system, median_ms=ms, quartiles_ms=(ms, ms), loss=rate_hz)

    rows = [timed("brian2", 4000, 37.0), timed("brainpy", 1000, 20.0), timed("snnfuse", 500, 37.5)]
    rows = [check(row, rows[0], Brunel.tolerance) for row in rows]
    text = report.markdown(Results(Machine("cpu", "a CPU", None, 2, 1, {}), {"brunel": "a network"}, rows))
    assert "Disagrees with Brian2" in text
    assert "8.00x" in text
    assert "2.00x" not in text


def test_on_a_gpu_only_ours_runs_and_it_runs_every_workload():
    cases = plan(WORKLOADS, SYSTEMS, threads=2, device="cuda")
    assert [(case.row.workload, case.row.system) for case in cases] == [(name, "snnfuse") for name in WORKLOADS]
