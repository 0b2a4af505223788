"""The private names of Lightning that the trainer uses."""

import pytest
from lightning.pytorch.loops import _FitLoop

from snn.training import Trainer, private
from tests.training.tiny import QUIET


def test_no_private_name_of_lightning_has_gone(tmp_path):
    private.check_trainer(Trainer(tmp_path, **QUIET))
    assert private.private.missing == []


def test_a_trainer_names_what_has_gone_before_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(private.private, "missing", [])
    monkeypatch.delattr(_FitLoop, "_can_stop_early")
    with pytest.raises(ImportError, match=r"fit_loop\._can_stop_early"):
        Trainer(tmp_path, **QUIET)
