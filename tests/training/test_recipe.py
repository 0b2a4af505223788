import json

import pytest
import torch

import snn
from snn.training import (
    AdamW,
    CosineSchedule,
    CrossEntropy,
    MeanSquaredError,
    ParameterGroup,
    PoissonLikelihood,
    SpikeBudgetPenalty,
    StepSchedule,
    StopGradient,
    TrainSpec,
    UpperRatePenalty,
)
from tests.training.tiny import tiny_bundle, tiny_network

INPUT, READOUT = "x_h.weight", "out_projection.weight"


def test_a_recipe_survives_json_and_a_bundle_folder(tmp_path):
    bundle = tiny_bundle(
        objectives=[
            CrossEntropy(prediction="logits", target="label"),
            MeanSquaredError(prediction="logits", target="y", weight=0.5),
            PoissonLikelihood(prediction="logits", target="n"),
        ],
        parameter_groups=[ParameterGroup([INPUT], "a", 0.1), ParameterGroup([READOUT], "b", 0.2)],
        optimizer=AdamW(betas=(0.8, 0.9), weight_decay=0),
        regularizers=[UpperRatePenalty(signal="h.spikes", threshold=20, strength=0.1)],
        stop_gradients=[StopGradient.at("x.value")],
        epochs=3,
        gradient_clip=2,
        surrogate=snn.ArcTan(slope=2),
        presentation_duration=0.2 * snn.s,
        schedule=CosineSchedule(epochs=3, warmup_epochs=1),
    )
    data = bundle.training.to_json()
    assert TrainSpec.from_json(json.loads(json.dumps(data))).to_json() == data
    bundle.write(tmp_path / "bundle")
    loaded = snn.load_bundle(tmp_path / "bundle").training
    assert loaded.objectives == bundle.training.objectives
    assert (loaded.to_json(), loaded.presentation_ms) == (data, 200)


def test_a_newer_or_damaged_recipe_is_named():
    data = tiny_bundle().training.to_json()
    with pytest.raises(snn.SnnError, match="format 2"):
        TrainSpec.from_json(data | {"format": 2})
    with pytest.raises(snn.SnnError, match=r"damaged.*os\.system"):
        TrainSpec.from_json(data | {"objectives": [{"kind": "os.system"}]})


def test_a_prediction_may_be_the_signal_that_was_made_an_output():
    net = tiny_network()
    net.output("spikes", signal := net.populations["h"].spikes)
    recipe = tiny_bundle(net, objectives=[MeanSquaredError(prediction=signal, target="y")]).training
    assert recipe.objectives[0].prediction == "spikes"


def test_without_groups_every_parameter_trains_at_the_optimizers_rate():
    (group,) = tiny_bundle().training.parameter_groups
    assert (set(group.parameters), group.lr) == ({INPUT, READOUT}, 0.05)


def frozen(name):
    return ParameterGroup([name], name, 0, frozen=True)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: {"objectives": []}, "objectives is empty"),
        (lambda: {"objectives": [CrossEntropy(prediction="h.spikes", target="y")]}, "'h.spikes' is not an output"),
        (lambda: {"objectives": [CrossEntropy(prediction="logits", target="y", mask="x")]}, "mask="),
        (lambda: {"parameter_groups": [ParameterGroup([INPUT], "a", 0.1)]}, f"{READOUT}.* in no parameter group"),
        (lambda: {"parameter_groups": [ParameterGroup([INPUT, READOUT, INPUT], "a", 0.1)]}, "listed twice"),
        (lambda: {"parameter_groups": [ParameterGroup(["typo"], "a", 0.1)]}, "no parameter 'typo'"),
        (lambda: {"parameter_groups": [frozen(INPUT), frozen(INPUT)]}, "more than one parameter group"),
        (lambda: {"parameter_groups": [ParameterGroup([], "a", 0.1)]}, "non-empty list"),
        (lambda: {"parameter_groups": [ParameterGroup([INPUT], "a", 0.1, frozen=True)]}, "lr must be 0"),
        (lambda: {"parameter_groups": [ParameterGroup([INPUT], "a", 0)]}, "positive lr"),
        (lambda: {"parameter_groups": [frozen(INPUT), frozen(READOUT)]}, "reaches no trainable parameter"),
        (
            lambda: {
                "parameter_groups": [ParameterGroup([INPUT], "a", 0.1), frozen(READOUT)],
                "stop_gradients": [StopGradient.at("h.spikes")],
            },
            "CrossEntropy on 'logits' reaches no",
        ),
        (lambda: {"stop_gradients": [StopGradient.at("g.spikes")]}, "no signal 'g.spikes'"),
        (lambda: {"regularizers": [SpikeBudgetPenalty(signals=["h.voltage"], ceiling_hz=1, strength=1)]}, "not the"),
        (lambda: {"presentation_duration": 3 * snn.ms}, "not whole steps"),
        (lambda: {"presentation_duration": 200}, "with its unit"),
        (lambda: {"gradient_clip": float("nan")}, "gradient_clip must be a finite"),
        (lambda: {"epochs": 1.5}, "whole number"),
        (lambda: {"optimizer": "adamw"}, "optimizer must be AdamW"),
        (lambda: {"optimizer": AdamW(learning_rate=1)}, "learning_rate"),
    ],
)
def test_a_faulty_recipe_is_refused_by_name(recipe, message):
    with pytest.raises(snn.SnnError, match=message):
        tiny_bundle(**recipe())


def test_schedules_match_pytorchs():
    def rates(make):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        scheduler, seen = make(optimizer), []
        for _ in range(20):
            seen += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return seen

    schedulers = torch.optim.lr_scheduler
    cosine, step = CosineSchedule(epochs=4, floor=0.1), StepSchedule(gamma=0.5, every=2)
    assert [cosine.factor(i, 5) for i in range(20)] == pytest.approx(
        rates(lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 20, 0.1))
    )
    assert [step.factor(i, 3) for i in range(20)] == rates(lambda optimizer: schedulers.StepLR(optimizer, 6, 0.5))


def test_a_cosine_warms_up_and_stays_at_its_floor():
    schedule = CosineSchedule(epochs=3, warmup_epochs=1, floor=0.1)
    assert [schedule.factor(i, 4) for i in (0, 1, 3, 4, 12, 99)] == pytest.approx([0.25, 0.5, 1, 1, 0.1, 0.1])
