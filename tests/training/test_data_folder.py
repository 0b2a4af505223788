"""What `snn data` does to the folder that it writes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import snn
from snn.cli import main
from tests.interruptions import file_size_limit, kills, posix_only


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("all.npz", features=np.random.default_rng(0).random((100, 8)), labels=np.arange(100) % 2)


def convert(flags="", source="all.npz"):
    main(f"data arrays {source} --out-dir data {flags}".split())


def contents():
    return {path.name: path.read_bytes() for path in Path("data").glob("*.npz")}


@pytest.mark.parametrize("save", [np.savez, snn.write_snapshot])
@pytest.mark.parametrize(("source", "reason"), [("all.npz", "not a result"), ("data/test.npz", "one of the inputs")])
def test_a_users_own_snapshots_are_kept(save, source, reason):
    Path("data").mkdir()
    for split in "train", "test":
        save(f"data/{split}.npz", **np.load("all.npz"))
    before = contents()
    with pytest.raises(SystemExit, match=reason):
        convert("--test-fraction 0 --overwrite", source)
    assert contents() == before and len(list(Path("data").iterdir())) == 2


def test_an_earlier_conversion_is_replaced_even_without_its_record_unless_it_is_the_source():
    convert()
    with pytest.raises(SystemExit, match="one of the inputs"):
        convert("--overwrite", "data/train.npz")
    Path("data/.snnfuse.json").unlink()
    convert("--test-fraction 0 --overwrite")
    assert contents().keys() == {"train.npz", "validation.npz"}


def test_a_refused_conversion_leaves_no_folder():
    with pytest.raises(SystemExit, match="fraction"):
        convert("--test-fraction 2")
    assert not Path("data").exists()


@posix_only
def test_after_a_kill_the_training_split_is_there_only_with_its_own_test_split():
    def start_again():
        shutil.rmtree("data", ignore_errors=True)
        convert()

    convert("--seed 1")
    new = contents()
    start_again()
    old, incomplete = contents(), 0
    for _ in kills(start_again, lambda: convert("--seed 1 --overwrite"), ["os.rename", "os.remove"]):
        left = contents()
        assert left.items() <= old.items() or left.items() <= new.items()
        assert "train.npz" not in left or len(left) == 3
        incomplete += len(left) < 3
    assert incomplete and contents() == new


@posix_only
def test_a_conversion_that_does_not_fit_says_so_and_keeps_the_earlier_one():
    convert()
    before = contents()
    with pytest.raises(SystemExit, match="cannot write data: File too large"), file_size_limit(2000):
        convert("--seed 1 --overwrite")
    assert contents() == before
