"""The benchmark compares like with like: ours and the plain PyTorch loop compute the same things."""

import pytest
import torch

from benchmarks.custom_neuron import CopiedLif
from benchmarks.systems import pytorch_loop
from benchmarks.systems.ours import OurRunner
from tests.benchmarks.miniatures import MINIATURES, assert_same


@pytest.mark.parametrize("name", MINIATURES)
def test_ours_and_the_pytorch_loop_agree_in_loss_and_gradients(name):
    workload = MINIATURES[name]
    ours = OurRunner(workload, workload.modes[0], "cpu", backend="reference")
    loop = pytorch_loop.build(workload, workload.modes[0], "cpu", "eager")
    taus = getattr(workload, "time_constants", {})  # ours learns their logarithms
    assert_same(ours.call(), loop.call(), lambda key: torch.from_numpy(taus[key]) if key in taus else 1)
    assert all(rate > 10 for rate in ours.rates_hz().values())


def test_the_custom_neuron_is_the_built_in_one():
    runners = [
        OurRunner(MINIATURES["rlif"], "train", "cpu", backend="reference", neuron=n) for n in (CopiedLif(), None)
    ]
    assert_same(*(runner.call() for runner in runners))


def test_the_loop_gives_the_same_network_by_gathering_sources_as_by_adding_rows():
    workload = MINIATURES["ei"]
    by_rows, by_gathering = (pytorch_loop.build(workload, "infer", "cpu", "eager") for _ in range(2))
    by_gathering.loss = pytorch_loop.balanced_loss(workload, by_rows.parameters, lambda step: step, gathers=True)
    assert_same(by_gathering.call(), by_rows.call())
