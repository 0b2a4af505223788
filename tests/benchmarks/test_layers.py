"""The benchmark of delays and convolutions compares like with like, and reports the right ratios."""

from dataclasses import replace

import pytest
import torch

from benchmarks.harness import check, norm
from benchmarks.layers import report
from benchmarks.layers.__main__ import main
from benchmarks.layers.workloads import WORKLOADS
from benchmarks.results import Machine, Results, Row
from benchmarks.systems import SYSTEMS, System
from benchmarks.systems.ours import OurRunner
from tests.benchmarks.miniatures import assert_same

DELAYS = replace(WORKLOADS["delays"], inputs=30, hidden=(11,), classes=3, longest=5, steps=30, batch=3, activity=0.1)
CONVOLUTIONS = replace(WORKLOADS["deep"], side=11, channels=(5, 4), classes=3, steps=8, batch=2, activity=0.1)


def outcome_of(system, workload, variant=""):
    pytest.importorskip(SYSTEMS[system].package)
    with torch.compiler.set_stance("force_eager"):
        return SYSTEMS[system].build(workload, "train", "cpu", variant).call()


@pytest.mark.parametrize(
    ("system", "variant", "workload"),
    [
        ("fourier", "FFT", DELAYS),
        ("fourier", "DFT matrices", DELAYS),
        ("snntorch", "eager", CONVOLUTIONS),
        ("snntorch", "compiled step, channels-last", CONVOLUTIONS),
        ("spikingjelly", "eager, channels-last", CONVOLUTIONS),
        ("spikingjelly", "compiled step", CONVOLUTIONS),
        ("snnfuse", "layers", CONVOLUTIONS),
    ],
)
def test_each_system_has_the_loss_and_gradients_of_our_graph(system, variant, workload):
    ours = OurRunner(workload, "train", "cpu", backend="reference")
    assert_same(outcome_of(system, workload, variant), ours.call())


@pytest.mark.parametrize("longest", [5, 6])
def test_dcls_has_our_loss_and_gradient_norms_with_an_even_or_odd_kernel(longest):
    workload = replace(DELAYS, longest=longest)
    outcomes = outcome_of("dcls", workload), OurRunner(workload, "train", "cpu", backend="reference").call()
    theirs, ours = (
        Row("delays", "train", "dcls", loss=float(loss), gradient_norms={k: norm(v) for k, v in gradients.items()})
        for loss, gradients in outcomes
    )
    checked = check(theirs, ours, workload.tolerance)
    assert max(checked.loss_error, checked.gradient_error) < 1e-4


@pytest.mark.parametrize(
    "workload",
    [
        replace(DELAYS, hidden=(40, 40), classes=20, longest=40, steps=120, batch=8, activity=0.03),
        replace(WORKLOADS["nmnist"], batch=2),
    ],
)
def test_every_layer_fires_at_about_the_activity_asked_for(workload):
    rates_hz = OurRunner(workload, "train", "cpu", backend="reference").rates_hz()
    assert len(rates_hz) > 1
    assert list(rates_hz.values()) == pytest.approx([1000 * workload.activity] * len(rates_hz), rel=0.25)


def timed(workload, system, variant, ms, mb, **fields):
    return Row(workload, "train", system, variant, median_ms=ms, quartiles_ms=(ms, ms), peak_mb=mb, loss=2.0, **fields)


def test_speed_and_memory_are_compared_with_the_same_row_of_a_peer():
    rows = [
        timed("nmnist", "snntorch", "eager, channels-last", 60.0, 200.0),
        timed("nmnist", "snntorch", "compiled network", 80.0, 50.0),
        timed("nmnist", "spikingjelly", "eager", 90.0, 100.0),
        timed("nmnist", "spikingjelly", "compiled step", 1.0, 1.0, status="disagrees"),
        timed("nmnist", "snnfuse", "", 10.0, 40.0),
        timed("nmnist", "snnfuse", "layers", 30.0, 100.0),
        timed("long-25", "snnfuse", "", 100.0, 10.0),
        timed("long-250", "snnfuse", "", 125.0, 12.0),
    ]
    results = Results(Machine("cpu", "a CPU", None, 2, 1, {}), {row.workload: "a network" for row in rows}, rows)
    summary = report.markdown(results).partition("## Against the peers")[2]
    cells = [[cell.strip() for cell in line.split("|")[2:-1]] for line in summary.splitlines() if line[:3] == "| `"]
    assert cells == [
        ["snnfuse", "10.0", "snnTorch, eager, channels-last", "60.0", "6.00x", "40.0, 200", "0.200"],
        ["snnfuse", "10.0", "SpikingJelly, eager", "90.0", "9.00x", "40.0, 100", "0.400"],
        ["snnfuse, snn.nn layers", "30.0", "snnTorch, eager, channels-last", "60.0", "2.00x", "100, 200", "0.500"],
        ["100", "1.00x", "10.0"],
        ["125", "1.25x", "12.0"],
    ]


def test_a_missing_peer_is_skipped_and_an_update_keeps_other_rows(tmp_path, monkeypatch):
    for name in "dcls", "jax":
        monkeypatch.setitem(SYSTEMS, name, System(name, "", "no_such_package", SYSTEMS[name].kinds))
    common = ["--workloads", "delays", "--device", "cpu", "--out", str(tmp_path), "--update"]
    for name in "dcls", "jax":
        assert main([*common, "--threads", "1", "--systems", name]) == 0
    rows = Results.read(tmp_path / "cpu.json").rows
    assert [(row.system, row.note) for row in rows] == [("dcls", "not installed"), ("jax", "not installed")]
    with pytest.raises(SystemExit):  # rows from another number of threads may not join them
        main([*common, "--threads", "2", "--systems", "dcls"])
