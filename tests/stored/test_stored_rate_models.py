"""Runs of `nlb.fit`, each beside the rates and latents that the release which wrote it predicted."""

from pathlib import Path

import numpy as np
import pytest

from snn.nlb import Run


@pytest.mark.parametrize("name", ["nlb-0.1/smoothed", "nlb-0.1/causal", "nlb-v2"])
def test_a_stored_run_predicts_as_it_did(name):
    folder = Path(__file__).parent / name
    with np.load(folder / "expected.npz") as expected:
        rates = Run.load(folder).ensemble(backend="reference")(expected["heldin"])
        for part in "main", "forward", "latents":
            np.testing.assert_allclose(getattr(rates, part), expected[part], rtol=1e-5, atol=1e-6)
