"""The cache saves time and never stops a run."""

import linecache
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from numba import types

from snn.kernels.cache import c_function, generated_module
from snn.kernels.cpu.emit import compile_update
from snn.kernels.cpu.threads import parallel_map
from tests.kernels.programs import fill, layer


def build():
    function = generated_module("def double(x):\n    return 2 * x\n").double
    compiled = c_function(function, types.int64(types.int64), Path(__file__).parent)
    assert compiled.ctypes(21) == 42
    return compiled.cache_hits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_compiled_code_is_reused(folder):
    assert (build(), build()) == (0, 1)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + bytes(99)])
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, damage):
    build()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (build(), build()) == (0, 1)


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way, which also stops a user who may write anywhere")
    assert (build(), build()) == (0, 0)


def test_runs_from_several_threads_agree():
    case = fill(layer(7, 6, delay=1), 20, 4).to("cpu", grad=False)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: case.run("cpu").recorded["a.s"], range(12)))
    assert all(torch.equal(result, case.run("reference").recorded["a.s"]) for result in results)


def test_parallel_map_keeps_the_order_and_raises_errors():
    assert parallel_map(lambda x: 12 // x, [1, 2, 3]) == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda x: 12 // x, [1, 0, 3])


def test_new_lengths_batches_and_widths_compile_nothing():
    fill(layer(7, 6, delay=1), 3, 2).everything("cpu")
    before = compile_update.cache_info().misses
    fill(layer(90, 41, delay=3), 17, 5).everything("cpu")
    assert compile_update.cache_info().misses == before


def test_an_edit_to_a_function_outside_the_folder_is_not_missed(folder, tmp_path):
    for factor in (2, 30):
        (tmp_path / "routine.py").write_text(f"def scale(x):\n    return {factor} * x\n")
        linecache.checkcache()
        function = runpy.run_path(str(tmp_path / "routine.py"), run_name=__name__)["scale"]
        assert c_function(function, types.int64(types.int64), Path(__file__).parent).ctypes(1) == factor


def test_a_closure_is_refused(folder):
    with pytest.raises(TypeError, match="is a closure"):
        c_function(lambda x: x + len(folder.name), types.int64(types.int64), Path(__file__).parent)
