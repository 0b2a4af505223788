"""Threads divide the batch and share large products, and none of that changes a bit."""

import ctypes
import threading
import time
from dataclasses import replace

import pytest
import torch

from snn.kernels.cpu import engine
from snn.kernels.cpu import threads as launching
from snn.kernels.private.pytorch import openmp_parallel
from tests.kernels.programs import assert_agree, fill, layer

MULTIPLY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


@pytest.fixture
def helped(monkeypatch):
    """An event that is set once a thread has done a part of another's product."""
    if not openmp_parallel():
        pytest.skip("threads help each other only under OpenMP")
    address, *others = launching.sharing_functions()
    real, event, owners = MULTIPLY(address), threading.Event(), {}

    @MULTIPLY
    def watched(task, part, parts):
        if part == 0:
            owners[task] = threading.get_ident()
            if not event.is_set():
                time.sleep(0.001)  # on a busy machine, this gives a helper the time to start
        elif owners.get(task, threading.get_ident()) != threading.get_ident():
            event.set()
        real(task, part, parts)

    monkeypatch.setattr(engine, "sharing_functions", lambda: (ctypes.cast(watched, ctypes.c_void_p).value, *others))
    return event


def test_a_sample_does_not_depend_on_its_batch_or_the_thread_count(threads):
    case = fill(layer(70, 40, delay=1, recorded=("a.v",)), 300, 9, density=0.3).to("cpu", grad=False)
    case.weights = {name: w * 1.2345 for name, w in case.weights.items()}
    whole = []
    for count in (1, 2, 4):
        threads(count)
        whole.append(case.run("cpu").recorded["a.v"])
        assert_agree(case.everything("cpu"), case.everything("cpu"), tolerance=0)
    assert torch.equal(whole[0], whole[1]) and torch.equal(whole[0], whole[2])
    parts = {part: {k: x[:, 4:5] for k, x in getattr(case, part).items()} for part in ("inputs", "state", "history")}
    assert torch.equal(replace(case, **parts).run("cpu").recorded["a.v"], whole[0][:, 4:5])


@pytest.mark.parametrize("density", [0.1, 0.9])
def test_threads_share_the_products_of_a_single_sample_without_changing_a_bit(density, threads, helped):
    case, found = fill(layer(400, 810, delay=1), 40, 1, density=density), []
    for count in (1, 3):
        threads(count)
        found.append(case.everything("cpu"))
        assert helped.is_set() == (count > 1)
    assert_agree(found[1], case.everything("reference"))
    assert all(torch.equal(found[0][key], found[1][key]) for key in found[0] if key[0] != "d_history")


def test_a_thread_that_finishes_early_helps_without_changing_a_bit(threads, helped):
    case = fill(layer(400, 410, delay=1), 500, 3, density=0.9)
    case.weights["loop"] /= 8
    threads(2)
    found = [case.everything("cpu") for _ in range(4)]
    assert helped.is_set()
    assert_agree(found[0], case.everything("reference"))
    for again in found[1:]:
        assert_agree(again, found[0], tolerance=0)


def test_without_openmp_a_pool_of_threads_gives_the_same_bits(threads, monkeypatch):
    case, pools, on_pool = fill(layer(70, 40, delay=1), 300, 9, density=0.3), [], launching._on_pool
    threads(3)
    expected = case.everything("cpu")
    monkeypatch.setattr(launching, "openmp_parallel", lambda: None)
    monkeypatch.setattr(engine, "sharing_functions", launching.sharing_functions.__wrapped__)
    monkeypatch.setattr(launching, "_on_pool", lambda *args: pools.append(args[-1]) or on_pool(*args))
    assert_agree(case.everything("cpu"), expected, tolerance=0)
    assert pools == [3, 3]
    assert launching.parallel_map(lambda x: 12 // x, [1, 2, 3]) == [12, 6, 4]
