"""`Model.save`, `snn.load`, and `state_dict`s of networks with drawn parts."""

import copy
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import snn
from snn import ms
from snn.cli import main
from snn.model.draw_marks import is_mark
from snn.nn import Neurons, Recurrent
from snn.storage import read_arrays, read_checkpoint
from tests.core.deploy.cases import mixed, mixed_inputs
from tests.core.networks import layer, reference, spikes

STORED = Path(__file__).parents[2] / "stored"


class Rounded(nn.Module):
    def forward(self, weight):
        return (4 * weight).round() / 4


def test_a_loaded_model_acts_as_the_pruned_and_parametrised_one(tmp_path):
    model = mixed(backend="reference")
    prune.l1_unstructured(model, "x_a:weight", 0.5)
    parametrize.register_parametrization(model, "a_b:weight", Rounded())
    model.parameter("b_b.weight").requires_grad_(False).mul_(2)
    generator = torch.get_rng_state()
    loaded = snn.load(model.save(tmp_path / "new" / "model.ckpt"), backend="reference")
    assert torch.equal(torch.get_rng_state(), generator) and not loaded.training
    assert_close(loaded.weights(), model.weights(), rtol=0, atol=0)
    assert_close(loaded(mixed_inputs()).outputs, model(mixed_inputs()).outputs, rtol=0, atol=0)
    assert torch.load(tmp_path / "new" / "model.ckpt", weights_only=True).keys() == {"snnfuse"}


def test_float64_weights_keep_their_precision(tmp_path):
    model = reference(layer()).double()
    model.load_weights({name: value / 3 for name, value in model.weights().items()})
    assert_close(snn.load(model.save(tmp_path / "m.ckpt")).weights(), model.weights(), rtol=0, atol=0)


def test_a_saved_model_can_be_simulated_and_plotted(tmp_path):
    model, x = reference(layer(), seed=3), spikes()
    np.save(tmp_path / "x.npy", x.numpy())
    files = ["--load-weights", model.save(tmp_path / "m.ckpt"), "--input-file", tmp_path / "x.npy"]
    main(["sim", *map(str, files), "--backend", "reference", "--out-dir", str(tmp_path / "run")])
    assert_close(torch.tensor(read_arrays(tmp_path / "run" / "outputs.npz")["y"]), model({"x": x}).outputs["y"])
    main(["plot", str(tmp_path / "run"), "--format", "svg"])
    assert (tmp_path / "run" / "plots" / "circuit.svg").exists()


@pytest.mark.parametrize("name", ["v1/last.ckpt", "runs-0.1/averaged/best.ckpt", "runs-0.1/stopped/last.ckpt"])
def test_released_checkpoints_load(name):
    assert_close(snn.load(STORED / name).weights(), read_checkpoint(STORED / name)["snnfuse"]["weights"])


def test_loading_names_what_was_given_instead():
    with pytest.raises(snn.SnnError, match="is a bundle"):
        snn.load(STORED / "v1" / "bundle")
    with pytest.raises(snn.SnnError, match=r"give a checkpoint from it: .*best\.ckpt"):
        snn.load(STORED / "runs-0.1" / "averaged")
    with pytest.raises(snn.SnnError, match="not a checkpoint"):
        snn.load(STORED / "digests-0.1.json")


def test_a_save_replaces_only_a_saved_model(tmp_path):
    model, path = reference(layer()), shutil.copy(STORED / "v1" / "last.ckpt", tmp_path)
    with pytest.raises(snn.SnnError, match="overwrite=True"):
        model.save(path)
    assert "optimizer_states" in read_checkpoint(path)
    model.save(path, overwrite=True)
    assert snn.load(reference(layer(), seed=5).save(path)).seed == 5


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    model = reference(layer(constraint=snn.Bounds(0.1, 9.0)))
    before = (path := model.save(tmp_path / "m.ckpt")).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "save", lambda _, file: file.write(b"half") / 0)
        model.save(path)
    prune.l1_unstructured(model, "x_h:weight", 0.5)
    with pytest.raises(snn.SnnError, match=r"'x_h\.weight' is pruned to zero, which its bounds forbid"):
        model.save(path)
    model.parameter("h_h.weight").data[0, 1] = torch.nan
    with pytest.raises(snn.SnnError, match=r"'h_h\.weight': expected finite"):
        model.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


DRAWN = {
    "sparse": lambda seed: reference(layer(connectivity=snn.FixedIndegree(3), seed=seed)),
    "delays": lambda seed: reference(layer(delay=snn.Uniform(1 * ms, 5 * ms), seed=seed)),
    "synapse": lambda seed: reference(
        layer(synapse=snn.ExponentialCurrent(tau=snn.Uniform(2 * ms, 5 * ms)), seed=seed)
    ),
    "loop": lambda seed: Recurrent(9, snn.Leaky(0.9), connectivity=snn.FixedIndegree(3), seed=seed),
    "cells": lambda seed: Neurons(snn.Leaky(snn.Uniform(0.5, 0.9)), 4, seed=seed),
}


@pytest.mark.parametrize("make", DRAWN.values(), ids=DRAWN)
def test_a_state_dict_fits_only_the_same_draws(make):
    torch.save(copy.deepcopy(nn.Sequential(make(1))).state_dict(), file := io.BytesIO())
    saved = {key: 2 * x.double() for key, x in torch.load(io.BytesIO(file.getvalue())).items()}
    nn.Sequential(make(1)).load_state_dict(saved)
    other = nn.Sequential(make(2))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(snn.SnnError, match="same seed="):
        other.load_state_dict(saved, strict=False)
    assert_close(other.state_dict(), before)
    # Version 0.1 wrote the parameters alone.
    released = {key: x for key, x in saved.items() if not is_mark(key)}
    assert released.keys() == dict(other.named_parameters()).keys() != saved.keys()
    other.load_state_dict(released)


def test_a_state_dict_fits_only_the_same_mask(tmp_path):
    torch.save(reference(layer(p=0.5, seed=1)).state_dict(), tmp_path / "weights.pt")
    saved = torch.load(tmp_path / "weights.pt")
    reference(layer(p=0.5, seed=1), seed=4).load_state_dict(saved)
    with pytest.raises(snn.SnnError, match=r"'x_h\.mask'.*same seed="):
        reference(layer(p=0.5, seed=2)).load_state_dict(saved)


def test_a_seed_that_draws_nothing_plays_no_part():
    first, second = (reference(layer(connectivity=snn.Edges([0, 1], [2, 3]), seed=s), seed=s) for s in (1, 2))
    second.load_state_dict(first.state_dict())
    assert_close(second.weights(), first.weights())
