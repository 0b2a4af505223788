import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snn.errors import SnnError
from snn.storage import OutputFolder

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
