"""Poisson links, against SciPy's distribution."""

import numpy as np
import pytest
import torch
from scipy import stats

from snn.kernels import Group, Link, Poisson, Program, scan


def counts(backend, device, mean, steps, batch, cells, salts=(1,), weight=None):
    """(salts, time, batch, cells) drives."""
    keys = torch.randint(256, (steps, batch, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def step(state, drives, constants):
        return state, drives

    links = {salt: Link("keys", "a", kind=Poisson(mean, salt)) for salt in salts}
    program = Program({"keys": 8}, {"a": Group(cells, step, ("v",), salts)}, links, salts)
    weights = dict.fromkeys(salts, torch.ones(cells, device=device) if weight is None else weight)
    state = {"a": torch.zeros(1, 1, cells, device=device)}
    result = scan(program, {"keys": keys.to(device)}, weights, {}, state, backend=backend)
    return torch.stack(list(result.recorded.values()))


@pytest.mark.parametrize("mean", [0.003, 0.4, 2.0, 11.5, 300.0, 1e6])
def test_counts_follow_the_poisson_distribution(mean):
    found = counts("cpu", "cpu", mean, 200, 2, 1000).numpy().ravel()
    edges = np.unique(stats.poisson.ppf([0.001, 0.01, *np.arange(0.1, 1, 0.1), 0.99, 0.999], mean))
    expected = np.diff([0, *stats.poisson.cdf(edges, mean), 1]) * found.size
    assert stats.chisquare(np.bincount(np.searchsorted(edges, found)), expected).pvalue > 1e-3


def test_counts_are_independent_between_links_steps_samples_and_cells():
    found = counts("cpu", "cpu", 2.0, 100, 2, 1000, salts=(1, 2))
    for axis in range(4):
        pair = torch.stack([found.narrow(axis, first, found.shape[axis] - 1).flatten() for first in (0, 1)])
        assert pair.corrcoef()[0, 1].abs() < 4 / pair.shape[1] ** 0.5


@pytest.mark.parametrize("mean", [0.0, 0.01, 2.0, 40.0, 5e4])
def test_every_backend_draws_the_same_counts_and_has_their_gradient(mean, backend, device):
    weight = (torch.arange(37.0, device=device) / 4).requires_grad_()
    found = counts(backend, device, mean, 5, 3, 37, salts=(2**62 + 5,), weight=weight)
    plain = counts("reference", "cpu", mean, 5, 3, 37, salts=(2**62 + 5,))
    assert torch.equal(found.detach().cpu(), plain * weight.detach().cpu())
    found.sum().backward()
    assert torch.equal(weight.grad.cpu(), plain.sum((0, 1, 2)))
