"""The simulation recipes against the published models, and against NEST 3.10 on the same parameters."""

import re

import matplotlib.image
import numpy as np
import pytest
import torch

import snn
from snn.recipes import brunel, microcircuit, vogels_abbott

NEST = {  # the rate in Hz, and the coefficient of variation of intervals
    "synchronous regular": (332.5, 0.00),
    "synchronous irregular, fast": (58.4, 0.85),
    "asynchronous irregular": (37.5, 0.42),
    "synchronous irregular, slow": (5.8, 0.64),
}


@pytest.mark.parametrize("regime", NEST)
def test_brunels_regimes_have_nests_rate_and_variability(regime):
    rate, cv = NEST[regime]
    duration_ms = 200 if regime == "synchronous regular" else brunel.DURATION_MS
    seeds = 5 if regime.endswith("slow") else 1  # it has few bursts, so its rate varies by 4% from run to run
    runs = [brunel.spikes(*brunel.REGIMES[regime], duration_ms, seed) for seed in range(seeds)]
    assert np.mean([run.rates_hz().mean() for run in runs]) == pytest.approx(rate, rel=0.05)
    # NEST's figures have two decimals.
    assert np.mean([run.cv_isi().nanmean() for run in runs]) == pytest.approx(cv, rel=0.1, abs=0.005)


def test_brunels_recipe_prints_and_draws_each_regime(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(brunel, "SETTLE_MS", 0)
    brunel.main([f"--out-dir={tmp_path}", "--t-ms=200"])
    assert re.findall(r"^(.+?) +g .* Hz, CV of intervals", capsys.readouterr().out, re.MULTILINE) == list(NEST)
    assert matplotlib.image.imread(tmp_path / "regimes.png").std() > 0


def test_the_microcircuit_has_the_published_size():
    graph = snn.compile(microcircuit.network()).graph
    counts = [graph.connectivity(k.weight).count for k in graph.projections.values() if k.source]
    assert sum(cells.size for cells in graph.populations.values()) == 77_169
    assert len(counts) == 55 and round(sum(counts), -5) == 298_900_000


def test_a_spike_of_the_microcircuit_gives_the_published_postsynaptic_potential():
    """The reference chose its 87.81 pA for a peak of 0.15 mV."""
    graph = snn.compile(microcircuit.network(0.001)).graph
    net = snn.Network("one", dt=graph.dt_ms * snn.ms)
    x = net.input("x", shape=("time", "batch", 1), signal_type="spikes")
    cell = net.population("cell", size=1, neuron=snn.LIF(tau_mem=10 * snn.ms, capacitance_nf=0.25, resting_mv=-65))
    synapse, weight = graph.projections["L4E_L4E"].synapse, microcircuit.WEIGHT_PA * snn.pA
    net.connect(x, cell.excitatory, name="x_cell", synapse=synapse, weight=weight)
    net.output("v", cell.voltage)
    run = snn.Model(snn.compile(net), backend="reference").double()({"x": torch.eye(40)[:, :1, None].double()})
    assert run.outputs["v"].max().item() + 65 == pytest.approx(0.15, rel=0.002)


def test_a_small_microcircuit_prints_eight_rates_and_draws_them(tmp_path, capsys):
    microcircuit.main([f"--out-dir={tmp_path}", "--scale=0.01", "--t-ms=200"])
    rates = dict(re.findall(r"^(L\w+) +([\d.]+) Hz; published", capsys.readouterr().out, re.MULTILINE))
    assert tuple(rates) == microcircuit.NAMES and 1 < np.mean([float(rate) for rate in rates.values()]) < 50
    assert matplotlib.image.imread(tmp_path / "activity.png").std() > 0


@pytest.mark.parametrize("scale", ["0", "nan", "-1"])
def test_a_scale_that_leaves_no_cells_is_refused(tmp_path, capsys, scale):
    with pytest.raises(SystemExit):
        microcircuit.main([f"--out-dir={tmp_path / 'run'}", f"--scale={scale}"])
    assert "scale: expected at least" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_vogels_abbott_keeps_firing_after_its_input_stops(tmp_path, capsys):
    vogels_abbott.main([f"--out-dir={tmp_path}", "--t-ms=200"])
    assert 10 < float(re.findall(r"mean rate ([\d.]+) Hz", capsys.readouterr().out)[0]) < 30
    assert matplotlib.image.imread(tmp_path / "activity.png").std() > 0
