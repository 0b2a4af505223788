import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 163 << 10), (90, 227 << 10)])
def test_kernels_compile_within_the_chips_shared_memory(capability, shared_bytes):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_offline", str(capability), str(shared_bytes)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    kernels = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, timeout=600))
    assert sum(kernel["name"] == "sweep" for kernel in kernels) == 14
    for kernel in kernels:
        assert kernel["shared"] <= shared_bytes and not kernel["tf32"], kernel
        assert kernel["tensor_cores"] or kernel["name"] != "_matmul", kernel
        assert kernel["stack"] == 0, f"registers spill: {kernel}"
