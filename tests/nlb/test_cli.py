import json

import h5py
import pytest
import torch

import snn
from snn.cli import main
from snn.training.checkpoints import checkpoint_entry
from tests.nlb.recordings import Session

TINY = "--cells 8 --latents 4 --members 1 --template-members 0 --updates 2 --backend reference"


def nlb(line):
    main(["nlb", *line.split()])


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Session.generate().write("session.nwb")
    nlb("prepare --data session.nwb --dataset mc_maze_small --bin-ms 20 --out-dir nlb")
    return tmp_path


def test_a_recording_goes_from_nwb_to_scores_and_plots(prepared, capsys):
    nlb(f"fit --data nlb/data.h5 --out-dir run --refit {TINY}")
    nlb("predict --run run --data session.nwb --out rates.h5")
    nlb("evaluate nlb/target.h5 rates.h5 --json scores.json --plots plots --resamples 20")
    printed = capsys.readouterr().out
    assert "the refit saw these trials" in printed and "do not compare them across datasets" in printed
    scores = json.loads((prepared / "scores.json").read_text())["scores"]["mc_maze_small_20"]
    assert list(scores) == ["co-bps", "vel R2", "psth R2", "fp-bps"]
    fitted = json.loads((prepared / "run" / "metrics.json").read_text())
    assert scores["co-bps"]["value"] == pytest.approx(fitted["co-bps"], abs=1e-5)
    assert len(list((prepared / "plots").glob("mc_maze_small_20_*.png"))) == 3
    with pytest.raises(SystemExit, match=r"rates\.h5 exists"):
        nlb("predict --run run --data session.nwb --out rates.h5")
    with pytest.raises(SystemExit, match="one of the inputs"):
        nlb("predict --run run --data session.nwb --out session.nwb --overwrite")
    with pytest.raises(SystemExit, match="holds mc_maze_small at 20 ms, not mc_maze at"):
        nlb("fit --data nlb/data.h5 --dataset mc_maze --out-dir other")


def test_the_timing_task_is_scored_and_plotted(prepared, capsys):
    nlb("prepare --data session.nwb --dataset dmfc_rsg --bin-ms 20 --out-dir nlb --overwrite")
    nlb("baseline --data nlb/data.h5 --out rates.h5")
    nlb("evaluate nlb/target.h5 rates.h5 --plots plots --resamples 20")
    assert "tp corr" in capsys.readouterr().out
    assert (prepared / "plots" / "dmfc_rsg_20_behavior.png").is_file()


def test_cross_validation_prints_each_fold(prepared, capsys):
    nlb(f"cross-validate --data nlb/data.h5 --folds 2 {TINY}")
    assert [line.split("  ")[0] for line in capsys.readouterr().out.splitlines() if "folds" in line] == [
        "co-bps",
        "vel R2",
        "fp-bps",
    ]


def test_a_checkpoint_of_any_network_gives_a_submission(prepared):
    net = snn.Network("linear", dt=20 * snn.ms)
    counts = net.input("x", shape=("time", "batch", 3), signal_type="continuous")
    net.output("y", snn.ops.linear(counts, size=5, name="map"))
    torch.save({"snnfuse": checkpoint_entry(snn.Model(snn.compile(net)), {})}, "last.ckpt")
    nlb("predict --checkpoint last.ckpt --log --data nlb/data.h5 --out rates.h5")
    with h5py.File("rates.h5") as file:
        assert file["mc_maze_small_20/eval_rates_heldout_forward"].shape == (8, 10, 2)


@pytest.mark.parametrize("action", ["", "prepare", "fit", "cross-validate", "predict", "baseline", "evaluate"])
def test_help_has_an_example(action, capsys):
    with pytest.raises(SystemExit):
        nlb(f"{action} --help")
    assert f"example:\n  snn nlb {action}" in capsys.readouterr().out
