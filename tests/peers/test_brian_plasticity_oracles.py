"""The oracles for plasticity agree with closed forms, so their order of updates is the one that they describe."""

from importlib.util import find_spec

import numpy as np
import pytest

if find_spec("brian2") is None:
    pytest.skip("Brian2 is not installed", allow_module_level=True)

from tests.peers import brian_plasticity as oracle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# One source fires at 5 ms, and one target at 10 ms. Their three connections see the source at 5, 10 and 13 ms.
PAIR = np.eye(40)[:, [10]], np.eye(40)[:, [20]], ([0, 0, 0], [0, 0, 0]), 0.25
TIMING = {"dt_ms": 0.5, "delays_ms": [0, 5, 8]}
BEFORE, AFTER = np.exp(-5 / 20), np.exp(-3 / 20)


@pytest.mark.parametrize("rule, up, down", [(oracle.additive_stdp, 1, 1), (oracle.multiplicative_stdp, 0.875, 0.125)])
def test_one_pair_of_spikes_gives_the_stdp_window(rule, up, down):
    weights = rule(*PAIR, **TIMING, a_plus=0.1, a_minus=0.2, w_max=2.0)
    np.testing.assert_allclose(weights - 0.25, [0.1 * up * BEFORE, 0.1 * up, -0.2 * down * AFTER])


def test_the_inhibitory_window_is_symmetric_and_each_source_spike_depresses():
    weights = oracle.inhibitory_stdp(*PAIR, **TIMING)
    np.testing.assert_allclose(weights - 0.25, 0.01 * (np.array([BEFORE, 1, AFTER]) - 0.12))


@pytest.mark.parametrize("tau_fac_ms", [0.0, 530.0])
def test_a_second_spike_delivers_what_has_recovered(tau_fac_ms):
    spikes = np.eye(40)[:, [2, 22]].sum(1, keepdims=True)
    received = oracle.tsodyks_markram(spikes, ([0], [0]), 3.0, dt_ms=1.0, delays_ms=4, U=0.2, tau_fac_ms=tau_fac_ms)
    u = 0.2 + 0.8 * (0.2 * np.exp(-20 / tau_fac_ms) if tau_fac_ms else 0)
    expected = np.zeros((40, 1))
    expected[[6, 26], 0] = 3 * 0.2, 3 * u * (1 - 0.2 * np.exp(-20 / 800))
    np.testing.assert_allclose(received, expected)
