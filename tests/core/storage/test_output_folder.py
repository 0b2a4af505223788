import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from snn.errors import SnnError
from snn.storage import OutputFolder, atomic_write, output_file
from tests.interruptions import file_size_limit, kills, posix_only

NAMES = ["sub/*.txt", "a", "b", "key"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(folder, text, names=("sub/1.txt", "a", "b", "key"), remove=()):
    with folder.writing(remove) as draft:
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)


def run(text, names=("sub/1.txt", "a", "b", "key"), **options):
    with OutputFolder("out", NAMES, **options) as folder:
        put(folder, text, names)


def visible():
    files = (file.relative_to("out") for file in Path("out").rglob("*") if file.is_file())
    return {file.as_posix(): Path("out", file).read_text() for file in files if not file.parts[0].startswith(".")}


def test_a_new_run_needs_overwrite_and_replaces_all_earlier_results_but_nothing_else():
    run("old")
    Path("out/sub/mine.txt").write_text("mine")
    with pytest.raises(SnnError, match="--overwrite"):
        run("new")
    run("new", ["a", "key"], overwrite=True)
    assert visible() == {"a": "new", "key": "new", "sub/mine.txt": "mine"}
    assert {entry.name for entry in Path("out").glob(".*")} == {".snnfuse.json"}


def test_later_sets_and_resumed_runs_keep_what_they_do_not_name():
    with OutputFolder("out", NAMES) as folder:
        put(folder, "1")
        put(pickle.loads(pickle.dumps(folder)), "2", ["a"], remove=["b"])
    run("3", ["key"], resume=True)
    assert visible() == {"sub/1.txt": "1", "a": "2", "key": "3"}


def test_a_held_folder_is_refused_to_others_and_open_to_its_holder():
    with OutputFolder("out", NAMES), ThreadPoolExecutor() as pool:
        run("nested")
        with pytest.raises(SnnError, match="another run is writing out"):
            pool.submit(run, "second", overwrite=True).result()
    assert set(visible().values()) == {"nested"}


def test_a_request_that_fails_leaves_no_folder():
    with pytest.raises(KeyError), OutputFolder("runs/deep/out", NAMES) as folder, folder.writing() as draft:
        (draft / "a").touch()
        raise KeyError
    assert not list(Path().iterdir())


@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_a_file_that_the_user_made_or_changed_is_refused_at_the_start(option):
    run("old", ["a", "key"])
    for name, reason in ("b", "is not a result of snnfuse"), ("a", "has changed since"):
        Path("out", name).write_text("mine")
        before = visible()
        with pytest.raises(SnnError, match=f"{name} {reason}"), OutputFolder("out", NAMES, **{option: True}):
            pytest.fail("the request was accepted")
        assert visible() == before


def test_a_file_that_the_user_adds_during_the_run_is_kept():
    run("old", ["key"])
    with OutputFolder("out", NAMES, overwrite=True) as folder:
        Path("out/a").write_text("mine")
        with pytest.raises(SnnError, match="a is not a result"):
            put(folder, "new")
    assert visible() == {"a": "mine", "key": "old"}


def test_a_copied_folder_is_still_ours_and_one_without_a_record_must_be_recognised():
    run("old")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    with OutputFolder("copy", NAMES, overwrite=True) as folder:
        put(folder, "new")
    Path("out/.snnfuse.json").unlink()
    Path("out/.partial-abcd1234/new").mkdir(parents=True)
    with pytest.raises(SnnError, match="is not a result"):
        run("new", overwrite=True)
    run("new", ["key"], overwrite=True, recognise=lambda file: file.read_text() == "old")
    assert {entry.name for entry in Path("out").iterdir()} == {".snnfuse.json", "key"}


def test_a_lookalike_is_kept_in_a_folder_that_began_empty_but_early_results_stay_recognised():
    options = {"recognise": lambda file: file.read_text() == "old"}
    run("old", ["key"])
    run("old", ["a"], resume=True)
    Path("out/b").write_text("old")
    with pytest.raises(SnnError, match="b is not a result"):
        run("new", ["key"], overwrite=True, **options)
    assert visible() == {"a": "old", "b": "old", "key": "old"}

    Path("out/.snnfuse.json").unlink()
    run("new", ["a"], resume=True, **options)  # The new record lists only this file.
    run("new", ["key"], overwrite=True, **options)
    assert visible() == {"key": "new"}


@posix_only
@pytest.mark.parametrize("source", ["out/a", "out/sub/../a", "link", "linked_folder/a", "out/sub/1.txt"])
def test_a_source_is_never_replaced_however_it_is_named(source):
    run("old")
    Path("link").symlink_to("out/a")
    Path("linked_folder").symlink_to("out")
    with pytest.raises(SnnError, match="one of the inputs"):
        run("new", overwrite=True, sources=[source])
    with pytest.raises(SnnError, match="one of the inputs"), output_file(source, overwrite=True, sources=[source]):
        pytest.fail("the request was accepted")
    assert set(visible().values()) == {"old"}


@posix_only
def test_the_folder_may_be_a_link_but_a_link_inside_it_is_kept():
    Path("elsewhere").mkdir()
    Path("out").symlink_to("elsewhere")
    run("old", ["key"])
    Path("out/a").symlink_to("absent")
    with pytest.raises(SnnError, match="a link or a file is in the way"):
        run("new", overwrite=True)
    assert Path("elsewhere/key").read_text() == "old" and Path("out/a").is_symlink()


def test_a_damaged_record_or_plan_is_named():
    run("old")
    Path("out/.snnfuse.json").write_text(json.dumps({"format": 2, "files": {}}))
    with pytest.raises(SnnError, match="has format 2"):
        run("new", overwrite=True)
    Path("out/.snnfuse-partial").mkdir()
    Path("out/.snnfuse-partial/plan.json").write_text("[]")
    with pytest.raises(SnnError, match=r"plan\.json is altered"):
        run("new", overwrite=True)
    assert set(visible().values()) == {"old"}


def start_again():
    shutil.rmtree("out", ignore_errors=True)
    run("old")


def reopened():
    """The folder once another run has claimed it, which must leave no hidden drafts."""
    with OutputFolder("out", NAMES, resume=True):
        pass
    assert {entry.name for entry in Path("out").rglob(".*")} == {".snnfuse.json"}
    return visible()


@posix_only
def test_a_kill_at_any_step_never_mixes_two_runs():
    old, new = dict.fromkeys(["sub/1.txt", "a", "b", "key"], "old"), dict.fromkeys(["sub/2.txt", "a", "key"], "new")
    outcomes = []
    for _ in kills(start_again, lambda: run("new", new, overwrite=True)):
        left = visible()
        assert left in (old, new) or ("key" not in left and len(set(left.values())) <= 1)
        outcomes.append(reopened())
    assert old in outcomes and new in outcomes and all(outcome in (old, new) for outcome in outcomes)


@posix_only
def test_a_kill_within_one_run_leaves_every_file_readable():
    for _ in kills(start_again, lambda: run("new", ["a", "key"], resume=True), ["os.rename"]):
        assert len(visible()) == 4
        files = reopened()
        assert files["a"] == files["key"]


@posix_only
def test_finishing_a_killed_run_keeps_a_file_that_the_user_has_put_there_since():
    checked = 0
    for _ in kills(start_again, lambda: run("new", overwrite=True), ["os.rename"]):
        if "key" not in visible():
            Path("out/key").write_text("mine")
            with pytest.raises(SnnError, match="key has changed"):
                reopened()
            assert visible()["key"] == "mine"
            checked += 1
    assert checked


@posix_only
def test_a_killed_write_of_one_file_or_folder_is_cleared_by_the_next():
    def write(text):
        with atomic_write("out/whole") as draft:
            draft.mkdir()
            (draft / "file").write_text(text)

    for _ in kills(lambda: write("old"), lambda: write("new")):
        with pytest.raises(KeyError), atomic_write("out/whole"):
            raise KeyError
        assert [entry.name for entry in Path("out").iterdir()] == ["whole"]
        assert visible()["whole/file"] in ("old", "new")


@posix_only
def test_a_failed_write_is_named_even_if_a_library_hides_it():
    run("old")
    with (
        file_size_limit(9000),
        pytest.raises(SnnError, match="cannot write out: File too large"),
        OutputFolder("out", NAMES, overwrite=True) as folder,
        folder.writing() as draft,
        (draft / "a").open("wb") as stream,
    ):
        torch.save(torch.zeros(9000), stream)
    assert set(reopened().values()) == {"old"}


def test_a_claimed_file_is_refused_to_a_second_run():
    def claim():
        with output_file("out/rates", overwrite=True):
            pass

    with output_file("out/rates"), ThreadPoolExecutor() as pool:
        pool.submit(run, "a folder can still be claimed").result()
        with pytest.raises(SnnError, match="another run is writing"):
            pool.submit(claim).result()
