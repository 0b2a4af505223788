"""A user's own objectives, regularizers, optimisers and schedulers."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from torch import optim
from torch.nn import functional
from torch.optim import lr_scheduler

import snn
from snn import SnnError
from snn.cli import main
from snn.graph.recipe_losses import REGISTRY
from snn.storage import read_checkpoint
from snn.training import Objective, ParameterGroup, Regularizer
from tests.training.tiny import assert_identical, run, tiny_bundle, tiny_spec


class Hinge(Objective, name="test_hinge"):
    classifies = True
    margin: float = 1.0

    def loss(self, output, target, mask):
        return functional.multi_margin_loss(output, target, margin=self.margin, reduction="none")


class Tidy(Regularizer, name="test_tidy"):
    def penalty(self, activity):
        return (
            activity.parameters[0].abs().mean() + activity.recordings[0].square().mean() + activity.rates_hz[0].mean()
        )


def own_bundle():
    penalty = Tidy(parameters=["x_h.weight"], recorded=["h.voltage"], signals=["h.spikes"], strength=1e-3)
    return tiny_bundle(objectives=[Hinge(prediction="logits", target="label", margin=2.0)], regularizers=[penalty])


def test_own_terms_and_optimiser_train_as_a_hand_written_loop_does(tmp_path):
    spec = tiny_spec(tmp_path, own_bundle())
    tensors = snn.resolve_dataset_snapshot_binding(spec.bundle.graph, spec.dataset_binding)[0].tensors
    labels, sgd, halving = (
        torch.arange(10) % 3,
        partial(optim.SGD, lr=0.3, momentum=0.9),
        partial(lr_scheduler.StepLR, step_size=1, gamma=0.5),
    )
    spec = replace(spec, dataset_binding=None, validation_binding=None, inputs=tensors, targets={"label": labels})
    result = run(spec, updates=3, batch_size=None, optimizer=sgd, scheduler=halving)

    model = snn.Model(spec.bundle, backend="reference")
    scheduler = halving(optimizer := sgd(model.parameters()))
    for _ in range(3):
        out = model(tensors, record=["h.voltage"], count=["h"])
        penalty = model.parameter("x_h.weight").abs().mean() + out.recordings["h.voltage"].square().mean()
        penalty = penalty + out.counts["h"].mean() / 0.016
        optimizer.zero_grad()
        (functional.multi_margin_loss(out.outputs["logits"], labels, margin=2.0) + 1e-3 * penalty).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(result.parameters, model.weights())
    assert "train_accuracy" in result.history[-1]


def test_a_checkpoint_runs_without_its_terms_but_trains_only_with_them(tmp_path, monkeypatch):
    spec = tiny_spec(tmp_path, own_bundle())
    folder = spec.bundle.write(tmp_path / "bundle")
    assert snn.load_bundle(folder).training == spec.bundle.training
    first = run(spec, out_dir=tmp_path / "run")
    for key in (("objective", "test_hinge"), ("regularizer", "test_tidy")):
        monkeypatch.delitem(REGISTRY, key)
    assert snn.load_bundle(folder).manifest == spec.bundle.manifest
    simulated = snn.simulate(
        snn.ExecutionSpec(checkpoint=first.last_checkpoint, dataset_binding=spec.dataset_binding, backend="reference")
    )
    assert_identical(simulated.parameters, first.parameters)
    with pytest.raises(SnnError, match=r"objective 'test_hinge' is not registered.*--import"):
        run(replace(spec, bundle=None, checkpoint=first.last_checkpoint), epochs=2)


def test_badly_declared_terms_are_refused():
    class Nameless(Hinge):
        pass

    with pytest.raises(SnnError, match="no registered name"):
        tiny_bundle(objectives=[Nameless(prediction="logits", target="label")])
    with pytest.raises(SnnError, match="'test_hinge' is taken"):
        type("Other", (Objective,), {}, name="test_hinge")
    with pytest.raises(SnnError, match=r"Hinge\(margin=\): a bundle stores"):
        Hinge(prediction="logits", target="label", margin=print)
    with pytest.raises(SnnError, match="margin"):
        Hinge(prediction="logits", target="label", margn=1)
    with pytest.raises(SnnError, match="no parameter 'w'"):
        tiny_bundle(regularizers=[Tidy(parameters=["w"], strength=1)])


OWN = {
    "one cycle": (partial(optim.SGD, momentum=0.9), partial(lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=9)),
    "plateau": (optim.RMSprop, partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9)),
    "numpy": (None, partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: np.cos(epoch / 3))),
    "closure": (partial(optim.LBFGS, lr=0.1, max_iter=3), partial(lr_scheduler.MultiStepLR, milestones=[1, 2])),
}


@pytest.mark.parametrize("case", OWN)
def test_own_optimisers_and_schedulers_resume_exactly(tmp_path, case):
    spec, own = tiny_spec(tmp_path), dict(zip(("optimizer", "scheduler"), OWN[case], strict=True))
    whole = run(spec, epochs=3, out_dir=tmp_path / "whole", **own)
    first = run(spec, epochs=2, out_dir=tmp_path / "run", **own)
    spec = replace(spec, checkpoint=first.last_checkpoint)
    resumed = run(spec, epochs=3, **own)
    assert_identical(resumed.parameters, whole.parameters)
    assert resumed.history == whole.history and whole.history[-1]["train_samples"] == 10
    rates = [read_checkpoint(r.last_checkpoint)["optimizer_states"][0]["param_groups"][0]["lr"] for r in (first, whole)]
    assert rates[1] < rates[0] or case == "closure"
    with pytest.raises(SnnError, match=r"another run: (optimizer|scheduler) was"):
        run(spec, epochs=3)


def test_a_resumed_run_names_the_setting_that_differs(tmp_path):
    spec = tiny_spec(tmp_path)
    first = run(spec, out_dir=tmp_path / "run", optimizer=partial(optim.SGD, lr=0.1))
    with pytest.raises(SnnError, match=r"optimizer\.lr was 0\.1 and is now 0\.2"):
        run(replace(spec, checkpoint=first.last_checkpoint), epochs=2, optimizer=partial(optim.SGD, lr=0.2))


def test_declared_groups_keep_their_rates_and_say_so(tmp_path):
    names = list(tiny_bundle().graph.parameters)
    spec = tiny_spec(tmp_path, tiny_bundle(parameter_groups=[ParameterGroup(names, "all", 0.25)]))
    with pytest.warns(UserWarning, match="lr of SGD has no effect"):
        result = run(spec, out_dir=tmp_path / "run", optimizer=partial(optim.SGD, lr=0.1))
    assert read_checkpoint(result.last_checkpoint)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.25


def test_what_could_not_be_made_or_resumed_is_refused_before_training(tmp_path):
    class Keeping(lr_scheduler.ConstantLR):
        def state_dict(self):
            return {"function": print}

    spec = tiny_spec(tmp_path)
    for own, message in (
        ({"scheduler": Keeping}, "holds Python objects"),
        ({"scheduler": lr_scheduler.StepLR}, "could not be made.*step_size"),
        ({"optimizer": optim.SGD([torch.zeros(1)])}, "a class or a function"),
    ):
        with pytest.raises(SnnError, match=message):
            run(spec, **own)


def test_yaml_gives_the_optimiser_and_scheduler_and_resumes_with_them(tmp_path):
    spec = tiny_spec(tmp_path)
    model = {
        "bundle": str(spec.bundle.write(tmp_path / "bundle")),
        "backend": "reference",
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.4, "momentum": 0.5}},
        "scheduler": {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}},
    }
    data = {
        "folder": str(tmp_path),
        "dataset": "tiny",
        "encoder": "rate_poisson",
        "duration_ms": 16,
        "max_rate_hz": 400,
    }
    trainer = {"out_dir": str(tmp_path / "run"), "tensorboard": False, "enable_progress_bar": False}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": trainer}))
    assert not main(["fit", "--config", str(tmp_path / "own.yaml")])
    assert not main(
        ["fit", "--config", str(tmp_path / "run/config.yaml"), "--ckpt_path", "last", "--trainer.max_epochs", "2"]
    )
    [group] = read_checkpoint(tmp_path / "run/last.ckpt")["optimizer_states"][0]["param_groups"]
    assert (group["lr"], group["momentum"]) == (0.1, 0.5)
