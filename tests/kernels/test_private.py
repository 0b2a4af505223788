"""The private names that we use in PyTorch, Numba and Triton."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from snn.kernels.private import PrivateNames

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("library", ["pytorch", "numba", "triton"])
def test_no_private_name_has_gone(library):
    pytest.importorskip({"pytorch": "torch"}.get(library, library))
    assert pytest.importorskip(f"snn.kernels.private.{library}").private.missing == []


def test_no_other_module_uses_one():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|numba\.core|triton\.(compiler|knobs|runtime)")
    sources = [path for folder in ("kernels", "snn", "training", "nlb") for path in (ROOT / folder).rglob("*.py")]
    assert [str(path) for path in sources if "private" not in path.parts[-2] and private.search(path.read_text())] == []


def test_a_name_that_has_gone_is_listed_and_named_if_it_is_required():
    names = PrivateNames()
    assert names.optional("torch:_C._gone", "plain") == "plain" and names.missing == ["torch:_C._gone"]
    with pytest.raises(ImportError, match=r"needs torch\._gone:name, which this release of torch lacks"):
        names.required("torch._gone:name")


def test_a_model_trains_without_the_names_that_only_buy_speed():
    script = """
import pkgutil, torch
resolve = pkgutil.resolve_name
def without_speed(path):
    if not any(name in path for name in ("TorchDispatchMode", "_schema", "cgutils")):
        raise AttributeError(path)
    return resolve(path)
pkgutil.resolve_name = without_speed

import snn
from snn.kernels.private import numba, pytorch
from tests.core.networks import assert_agree, layer, observed, reference, spikes
assert not pytorch.CAN_CAPTURE and not numba.CAN_CACHE
model, inputs = snn.Model(snn.compile(layer()), backend="cpu"), {"x": spikes()}
for _ in range(4):
    assert_agree(observed(model, inputs), observed(reference(layer()), inputs))
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=os.environ, check=True)
