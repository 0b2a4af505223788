"""Preparation against what nlb_tools 0.0.4 made of generated NWB folders, one for each kind of dataset."""

import zipfile

import numpy as np
import pytest

from snn.nlb import prepare


@pytest.fixture(scope="module")
def sessions(real_data, tmp_path_factory):
    archive = real_data.resolve().parent / "golden" / "nlb_sessions.zip"
    if not archive.is_file():
        pytest.skip(f"{archive} is absent; it is too large for the repository")
    folder = tmp_path_factory.mktemp("sessions")
    with zipfile.ZipFile(archive) as file:
        file.extractall(folder)
    return folder


def joined(lists):
    """Ragged index lists as they are stored: end to end, with -1 after each."""
    return np.concatenate([np.append(indices, -1) for indices in lists])


@pytest.mark.parametrize("width", [5, 20])
@pytest.mark.parametrize("dataset", ["mc_maze_small", "mc_rtt", "area2_bump", "dmfc_rsg"])
def test_every_official_array_is_reproduced(sessions, dataset, width):
    ours = {}
    for phase in ("test", "val"):
        data = prepare(sessions / dataset, dataset, width, phase)
        ours |= {
            f"{phase}.{key}": array for key, array in (data.train.arrays("train") | data.eval.arrays("eval")).items()
        }
    target = data.target[str(data.dataset)]
    ours |= {f"target.{key}": joined(array) if key.endswith("_cond_idx") else array for key, array in target.items()}

    with np.load(sessions / dataset / f"official{width}.npz") as official:
        assert {f"target.{key}" for key in target} <= set(official)
        for key, expected in official.items():
            assert ours[key].shape == expected.shape, key
            if key.endswith("behavior"):
                np.testing.assert_allclose(ours[key], expected, rtol=1e-6, atol=1e-6, err_msg=key)
            elif key.endswith("psth"):
                np.testing.assert_allclose(ours[key], expected, rtol=1e-6, atol=1e-7, err_msg=key)
            else:
                np.testing.assert_array_equal(ours[key], expected, err_msg=key)
