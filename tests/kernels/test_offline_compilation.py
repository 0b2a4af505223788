"""A quick sample of `make gpu-compile`. The script itself fails on too much shared memory, TF32 and weak stores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compile_offline(*flags):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_offline", *map(str, flags)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, timeout=600, text=True)


@pytest.mark.parametrize("chip", [80, 90])
def test_the_tuned_kernels_use_tensor_cores_and_do_not_spill(chip):
    kernels = json.loads(compile_offline("--tuned", "--chips", chip))
    assert sum(kernel["name"] == "sweep" for kernel in kernels) == 24
    names = {kernel["name"] for kernel in kernels}
    assert {"_push", "_gather", "_correlate", "_correlate_taps", "_transpose", "_draw"} <= names
    assert any(kernel["waits"] for kernel in kernels)
    for kernel in kernels:
        assert kernel["tensor_cores"] or kernel["name"] != "_matmul", kernel
        assert kernel["spilled"] == 0, f"registers spill: {kernel}"
    # With two taps, a run of steps loads one vector more than it has steps, and a gradient one for each connection.
    loads = {(kernel["name"], kernel["constants"].get("STEPS"), kernel["vector_loads"]) for kernel in kernels}
    assert {("_gather", 16, 17), ("_gather", 4, 2 * 5), ("_correlate_taps", None, 7 + 2)} <= loads


@pytest.mark.parametrize(("chip", "first"), [(89, 0), (120, 5)])
def test_random_circuits_compile(chip, first):
    assert "4 circuits, 0 failed" in compile_offline("--circuits", 4, "--first", first, "--chips", chip, "--jobs", 1)


def test_pooling_compiles_and_does_not_spill():
    kernels = [k for k in json.loads(compile_offline("--images", "--chips", 90)) if "pool" in k["name"]]
    assert {kernel["name"] for kernel in kernels} == {"_pool", "_unpool"}
    assert not any(kernel["spilled"] for kernel in kernels)
