from dataclasses import replace

import h5py
import numpy as np
import pytest

from snn.errors import SnnError
from snn.nlb import Smoothing, evaluate, from_arrays, prepare, read_data, split_masks, submission, write_h5
from snn.nlb.data.datasets import BinnedDataset
from tests.nlb.recordings import HELDOUT, Session, aligned_mean, cut

MAZE = ("move_onset_time", -250, 450, ("trial_type", "trial_version"))
# dataset: event, window, conditions, lag, sigma
RULES = {
    "mc_maze": (*MAZE, 100, 70),
    "mc_maze_large": (*MAZE, 120, 50),
    "mc_maze_medium": (*MAZE, 120, 50),
    "mc_maze_small": (*MAZE, 120, 50),
    "mc_rtt": ("start_time", 0, 600, (), 140, None),
    "area2_bump": ("move_onset_time", -100, 500, ("cond_dir", "ctr_hold_bump"), -20, 40),
}


@pytest.fixture(scope="module")
def session():
    return Session.generate()


@pytest.fixture(scope="module")
def nwb(session, tmp_path_factory):
    return session.write(tmp_path_factory.mktemp("nwb") / "train.nwb")


def both(trials, suffix=""):
    return np.concatenate([getattr(trials, f"heldin{suffix}"), getattr(trials, f"heldout{suffix}")], 2)


@pytest.mark.parametrize("width", [5, 20])
def test_the_real_test_file_is_binned_as_the_official_tool_bins_it(real_data, width):
    folder = real_data / "mc_maze_small"
    data = read_data(folder / "sub-Jenkins_ses-small_desc-test_ecephys.nwb", "mc_maze_small", width)
    np.testing.assert_array_equal(data.eval.heldin, np.load(folder / "test_heldin_expected.npz")[f"bin_{width}ms"])
    assert data.train is None and data.eval.heldout is None


@pytest.mark.parametrize("width", [5, 20])
@pytest.mark.parametrize("dataset", RULES)
def test_reaching_datasets_match_a_dense_table(session, nwb, dataset, width):
    event, before, after, conditions, lag, sigma = RULES[dataset]
    data = prepare(nwb, dataset, width)
    target, table, split = data.target[str(data.dataset)], session.binned(width), session.trials["split"]

    def windows(values, rows, start, stop):
        return np.stack([cut(values, width, ms + start, ms + stop) for ms in session.ms(event)[rows]])

    for name, trials, rows in (("train", data.train, split == b"train"), ("eval", data.eval, split == b"val")):
        np.testing.assert_array_equal(both(trials), windows(table, rows, before, after))
        np.testing.assert_array_equal(both(trials, "_forward"), windows(table, rows, after, after + 200))
        velocity = windows(session.resampled(width), rows, before + lag, after + lag)
        np.testing.assert_allclose(target[f"{name}_behavior"], velocity, rtol=1e-6, atol=1e-5)
    np.testing.assert_array_equal(target["eval_spikes_heldout"], data.eval.heldout)
    assert np.isnan(target["eval_behavior"]).any()
    assert ("psth" in target) == bool(conditions)
    assert ("eval_decode_mask" in target) == (dataset == "area2_bump")
    if conditions:
        labels, smooth = np.stack([session.trials[c] for c in conditions], 1), session.binned(width, sigma)
        for index, label in enumerate(np.unique(labels, axis=0)):
            own = (labels == label).all(1)
            expected = aligned_mean(smooth, width, session.ms(event)[own & (split != b"none")], before, after)
            np.testing.assert_allclose(target["psth"][index], expected, atol=1e-7)
            np.testing.assert_array_equal(target["eval_cond_idx"][index], np.flatnonzero(own[split == b"val"]))
    if dataset == "area2_bump":
        np.testing.assert_array_equal(target["eval_decode_mask"], [[True, False]] * 4 + [[False, True]] * 4)


def test_a_psth_aligns_trials_on_the_bin_of_their_event(session, tmp_path):
    """Onsets at 2,985 and 5,395 ms have windows that start 13 and 12 bins of 20 ms before the onset's bin."""
    trials = {name: column[:2] for name, column in session.trials.items()}
    trials |= {"move_onset_time": np.array([2.985, 5.395]), "trial_type": np.zeros(2)}
    pair = replace(session, trials=trials)
    psth = prepare(pair.write(tmp_path / "a.nwb"), "mc_maze", 20).target["mc_maze_20"]["psth"]
    smooth = pair.binned(20, sigma=70)
    early, late = smooth[150 - 13 : 150 + 22], smooth[270 - 12 : 270 + 23]
    np.testing.assert_allclose(psth[0, 0], early[0], atol=1e-7)
    np.testing.assert_allclose(psth[0, 1:], (early[1:] + late[:-1]) / 2, atol=1e-7)


@pytest.mark.parametrize("width", [5, 20])
def test_the_timing_dataset_is_jittered_and_padded(session, nwb, width):
    data = prepare(nwb, "dmfc_rsg", width)
    target, table, split = data.target[str(data.dataset)], session.binned(width), session.trials["split"]
    rows, bins, go, begin = (
        np.flatnonzero(split == b"val"),
        1500 // width,
        session.ms("go_time"),
        session.ms("set_time"),
    )
    room = np.clip(1500 - session.trials["tp"][rows], 0, 300) // width
    jitter = np.round(np.random.RandomState(0).rand(len(rows)) * room).astype(int)
    np.testing.assert_array_equal(target["eval_jitter"], jitter)
    for trial, (row, j) in enumerate(zip(rows, jitter, strict=True)):
        end = go[row] + j * width
        np.testing.assert_array_equal(both(data.eval)[trial], cut(table, width, end - 1500, end))
        np.testing.assert_array_equal(both(data.eval, "_forward")[trial], cut(table, width, end, end + 200))
        produced, expected = cut(table, width, begin[row], go[row])[j - bins :, 3:], np.full((bins, 2), np.nan)
        expected[bins - j - len(produced) : bins - j] = produced
        np.testing.assert_array_equal(target["eval_spikes_heldout"][trial], expected)
    np.testing.assert_array_equal(np.isnan(target["eval_behavior"]).all(1), rows == 7)

    # The first condition's trials are 0, 2, ..., 10, of which trial 2 is too short to count.
    smooth = [cut(session.binned(width, 70), width, begin[row], go[row]) for row in (0, 4, 6, 8, 10)]
    shortest = min(map(len, smooth))
    np.testing.assert_allclose(target["psth"][0, -shortest:], np.mean([s[-shortest:] for s in smooth], 0), atol=1e-7)
    assert np.isnan(target["psth"][0, :-shortest]).all()
    assert target["train_cond_idx"][0].tolist() == [0, 3, 4]


@pytest.mark.filterwarnings("ignore:.*fp-bps is left out")
@pytest.mark.parametrize("dataset", ["area2_bump", "dmfc_rsg"])
def test_prepared_files_read_back_and_score(nwb, tmp_path, dataset):
    data = prepare(nwb, dataset, 20)
    data.write(tmp_path / "data.h5")
    write_h5(tmp_path / "target.h5", data.target)
    again = read_data(tmp_path / "data.h5")
    assert again.dataset == BinnedDataset(dataset, 20)
    np.testing.assert_equal(vars(again.train), vars(data.train))
    rates = submission(Smoothing.fit(again), again)
    assert evaluate(tmp_path / "target.h5", rates) == evaluate(data.target, rates)


def test_a_folder_of_train_and_test_files_gives_the_test_phase(session, nwb, tmp_path):
    times = {name: session.trials[name] for name in ("start_time", "move_onset_time")}
    test = replace(Session.generate(1), observed=session.observed, trials=times | {"split": np.full(24, b"test")})
    alone = prepare(test.write(tmp_path / "desc-test.nwb", ~HELDOUT, behavior=False), "mc_maze", 20)
    session.write(tmp_path / "desc-train.nwb")
    data, validation = prepare(tmp_path, "mc_maze", 20, "test"), prepare(nwb, "mc_maze", 20)
    np.testing.assert_array_equal(data.eval.heldin, alone.eval.heldin)
    assert len(data.train) == len(validation.train) + len(validation.eval) and data.eval.heldout is None
    np.testing.assert_array_equal(both(prepare(tmp_path, "mc_maze", 20).eval), both(validation.eval))


def test_unaligned_trials_drop_out_and_overlapping_ones_are_padded(session, tmp_path):
    onset = session.trials["move_onset_time"].copy()
    onset[0], onset[3] = np.nan, onset[2] + 0.6
    path = replace(session, trials=session.trials | {"move_onset_time": onset}).write(tmp_path / "a.nwb")
    train = prepare(path, "mc_maze", 20).train
    assert len(train) == 11
    assert np.isnan(train.heldin[0, :, 0]).tolist() == [False] * 30 + [True] * 5


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("units/heldout", "units/heldout"),
        ("intervals/trials/move_onset_time", "no column 'move_onset_time'"),
        ("processing", "no time series 'hand_vel'"),
    ],
)
def test_what_an_nwb_file_lacks_is_named(session, tmp_path, key, message):
    with h5py.File(session.write(tmp_path / "a.nwb"), "r+") as file:
        del file[key]
    with pytest.raises(SnnError, match=message):
        prepare(tmp_path / "a.nwb", "mc_maze")


def test_own_trials_are_split_by_seed_and_nothing_is_lost():
    spikes = np.random.default_rng(0).poisson(1, (20, 12, 8))
    data = from_arrays(spikes, 10, forward_bins=2, seed=3)
    evaluated, heldout = split_masks(20, 8, seed=3)
    assert (evaluated.sum(), heldout.sum(), str(data.dataset)) == (5, 2, "custom_10")
    np.testing.assert_array_equal(data.eval.heldout, spikes[evaluated][:, :10, heldout])
    np.testing.assert_array_equal(data.train.heldin_forward, spikes[~evaluated][:, 10:, ~heldout])
    assert (split_masks(20, 8, seed=4)[0] != evaluated).any()
    with pytest.raises(SnnError, match="expected spike counts"):
        from_arrays(spikes / 3, 10)


def test_input_tensors_are_checked_against_each_other_and_the_dataset():
    tensors = {"train_spikes_heldin": np.ones((4, 35, 3)), "train_spikes_heldout": np.ones((4, 35, 2))}
    with pytest.raises(SnnError, match="'eval_spikes_heldin' is missing"):
        read_data(tensors, "mc_maze")
    with pytest.raises(SnnError, match=r"eval_spikes_heldin is shaped \(2, 35, 4\)"):
        read_data(tensors | {"eval_spikes_heldin": np.ones((2, 35, 4))}, "mc_maze")
    tensors["eval_spikes_heldin"] = np.ones((2, 35, 3))
    assert read_data(tensors, "mc_maze").dataset.bin_ms == 20
    with pytest.raises(SnnError, match="35 bins, but mc_maze has 140"):
        read_data(tensors, "mc_maze", 5)
    with pytest.raises(SnnError, match="unknown dataset 'maze'"):
        read_data(tensors, "maze")


def test_a_newer_data_file_is_refused(tmp_path):
    write_h5(tmp_path / "data.h5", {"eval_spikes_heldin": np.ones((2, 35, 3))}, {"snnfuse_format": 99})
    with pytest.raises(SnnError, match="format 99"):
        read_data(tmp_path / "data.h5")
