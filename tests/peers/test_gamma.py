"""The gamma recipe against a known result: a PING rhythm's period grows with the decay time of inhibition."""

import re

import matplotlib.image
import numpy as np

from snn.recipes import gamma


def test_the_rhythm_is_gamma_and_slows_as_gaba_decay_lengthens(tmp_path, capsys):
    gamma.main(["--out-dir", str(tmp_path), "--t-ms", "500"])
    hz = np.array(re.findall(r"rhythm at ([\d.]+) Hz", capsys.readouterr().out), dtype=float)
    assert 30 < hz[gamma.DECAYS_MS.index(9)] < 80
    assert (np.diff(hz) < 0).all() and hz[0] > 2 * hz[-1]
    assert np.corrcoef(gamma.DECAYS_MS, 1 / hz)[0, 1] > 0.98
    assert matplotlib.image.imread(tmp_path / "gamma.png").std() > 0
