"""The GPU's encoders against the CPU's. Without a GPU they run in Triton's interpreter, and are compiled for one."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn import DatasetEncoder
from snn.inputs.streams import PoissonStream
from tests.core.inputs.support import graph, snapshot

gpu = pytest.importorskip("snn.inputs.gpu")
CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(("first_step", "window"), [(0, (0, 40)), (2**33 + 100, (20, 170))])
def test_poisson_spikes_are_the_cpus(first_step, window):
    chance = np.random.default_rng(0).random((2, 3, 50), np.float32) ** 3
    chance[:, 0, :5] = 0, 1, 1e-35, 1e-9, 0.9999
    stream = PoissonStream(chance, np.array([7, 2]), 200, seed=3, epoch=4, first_step=first_step, dropout=(5, 0.3))
    expected = stream.read(*window, CPU)
    assert expected.any() and torch.equal(stream.whole()[slice(*window)], expected)
    assert torch.equal(stream._read_with_triton(*window, DEVICE).cpu(), expected)


@pytest.mark.parametrize("kind", ["event_bin", "event_count"])
def test_augmented_events_are_the_cpus_in_any_window(tmp_path, kind):
    rng, count = np.random.default_rng(0), 4000
    sample = rng.choice([0, 1, 3], count, p=[0.7, 0.2, 0.1])  # sample 2 has no event
    arrays = dict(
        event_sample=sample, event_channel=rng.integers(70, size=count), event_time_ms=rng.uniform(0, 30, count)
    )
    arrays["labels"] = np.arange(4)
    binding = snapshot(tmp_path, arrays, DatasetEncoder(kind, 30), time_shift_ms=5, channel_dropout=0.4)
    opened = snn.open_snapshot(graph(x=70), binding)
    events = opened.batch([3, 2, 0], epoch=1, augment=True).inputs["x"]
    whole = events.read(0, 30, CPU)
    assert whole.max() > (kind == "event_count")
    for window in ((0, 30), (7, 19)):
        assert torch.equal(events.read(*window, CPU), whole[slice(*window)])
        on_device = gpu.scatter_events(events, *window, DEVICE)
        assert on_device.dtype == whole.dtype and torch.equal(on_device.cpu(), whole[slice(*window)])
    assert not gpu.scatter_events(opened.batch([2]).inputs["x"], 0, 30, DEVICE).any()
    sent = pickle.loads(pickle.dumps(events))
    assert len(sent.events) == (sample != 1).sum() and torch.equal(sent.read(0, 30, CPU), whole)


def test_an_augmented_array_is_the_same_in_any_window(tmp_path):
    arrays = dict(features=np.random.default_rng(0).random((30, 6, 4)) < 0.5, labels=np.arange(6))
    binding = snapshot(tmp_path, arrays, DatasetEncoder("prebinned_spikes"), time_shift_ms=5, channel_dropout=0.2)
    values = snn.open_snapshot(graph(), binding).batch(range(6), augment=True).inputs["x"]
    windows = [values.read(start, start + 3, DEVICE).cpu() for start in range(0, 30, 3)]
    assert torch.equal(torch.cat(windows), values.read(0, 30, CPU))


COMPILE = """
import torch
from triton.backends.compiler import GPUTarget
from snn.inputs import gpu

byte, word, long, single = (torch.zeros(1, dtype=t) for t in (torch.uint8, torch.int32, torch.int64, torch.float32))
for kernel, args in (
    (gpu._POISSON, (byte, single, long, 1, 1, 1)),
    (gpu._SCATTER[False], (byte, long, long, 1, 1, 1, 1)),
    (gpu._SCATTER[True], (word, long, long, 1, 1, 1, 1)),
):
    print(kernel.compile(args, GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


def test_the_kernels_compile_with_exactly_rounded_arithmetic():
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    ptx = subprocess.check_output(
        [sys.executable, "-c", COMPILE], cwd=Path(__file__).parents[3], env=environment, text=True
    )
    assert ptx.count(".entry") == 3 and "div.rn.f32" in ptx
    assert [word for word in ("fma.", ".approx", "div.full", ".ftz", ".f64") if word in ptx] == []
