"""Sparse links, with repeated pairs and a delay for each connection, against dense ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from snn.kernels import KernelError, Link, Program, Sparse
from tests.kernels.programs import assert_agree, fill, lif
from tests.kernels.sparse_programs import run_densely, sparse_case


def dense_equivalent(case):
    return case.everything("reference", run=run_densely)


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_equals_dense_links(seed):
    case = sparse_case(seed)
    assert_agree(case.everything("reference"), dense_equivalent(case))


@pytest.mark.parametrize("seed", range(8))
def test_a_fused_backend_equals_dense_links(seed, backend, device):
    case = sparse_case(seed, steps=7, batches=(1, 3))
    assert_agree(case.everything(backend, device, memory_budget=[None, 1][seed % 2]), dense_equivalent(case))


@pytest.mark.parametrize("seed", range(8, 60))
def test_the_cpu_equals_dense_links_at_any_batch_and_thread_count(seed, threads):
    threads(1 + seed % 3)
    case = sparse_case(seed, steps=[3, 40][seed % 2], batches=(1, 2, 5, 80))
    assert_agree(case.everything("cpu", memory_budget=[None, 1][seed // 2 % 2]), dense_equivalent(case))


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_listed_events_are_the_recorded_spikes(backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    case, done = sparse_case(1, batches=(3,), sizes=(19,)).to(device), []
    case = replace(case, program=replace(case.program, listed=("a.s",)))
    result = case.run(backend, memory_budget=1, progress=done.append)
    assert result.events["a.s"].shape[1] > 20 and done[-1] == 11 and done == sorted(done)
    assert torch.equal(result.events["a.s"].long(), result.recorded["a.s"].nonzero().T.cpu())


@pytest.mark.parametrize(
    ("starts", "targets", "message"),
    [([0, 1, 3], [0, 1], "starts"), ([0, 2, 1, 2], [0, 1], "must ascend"), ([0, 1, 2], [0, 4], "from 0 to 3")],
)
def test_indices_that_would_reach_outside_memory_are_refused(starts, targets, message):
    with pytest.raises(ValueError, match=message):
        Sparse(np.array(starts), np.array(targets, np.uint16), 4)


def test_groups_cannot_share_a_drive():
    links = {"xa": Link("x", "a", drive="both"), "xb": Link("x", "b", drive="both")}
    with pytest.raises(KernelError, match="cannot share a drive"):
        fill(Program({"x": 3}, {"a": lif("a", 4), "b": lif("b", 4)}, links), 2, 1).run("cpu")
