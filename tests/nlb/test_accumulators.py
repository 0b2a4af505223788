import numpy as np
import pytest
import torch

from snn.errors import SnnError
from snn.nlb import BitsPerSpike, PsthR2, TpCorrelation, VelocityR2, evaluate
from tests.nlb.cases import case

DATASETS = ("area2_bump", "dmfc_rsg")


def accumulate(dataset, batches_of):
    """Every metric of the dataset's case, fed the batches of trial positions that `batches_of(count)` gives."""
    target, rates = case(dataset, trials=25)
    condition = np.zeros(25, int)
    for index, members in enumerate(target.pop("eval_cond_idx")):
        condition[members] = index
    t = {key: torch.as_tensor(value) for key, value in (target | rates | {"condition": condition}).items()}
    joined = {s: torch.cat([t[f"{s}_rates_heldin"], t[f"{s}_rates_heldout"]], 2) for s in ("train", "eval")}
    timing = dataset == "dmfc_rsg"
    bits, psth, third = BitsPerSpike(), PsthR2(target["psth"]), TpCorrelation() if timing else VelocityR2()
    for i in batches_of(25):
        bits.update(t["eval_rates_heldout"][i], t["eval_spikes_heldout"][i], trial=i)
        psth.update(joined["eval"][i], t["condition"][i], t["eval_jitter"][i] if timing else None, trial=i)
        if timing:
            third.update(joined["eval"][i], t["eval_spikes_heldout"][i], t["eval_behavior"][i], trial=i)
    for s in () if timing else joined:
        for i in batches_of(len(joined[s])):
            third.update(joined[s][i], t[f"{s}_behavior"][i], i, s == "train", t[f"{s}_decode_mask"][i])
    scores = {"co-bps": bits, "psth R2": psth, "tp corr" if timing else "vel R2": third}
    return {name: metric.compute().item() for name, metric in scores.items()}


def assert_exact(dataset, scores):
    expected = evaluate(*({dataset: part} for part in case(dataset, trials=25)))[0][f"{dataset}_split"]
    assert scores == pytest.approx({name: expected[name] for name in scores}, abs=1e-10)


@pytest.mark.parametrize("dataset", DATASETS)
def test_shuffled_uneven_batches_give_the_score_of_the_whole(dataset):
    shuffled = lambda count: torch.randperm(count, generator=torch.Generator().manual_seed(0)).split(7)  # noqa: E731
    assert_exact(dataset, accumulate(dataset, shuffled))


def rank_main(rank, folder):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

    def batches_of(count):
        return torch.tensor(list(torch.utils.data.DistributedSampler(range(count)))).split(5)

    for dataset in DATASETS:
        assert_exact(dataset, accumulate(dataset, batches_of))
    torch.distributed.destroy_process_group()


def test_two_processes_with_a_padded_sampler_give_the_score_of_the_whole(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)


def test_positions_are_given_always_or_never():
    metric, ones = BitsPerSpike(), torch.ones(2, 3, 1)
    metric.update(ones, ones)
    metric.update(ones, ones)
    assert metric.compute() == 0
    metric.update(ones, ones, trial=torch.arange(2))
    with pytest.raises(SnnError, match="some updates but not to others"):
        metric.compute()
