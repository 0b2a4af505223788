import json
import shutil
from functools import partial
from pathlib import Path

import h5py
import pytest
import torch

import snn
from snn.cli import main
from snn.nlb import generate_reaching
from snn.training.checkpoints import checkpoint_entry
from tests.interruptions import file_size_limit, posix_only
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


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_refit_that_is_refused_or_fails_leaves_the_finished_run(prepared, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fit = f"fit --data nlb/data.h5 --out-dir run {TINY} --overwrite"
    nlb(fit)
    before = contents("run")
    with pytest.raises(SystemExit, match="abacus"):
        nlb(f"{fit} --device abacus")
    for name in "run.json", "member-0/last.ckpt":
        with pytest.raises(SystemExit, match="one of the inputs"):
            nlb(f"predict --run run --data nlb/data.h5 --out run/{name} --overwrite")
    monkeypatch.setattr("snn.nlb.fitting.runs.report", interrupt)
    with pytest.raises(SystemExit):
        nlb(f"{fit} --seed 1")
    after = contents("run")
    (finished,) = Path("run/members.snnfuse-partial").iterdir()
    assert after.pop(finished) and after == before


@pytest.mark.parametrize("recorded", [True, False])
def test_a_new_fit_replaces_all_of_an_earlier_one_and_never_a_users_data(prepared, monkeypatch, recorded):
    for module in "data.reaching", "fitting.runs":
        monkeypatch.setattr(f"snn.nlb.{module}.generate_reaching", partial(generate_reaching, trials=40, neurons=8))
    nlb(f"fit --out-dir run {TINY} --refit")
    if not recorded:
        Path("run/.snnfuse.json").unlink()
    generated = Path("run/data.h5").read_bytes()
    shutil.copyfile("nlb/data.h5", "run/data.h5")
    before = contents("run")
    with pytest.raises(SystemExit, match=r"data\.h5 .* so it is kept"):
        nlb(f"fit --out-dir run {TINY} --overwrite")
    assert contents("run") == before
    Path("run/data.h5").write_bytes(generated)
    nlb(f"fit --out-dir run {TINY} --overwrite")
    assert not Path("run/refit-0").exists()


def test_prepared_tensors_replace_earlier_ones_and_never_a_users_own(prepared):
    again = "prepare --data session.nwb --dataset mc_maze_small --out-dir nlb --overwrite"
    Path("nlb/.snnfuse.json").unlink()
    nlb(again)
    Path("nlb/.snnfuse.json").unlink()
    generate_reaching()[0].write("nlb/data.h5")
    before = contents("nlb")
    with pytest.raises(SystemExit, match="is not a result of snnfuse"):
        nlb(again)
    assert contents("nlb") == before


def test_a_refused_evaluation_leaves_nothing(prepared):
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match=r"absent\.h5"):
        nlb("evaluate nlb/target.h5 absent.h5 --json scores/all.json --plots plots")
    assert set(Path().rglob("*")) == before


@posix_only
def test_a_submission_that_does_not_fit_says_so(prepared):
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match=r"cannot write rates\.h5: File too large"), file_size_limit(5000):
        nlb("baseline --data nlb/data.h5 --out rates.h5")
    assert set(Path().rglob("*")) == before
