import copy
import doctest
import json
import pickle

import numpy as np
import pytest
import torch

from snn.errors import SnnError
from snn.nlb import Smoothing, bits_per_spike, evaluate, read_data, report, submission, velocity_r2, write_h5
from snn.nlb.data.datasets import DATASETS, BinnedDataset
from snn.nlb.scoring import metrics
from snn.nlb.scoring.evaluation import Pair
from tests.nlb.cases import case, flat


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("nlb_tools.evaluation")


def assert_matches(ours, theirs):
    assert list(flat(ours)) == list(flat(theirs))
    assert flat(ours) == pytest.approx(flat(theirs), abs=1e-6, rel=0)


def scored(target, rates, group="mc_maze"):
    return evaluate({group: target}, {group: rates})


def test_every_dataset_and_bin_width_matches_the_official_tool(oracle, tmp_path):
    target, rates = {}, {}
    for seed, group in enumerate(BinnedDataset(name, width) for name in reversed(DATASETS) for width in (20, 5)):
        target[str(group)], rates[str(group)] = case(group.name, seed)
    expected = oracle.evaluate(copy.deepcopy(target), copy.deepcopy(rates))
    assert len(flat(expected)) == 14 * 4 - 2
    assert_matches(evaluate(target, rates), expected)
    write_h5(tmp_path / "target.h5", target)
    write_h5(tmp_path / "rates.h5", rates)
    assert_matches(evaluate(tmp_path / "target.h5", tmp_path / "rates.h5"), expected)


@pytest.mark.parametrize("scale", [1e-3, 0.03, 200])
def test_decoding_matches_the_official_tool_for_low_rank_rates_at_any_scale(oracle, scale):
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(31, 43, 3))
    rates = scale * (10 + latents @ rng.normal(size=(3, 30)) + 0.01 * rng.normal(size=(31, 43, 30)))
    behavior = 1e4 + latents[..., :2] + rng.normal(size=(31, 43, 2))
    parts = rates[:20], behavior[:20], rates[20:], behavior[20:]
    expected = oracle.fit_and_eval_decoder(*(part.reshape(-1, part.shape[2]) for part in parts))
    assert velocity_r2(*parts) == pytest.approx(expected, abs=1e-6)


def test_a_constant_behaviour_channel_scores_as_in_the_official_tool(oracle):
    target, rates = case(awkward=False)
    target["train_behavior"][..., 1] = target["eval_behavior"][..., 1] = 0
    assert_matches(scored(target, rates), oracle.evaluate({"mc_maze": target}, {"mc_maze": rates}))


def test_rates_under_padding_are_ignored(oracle):
    target, rates = case("dmfc_rsg")
    del target["psth"]
    padding = np.isnan(target["eval_spikes_heldout"])
    rates["eval_rates_heldout"][padding], rates["eval_rates_heldin"][padding[..., 0]] = -1, np.nan
    with pytest.warns(UserWarning, match="psth R2 is left out"):
        ours = scored(target, rates, "dmfc_rsg")
    assert_matches(ours, oracle.evaluate({"dmfc_rsg": target}, {"dmfc_rsg": rates}))


def test_smoothing_on_real_trials_scores_as_in_the_official_tool(oracle, real_data):
    data = read_data(real_data / "mc_maze_small" / "train_val_5ms.h5", "mc_maze_small")
    rates = submission(Smoothing.fit(data), data)
    assert report(data.target, rates, resamples=0).scores[data.dataset]["co-bps"].value == pytest.approx(
        0.1158, abs=2e-4
    )

    fold = data.folds(3)[0]
    rates = submission(Smoothing.fit(fold), fold)["mc_maze_small"]
    for name in ("heldin", "heldout"):
        rates[f"eval_rates_{name}_forward"] = rates[f"eval_rates_{name}"][:, -40:] + 0.01
    members = np.arange(25).reshape(5, 5)
    spikes = np.concatenate([fold.eval.heldin, fold.eval.heldout], 2)
    target = {**fold.target["mc_maze_small"], "psth": np.stack([spikes[m].mean(0) for m in members])}
    pair = {"mc_maze_small": target | {"eval_cond_idx": members}}, {"mc_maze_small": rates}
    assert_matches(evaluate(*pair), oracle.evaluate(*pair))


def test_the_mean_count_scores_zero_bits():
    spikes = np.random.default_rng(0).poisson(0.4, (9, 11, 3))
    assert bits_per_spike(np.broadcast_to(spikes.mean((0, 1)), spikes.shape), spikes) == pytest.approx(0, abs=1e-12)


def test_docstring_examples_run():
    result = doctest.testmod(metrics)
    assert result.attempted and not result.failed


def test_tensors_score_like_arrays_and_nothing_is_modified():
    target, rates = case()
    before = pickle.dumps((target, rates))
    tensors = {key: torch.from_numpy(value).requires_grad_() for key, value in rates.items()}
    assert scored(target, tensors) == scored(target, rates)
    assert pickle.dumps((target, rates)) == before


def test_what_the_target_cannot_score_is_named():
    target, rates = case()
    with pytest.warns(UserWarning, match="left out") as seen:
        result = evaluate(
            {"mc_maze": {"eval_spikes_heldout": target["eval_spikes_heldout"]}}, {"mc_maze": rates, "mc_rtt": rates}
        )
    assert list(flat(result)) == [("mc_maze_split", "co-bps")]
    assert all(words in str(seen[0].message) for words in ("vel R2", "psth R2", "fp-bps", "no group 'mc_rtt'"))


def test_an_input_file_serves_as_a_target_at_its_own_bin_width():
    target, rates = case(bins=35)
    assert evaluate(target, {"mc_maze_20": rates}) == scored(target, rates, "mc_maze_20")
    with pytest.raises(SnnError, match="140 bins at its bin width"):
        evaluate(target, {"mc_maze": rates})


@pytest.mark.parametrize("key", list(case()[1]))
@pytest.mark.parametrize(("value", "problem"), [(np.nan, "NaN"), (np.inf, "NaN or infinite"), (-0.1, "negative")])
def test_a_bad_rate_is_named_with_its_place(key, value, problem):
    target, rates = case()
    rates[key][3, 1, 2] = value
    with pytest.raises(SnnError, match=rf"{key}: 1 rates are {problem}.*\(3, 1, 2\)"):
        scored(target, rates)


@pytest.mark.parametrize("key", list(case()[1]))
def test_a_missing_or_misshapen_key_is_named(key):
    target, rates = case()
    with pytest.raises(SnnError, match=key):
        scored(target, {k: v for k, v in rates.items() if k != key})
    with pytest.raises(SnnError, match=f"{key} is shaped"):
        scored(target, rates | {key: rates[key][1:]})


def test_logarithms_and_hertz_are_called_out():
    target, rates = case(awkward=False)
    with pytest.raises(SnnError, match="look like logarithms"):
        scored(target, {key: np.log(value) for key, value in rates.items()})
    with pytest.warns(UserWarning, match="eval_rates_heldout looks like Hz"):
        scored(target, {key: 50 * value for key, value in rates.items()}, "mc_maze_20")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mc_mase", "unknown dataset 'mc_mase'"),
        ("mc_maze_10", "5 or 20 ms"),
        ("mc_maze_20", "bin width for mc_maze is 5"),
        ("mc_rtt", "no group 'mc_rtt'"),
    ],
)
def test_a_group_without_a_target_is_refused(name, message):
    target, rates = case()
    with pytest.raises(SnnError, match=message):
        evaluate({"mc_maze": target}, {name: rates})


def test_a_file_that_is_not_hdf5_is_named(tmp_path):
    (tmp_path / "rates.h5").write_text("rates")
    with pytest.raises(SnnError, match=r"rates\.h5 is not a readable HDF5 file"):
        evaluate({}, tmp_path / "rates.h5")


@pytest.mark.parametrize("dataset", ["area2_bump", "dmfc_rsg"])
def test_weighted_statistics_equal_scoring_the_resampled_trials(dataset):
    target, rates = case(dataset, trials=40)
    drawn = np.random.default_rng(0).integers(40, size=40)
    again = [
        {k: v[drawn] if k.startswith("eval") and k != "eval_cond_idx" else v for k, v in t.items()}
        for t in (target, rates)
    ]
    again[0]["eval_cond_idx"] = [np.flatnonzero(np.isin(drawn, members)) for members in target["eval_cond_idx"]]
    weights = np.bincount(drawn, minlength=40)[None].astype(float)
    weighted = {
        name: stats.score(weights)[0] for name, stats in Pair(BinnedDataset(dataset), target, rates).statistics()
    }
    assert weighted == pytest.approx(scored(*again, dataset)[0][f"{dataset}_split"], abs=1e-9)


def test_reports_carry_standard_errors_that_shrink_with_trials_and_a_caution():
    reports = [report(*({"mc_maze": part} for part in case(trials=trials)), resamples=200) for trials in (25, 400)]
    few, many = (each.scores[BinnedDataset("mc_maze")]["co-bps"].sem for each in reports)
    assert 2.5 < few / many < 6
    assert "±" in str(reports[0]) and "do not compare them across datasets" in str(reports[0])
    assert json.loads(json.dumps(reports[0].to_json(), allow_nan=False))["scores"]["mc_maze"]["co-bps"]["sem"] == few
