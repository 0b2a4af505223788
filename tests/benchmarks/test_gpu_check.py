"""The GPU check's plumbing, rehearsed on the CPU with miniature parts."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import parts, report
from benchmarks.gpu_check.parts import PARTS, outcomes, read_log
from benchmarks.results import Results

STALLING = """
import sys, time
from pathlib import Path
out = Path(sys.argv[sys.argv.index("--out") + 1])
(out / "cuda.json").write_text(Path("docs/benchmark/cuda-training.json").read_text())
print("one row")
time.sleep(600)
"""


@pytest.fixture
def miniature(monkeypatch, tmp_path):
    """Puts a script in the place of a part."""

    def put(name, source):
        path = tmp_path / f"test_{name.replace('-', '_')}.py"
        path.write_text(source)
        monkeypatch.setitem(PARTS, name, replace(PARTS[name], arguments=(str(path) if "tests" in name else path.stem,)))

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(parts, "find_spec", lambda name: None)
    return put


def test_parts_that_fail_or_are_cut_short_still_reach_the_report(miniature, tmp_path):
    miniature("dense-tests", "def test_good(): pass\ndef test_bad(): assert 0")
    miniature("recurrent", STALLING)
    miniature("trainer", "print('ratio: 1.5')")
    first, second, out = (tmp_path / name for name in ("first", "second", "report"))
    assert check.main(["--device", "cpu", "--out", str(first), "--parts", "dense-tests", "trainer"]) == 1
    assert check.main(["--device", "cpu", "--out", str(second), "--parts", "recurrent", "--limit", "2"]) == 1
    assert [read_log(first / name)[1].split()[0] for name in ("dense-tests", "trainer")] == ["failed", "finished"]
    assert read_log(second / "recurrent")[1].startswith("cut short")

    report.main([str(first), str(second), "--out", str(out)])
    text = (out / "report.md").read_text()
    for expected in "1 passed, 1 failed", "test_bad`: failed", "ratio: 1.5", "not run", "# Circuits\n\nNot measured":
        assert expected in text
    saved = Results.read(out / "cuda-training.json")
    assert f"{saved.speedup('rlif', 'train'):.2f}x" in text
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")


def test_a_part_that_is_run_again_keeps_nothing_of_its_earlier_run(miniature, tmp_path):
    for source in "import sys; open(sys.argv[-1] + '/cpu.json', 'w'); print('earlier')", "print('later')":
        miniature("small", source)
        assert check.main(["--device", "cpu", "--out", str(tmp_path), "--parts", "small"]) == 0
    assert read_log(tmp_path / "small")[0] == "later"
    assert not (tmp_path / "small" / "cpu.json").exists()


def test_outcomes_are_read_from_several_workers_too():
    log = "a.py::test_x[p q] \n[gw3] [  5%] FAILED a.py::test_x[p q] \n[gw0] [100%] PASSED a.py::test_y \na.py::test_z"
    assert outcomes(log) == {"a.py::test_x[p q]": "failed", "a.py::test_y": "passed"}


def test_without_a_gpu_nothing_is_run(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        check.main(["--out", str(tmp_path / "out")])
    assert "no GPU found" in capsys.readouterr().err and not (tmp_path / "out").exists()
