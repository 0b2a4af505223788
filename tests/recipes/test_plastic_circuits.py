"""The plastic recipes against `python -m benchmarks.plasticity.brian2_standalone`, which ran them in Brian2 2.9."""

import re

import matplotlib.image
import numpy as np
import pytest

from snn.recipes import song, vogels


def printed(text, label):
    return np.array(re.search(rf"{re.escape(label)}: ([\d. ]+)", text)[1].split(), float)


def test_songs_weights_gather_at_both_bounds_as_in_brian2(tmp_path, capsys):
    song.main([f"--out-dir={tmp_path}"])
    tenths = printed(capsys.readouterr().out, "their range")
    assert tenths.sum() == 1000
    assert tenths[[0, -1]] == pytest.approx([269, 212], rel=0.2) and tenths[2:-2].sum() == pytest.approx(342, rel=0.2)
    assert matplotlib.image.imread(tmp_path / "weights.png").std() > 0


def test_vogelss_rate_falls_as_in_brian2(tmp_path, capsys):
    vogels.main([f"--out-dir={tmp_path}", "--t-ms=3000"])
    frozen, falling, *later = printed(capsys.readouterr().out, "(Hz)")
    assert frozen == pytest.approx(163.8, rel=0.02)
    assert [falling, np.mean(later)] == pytest.approx([72.5, np.mean([17.5, 13.8])], rel=0.2)
    assert matplotlib.image.imread(tmp_path / "balance.png").std() > 0
