"""An update reads nothing back from the device, and neither loading nor saving changes a run by overlapping with it."""

import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from snn import SnnError
from snn.storage import read_checkpoint
from snn.training import NonFiniteError, SpikingModule, Trainer, batches, run_checkpoints
from snn.training.checkpoints import SafeCheckpointIO
from snn.training.guard import Guard
from tests.training.test_loaders import LABELS, SPIKES
from tests.training.test_usual_recipe import usual_bundle
from tests.training.tiny import QUIET, assert_identical, parts, run, tiny_spec

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount"}


class Reads(TorchDispatchMode, Callback):
    """Lists what would make the host wait for a GPU, from the start of each update but the first to its end."""

    def __init__(self):
        super().__init__()
        self.found, self.seen, self.watching = [], set(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.note(func.overloadpacket.__name__)
        if "index" in func.__name__ and isinstance(args[1], list | tuple):
            self.found += [
                "a boolean index" for x in args[1] if self.watching and x is not None and x.dtype == torch.bool
            ]
        return func(*args, **kwargs or {})

    def note(self, name):
        if self.watching:
            self.seen.add(name)
            self.found += [name] * (name in READS | {"tolist"})

    def on_train_batch_start(self, trainer, module, batch, index):
        module._guard.is_immediate, self.watching = False, index > 0

    def on_train_batch_end(self, *_):
        self.watching = False


@pytest.mark.parametrize("source", ["snapshot", "loader"])
def test_an_update_reads_no_value_back(tmp_path, monkeypatch, source):
    bundle = usual_bundle()
    bundle = replace(bundle, training=replace(bundle.training, gradient_clip=0.1))
    reads, tolist = Reads(), torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.note("tolist") or tolist(x))
    loader = DataLoader(TensorDataset(SPIKES, LABELS), 3)
    data = (
        {"datamodule": parts(tiny_spec(tmp_path, bundle))[1]} if source == "snapshot" else {"train_dataloaders": loader}
    )
    with reads:
        Trainer(tmp_path / "run", max_epochs=1, callbacks=[reads], **QUIET).fit(
            SpikingModule(bundle, batch_first=True, backend="reference"), **data
        )
    assert {"_fused_adamw_", "_foreach_norm", "nll_loss_backward"} <= reads.seen
    assert reads.found == []


class Poison(Callback):
    """Spoils the gradient of the fifth update, and keeps the guard from hearing of it in time, as a busy GPU would."""

    def on_train_batch_start(self, trainer, module, *_):
        module._guard.is_immediate = False
        module._guard.poll = lambda: None

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 4:
            self.last_good = module.model.weights()
            module.model.parameter("x_h.weight").grad[0, 0] = float("nan")


@pytest.mark.parametrize("optimizer", [None, partial(torch.optim.SGD, lr=0.1)])
def test_late_news_of_a_bad_update_still_finds_the_last_good_weights(tmp_path, optimizer):
    spec, poison = tiny_spec(tmp_path), Poison()
    module = SpikingModule(spec.bundle, backend="reference", optimizer=optimizer)
    trainer = Trainer(tmp_path / "run", max_epochs=3, callbacks=[poison], **QUIET)
    with pytest.raises(NonFiniteError, match=r"the gradient of x_h\.weight is not finite"):
        trainer.fit(module, datamodule=parts(spec)[1])
    assert trainer.global_step == 6
    assert_identical(module.model.weights(), poison.last_good)
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 3


def test_the_guard_raises_as_soon_as_the_news_has_arrived():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight = torch.zeros(3, requires_grad=True, device=device)
    weight.grad, guard = torch.ones_like(weight), Guard({"w": weight})
    guard.is_immediate = False
    guard(torch.ones((), device=device))
    with pytest.raises(NonFiniteError, match="the loss is inf"):
        for loss in (torch.inf, 1.0):
            guard(torch.tensor(loss, device=device))  # Making this tensor waits for a GPU.


def test_loading_and_saving_in_threads_change_nothing(tmp_path, monkeypatch):
    spec, threads, save = tiny_spec(tmp_path), [], SafeCheckpointIO.save_checkpoint
    monkeypatch.setattr(batches, "_cores", lambda: 1)
    plain = run(spec, epochs=4, out_dir=tmp_path / "plain")

    def slowly(self, checkpoint, path, storage_options=None):
        threads.append(threading.current_thread().name)
        threading.Event().wait(0.05 * (threading.current_thread() is not threading.main_thread()))
        save(self, checkpoint, path, storage_options)

    monkeypatch.setattr(batches, "_cores", lambda: 10_000)
    monkeypatch.setattr(run_checkpoints, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(SafeCheckpointIO, "save_checkpoint", slowly)
    saved = []

    class Reader(Callback):
        def on_validation_start(self, trainer, module):
            if trainer.current_epoch:
                saved.append(read_checkpoint(tmp_path / "threads/last.ckpt"))

    threaded = run(spec, epochs=4, out_dir=tmp_path / "threads", trainer={"callbacks": [Reader()]})
    assert any(name.startswith("snn-checkpoint") for name in threads)
    assert threaded.history == plain.history
    assert_identical(threaded.best_parameters, plain.best_parameters)
    assert [checkpoint["global_step"] for checkpoint in saved] == [3, 6, 9]
    for checkpoint in saved:  # Training went on while it was written.
        assert "model" in checkpoint["state_dict"]._metadata  # It marks masks, and PyTorch's observers need it to load.
        weight = checkpoint["snnfuse"]["weights"]["x_h.weight"]
        assert torch.equal(checkpoint["state_dict"]["model.x_h:weight"], weight)
        assert checkpoint["state_dict"]["model.x_h:weight"].data_ptr() == weight.data_ptr()  # It is stored once.
        assert checkpoint["optimizer_states"][0]["state"][0]["step"] == checkpoint["global_step"]


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_batch_end", "on_validation_start", "on_train_epoch_end"]
)
def test_a_callback_always_reads_the_latest_checkpoints(tmp_path, monkeypatch, hook):
    save, saved, found = SafeCheckpointIO.save_checkpoint, {}, []

    def slowly(self, checkpoint, path, storage_options=None):
        if path.parent == tmp_path / "run":  # It has been asked for. The file is first written to a draft.
            saved[path.name] = checkpoint["global_step"]
        threading.Event().wait(0.05 * (threading.current_thread() is not threading.main_thread()))
        save(self, checkpoint, path, storage_options)

    def read(*_):
        found.extend(read_checkpoint(tmp_path / "run" / name)["global_step"] >= step for name, step in saved.items())

    monkeypatch.setattr(run_checkpoints, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(SafeCheckpointIO, "save_checkpoint", slowly)
    options = {"callbacks": [LambdaCallback(**{hook: read})], "val_check_interval": 1}
    run(tiny_spec(tmp_path), epochs=3, out_dir=tmp_path / "run", trainer=options)
    assert found and all(found)


def test_a_write_that_fails_in_the_background_ends_the_run(tmp_path, monkeypatch):
    save = SafeCheckpointIO.save_checkpoint

    def fill_the_disk(self, checkpoint, path, storage_options=None):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(28, "No space left on device")
        save(self, checkpoint, path, storage_options)

    monkeypatch.setattr(run_checkpoints, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(SafeCheckpointIO, "save_checkpoint", fill_the_disk)
    with pytest.raises(SnnError, match=r"space|full"):
        run(tiny_spec(tmp_path, validation_binding=None), epochs=3, out_dir=tmp_path / "run")
    assert read_checkpoint(tmp_path / "run/last.ckpt")["global_step"] == 3
