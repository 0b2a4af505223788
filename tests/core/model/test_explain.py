import re
from pathlib import Path

import pytest
import torch

import snn
from snn.kernels.fused.run import FusedScan
from tests.core.networks import layer, spikes


def explained(capsys, model, **size):
    model.explain(**size)
    return capsys.readouterr().out


def test_it_names_the_stages_links_algorithms_scheme_and_source(backend, device, capsys):
    model = snn.Model(snn.compile(layer(width=100, size=40, p=0.02)), backend=backend).to(device)
    text = explained(capsys, model)
    for line in (
        f"backend {backend!r}: 1,000 steps, batch of 32",
        "Stage 1, recurrent: h (40)",
        "Link x_h: x.value -> h, Masked 100 x 40",
        "Link h_h: h.spikes -> h, Masked 40 x 40, delay of 2 steps",
        "After the time loop, in PyTorch: out_projection, out",
    ):
        assert line in text
    if backend == "reference":
        assert "No source is generated" in text
        return
    assert ("from CSR" if backend == "cpu" else "tensor cores") in text and "weight gradient: " in text
    assert re.search("GPU scheme, backward: (Solo|unknown)", text)
    sources = [Path(path).read_text() for path in re.findall(r"Source, \w+: (.*)", text)]
    assert len(sources) == 2 and all(("simd" if backend == "cpu" else "triton") in source for source in sources)


@pytest.mark.parametrize("budget", [None, 2_000_000])
def test_the_memory_that_it_expects_is_what_a_call_keeps(budget, capsys, monkeypatch):
    model = snn.Model(snn.compile(layer(size=100)), backend="cpu", memory_budget=budget)
    expected = float(re.search(r"With gradients: ([\d.]+) MB", explained(capsys, model, steps=900, batch=8))[1])
    scans, call = [], FusedScan.__call__
    monkeypatch.setattr(FusedScan, "__call__", lambda scan, *options: scans.append(scan) or call(scan, *options))
    model({"x": spikes(900, 8)})
    chunks = scans[0].chunks
    longest = max(chunk.stop - chunk.start for chunk in chunks) / (chunks[-1].stop - chunks[-1].start)
    kept = [x for buffer, x in chunks[-1].buffers.items() if buffer.name in ("h", "h.spikes")]
    assert (len(chunks) > 1) == bool(budget)
    assert expected == pytest.approx(longest * sum(x.nbytes for x in kept) / 1e6, rel=0.15)


def test_a_frozen_model_has_no_backward_pass_and_explaining_changes_nothing(capsys):
    model = snn.Model(snn.compile(layer())).requires_grad_(False)
    before = model({"x": spikes()}).outputs["y"]
    text = explained(capsys, model)
    assert "backward" not in text and "With gradients" not in text and "Without gradients" in text
    assert torch.equal(model({"x": spikes()}).outputs["y"], before)


def test_the_default_batch_is_one_for_a_network_without_inputs(capsys):
    net = snn.Network("free")
    net.population("h", size=3, neuron=snn.LIF())
    assert "batch of 1\n" in explained(capsys, snn.Model(snn.compile(net)))
    assert "batch of 32\n" in explained(capsys, snn.Model(snn.compile(layer())))


def test_learned_delays_and_biases_are_explained(capsys):
    model = snn.Model(snn.compile(layer(bias=True, delay=snn.Learnable(1 * snn.ms, high=4 * snn.ms))))
    assert "Interpolated" in explained(capsys, model)
