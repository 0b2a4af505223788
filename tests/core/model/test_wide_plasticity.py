"""The CPU lists a plastic link's cells in 16 bits where they fit, and otherwise in 32."""

import numpy as np
import pytest
import torch

import snn
from tests.core.taught import inputs, taught, trains


@pytest.mark.parametrize("cells", [2**16, 2**16 + 3])
def test_the_last_cells_of_a_wide_population_learn_as_in_the_reference(cells):
    rng, last = np.random.default_rng(0), cells - 1 - np.arange(6)
    edges = snn.Edges(rng.choice(last, 150), rng.choice(last, 150))
    rule = snn.STDP(a_plus=0.02, a_minus=0.03, w_max=1.0)
    bundle = snn.compile(taught(cells, cells, connectivity=edges, weight=0.5, plasticity=rule))
    given = inputs(*trains(0, 8, cells, cells, chance=0.3))
    found, expected = (snn.Model(bundle, backend=name)(given, record=["k.jump"]) for name in ("cpu", "reference"))
    torch.testing.assert_close(found.state["k.weight"], expected.state["k.weight"])
    torch.testing.assert_close(found.recordings, expected.recordings)
    assert (expected.state["k.weight"] != 0.5).float().mean() > 0.5
