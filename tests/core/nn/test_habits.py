"""A stack of layers does what PyTorch users expect of any module."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import snn
from snn import Learnable, ms
from snn.nn import Neurons, OverTime, Recurrent


def make(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(
            OverTime(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8)),
            Neurons(snn.Leaky(Learnable(0.9)), shape=8),
            OverTime(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2)),
            nn.Flatten(2),
            nn.Linear(32, 12),
            Recurrent(12, snn.LIF(tau_mem=Learnable(10 * ms), resting_mv=0, reset_mv=0, threshold_mv=0.3)),
        )


def frames(steps=8, batch=2, side=10):
    return (torch.rand(steps, batch, 2, side, side, generator=torch.Generator().manual_seed(0)) < 0.2).float()


def results(call, module, x=None):
    module.zero_grad()
    y = call(frames() if x is None else x)
    y.float().square().mean().backward()
    found = [y.detach(), *(p.grad for name, p in module.named_parameters() if name != "0.0.bias")]  # it is normed away
    assert all(value.any() and value.isfinite().all() for value in found)
    return found


def assert_unchanged(call, module, x=None):
    plain = make()
    torch.testing.assert_close(results(call, module, x), results(plain, plain), check_dtype=False, atol=1e-6, rtol=1e-3)


def test_copies_pickles_and_state_dicts():
    used, file = make(), io.BytesIO()
    used(frames())
    torch.save(used, file)
    file.seek(0)
    loaded = make(seed=1)
    loaded.load_state_dict(used.state_dict())
    for other in (copy.deepcopy(used), torch.load(file, weights_only=False), loaded):
        assert_unchanged(other, other)


def test_float64():
    module = make().double()
    assert module(frames().double()).dtype == torch.float64
    assert_unchanged(module, module, frames().double())


def test_gradients_of_voltages_match_finite_differences():
    layer = Neurons(snn.Leaky(Learnable(0.8)), 3, synapse=snn.ExponentialCurrent(tau=Learnable(3 * ms)), spiking=False)
    names, values = zip(*layer.double().named_parameters(), strict=True)
    assert names == ("beta", "log_synapse_tau")

    def output(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x,))

    assert torch.autograd.gradcheck(output, (torch.rand(4, 2, 3, 2, dtype=torch.float64, requires_grad=True), *values))


def test_channels_last():
    module = make().to(memory_format=torch.channels_last)
    x = frames().flatten(0, 1).to(memory_format=torch.channels_last).unflatten(0, (8, 2))
    assert_unchanged(module, module, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    module = make()
    assert_unchanged(lambda x: checkpoint(module, x.requires_grad_(), use_reentrant=reentrant), module)


def test_torch_compile():
    module = make()
    compiled = torch.compile(module, backend="aot_eager")
    assert_unchanged(compiled, module)
    assert torch.equal(compiled(frames(5, 3)), module(frames(5, 3)))


def test_distributed_data_parallel(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        module = make()
        wrapped = nn.parallel.DistributedDataParallel(module)
        for _ in range(2):  # a parameter that got no gradient would fail the second time
            assert_unchanged(wrapped, module)
    finally:
        dist.destroy_process_group()


def test_autocast_and_half_precision_keep_the_state_in_float32():
    module = make()
    with torch.autocast("cpu", torch.bfloat16):
        assert results(module, module)[0].dtype == torch.bfloat16
        spikes, state = Neurons(snn.IF())(torch.full((600, 1, 1), 2.0**-9, dtype=torch.bfloat16), return_state=True)
    assert spikes.nonzero().tolist() == [[512, 0, 0]]  # in bfloat16 the sum would stop at 0.5
    assert state["voltage"].dtype == torch.float32
    assert results(module.bfloat16(), module, frames().bfloat16())[0].dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_after_a_first_call_without_gradients(mode):
    module = make()
    with mode():
        y = module(frames(side=12))
    assert not y.requires_grad and torch.equal(y, results(module, module, frames(side=12))[0])


def test_the_input_may_change_shape_between_calls_and_before_a_backward_pass():
    module = make()
    inputs = [frames(*shape) for shape in ((8, 2, 10), (5, 3, 10), (8, 1, 18), (8, 2, 10))]
    sum(module(x).square().mean() for x in inputs).backward()
    alone = [results(fresh := make(), fresh, x)[1] for x in inputs]
    torch.testing.assert_close(module[0][0].weight.grad, sum(alone))


def test_a_stack_learns():
    module, labels = make(), torch.arange(8) % 2
    x = frames(batch=8) * (torch.arange(2) == labels[:, None])[..., None, None]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    for _ in range(30):
        scores = module(x).sum(0)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
    assert torch.equal(scores.argmax(1), labels)
