"""A user's own DataLoader, under our Trainer and Lightning's."""

import random

import lightning.pytorch as lightning
import numpy as np
import pytest
import torch
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import snn
from snn import SnnError
from snn.storage import read_checkpoint
from snn.training import CosineSchedule, CrossEntropy, MeanSquaredError, SpikingModule, Trainer
from tests.training.tiny import QUIET, STEPS, WIDTH, assert_identical, run, tiny_bundle, tiny_network

LABELS = torch.arange(10) % 3
SPIKES = (torch.rand(10, STEPS, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.4).float()  # batch first
SPIKES[:, :, 0] = 1
LENGTHS = [8, 3, 5, 8, 2, 7, 4, 6, 8, 5]
PLAIN = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def module_of(bundle=None, **options):
    return SpikingModule(bundle or tiny_bundle(), backend="reference", **options)


def fit(folder, module, *loaders, ckpt_path=None, **options):
    trainer = Trainer(folder, **QUIET | {"max_epochs": 2} | options)
    trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    return trainer


def masked_bundle():
    net = snn.Network("padded", dt=2 * snn.ms)
    x = net.input("x", shape=("time", "batch", WIDTH), signal_type="spikes")
    valid = net.input("valid", shape=("time", "batch"), signal_type="mask")
    h = net.population("h", size=7, neuron=snn.LIF())
    net.connect(x, h.excitatory, name="x_h", synapse=snn.Delta(), weight=snn.Normal(2, 5, scaling="direct"))
    net.output("logits", snn.readouts.SpikeRate(source=h.spikes, classes=3, name="out", mask=valid))
    return net


def test_every_form_of_batch_trains_as_tensors_do(tmp_path):
    inputs, targets = {"x": SPIKES.transpose(0, 1)}, {"label": LABELS}
    spec = snn.ExecutionSpec(bundle=tiny_bundle(), inputs=inputs, targets=targets, backend="reference", device="cpu")
    expected = run(spec, epochs=2, batch_size=4, shuffle=False)
    pairs = list(DataLoader(TensorDataset(SPIKES, LABELS), 4))
    forms = [
        (True, DataLoader(TensorDataset(SPIKES.double(), LABELS.int()[:, None]), 4)),
        (
            True,
            DataLoader(
                [{"x": x.view(STEPS, 3, 3), "label": y, "id": "a"} for x, y in zip(SPIKES, LABELS, strict=True)], 4
            ),
        ),
        (False, DataLoader([({"x": x.transpose(0, 1).bool()}, {"label": y}) for x, y in pairs], None)),
        (True, DataLoader([(x.to_sparse(), y) for x, y in pairs], None)),
    ]
    for i, (batch_first, loader) in enumerate(forms):
        trainer = fit(tmp_path / str(i), module := module_of(batch_first=batch_first), loader)
        assert_identical(module.model.weights(), expected.parameters)
        assert trainer.checkpoints.history.rows == expected.history


def test_lightnings_trainer_writes_our_checkpoints(tmp_path):
    loader = DataLoader(TensorDataset(SPIKES, LABELS), 4)
    module, trainer = module_of(batch_first=True), lightning.Trainer(default_root_dir=tmp_path, max_epochs=2, **PLAIN)
    trainer.fit(module, loader, loader)
    path = trainer.checkpoint_callback.best_model_path
    simulated = snn.simulate(
        snn.ExecutionSpec(checkpoint=path, inputs={"x": SPIKES.transpose(0, 1)}, backend="reference")
    )
    loaded = SpikingModule.load_from_checkpoint(path, backend="reference")
    predicted = trainer.predict(loaded, DataLoader(SPIKES, 4))
    torch.testing.assert_close(torch.cat([each["logits"] for each in predicted]), simulated.outputs["logits"])
    [scores] = trainer.test(loaded, loader, verbose=False)
    assert scores["test_loss"] == pytest.approx(functional.cross_entropy(simulated.outputs["logits"], LABELS).item())


def pad(samples):
    return pad_sequence([x for x, _ in samples], batch_first=True), torch.stack([y for _, y in samples])


@pytest.mark.parametrize("collate", ["pytorch", "tonic"])
def test_padding_changes_no_score(tmp_path, collate):
    collate = pad if collate == "pytorch" else pytest.importorskip("tonic").collation.PadTensors()
    recordings = [(x[:length, None], y) for x, y, length in zip(SPIKES, LABELS, LENGTHS, strict=True)]
    module = module_of(tiny_bundle(masked_bundle()), batch_first=True)
    trainer = fit(tmp_path, module, DataLoader(recordings, 4, collate_fn=collate))
    [alone], [padded] = (
        trainer.test(module, DataLoader(recordings, n, collate_fn=collate), verbose=False) for n in (1, 4)
    )
    assert padded == pytest.approx(alone, rel=1e-5) and alone["test_samples"] == 10


@pytest.mark.parametrize(("kind", "padding"), [(CrossEntropy, -100), (MeanSquaredError, float("nan"))])
def test_step_targets_follow_batch_first_and_their_padding_is_ignored(tmp_path, kind, padding):
    net = masked_bundle()
    net.output("voltage", net.populations["h"].voltage)
    module = module_of(tiny_bundle(net, objectives=[kind(prediction="voltage", target="y")]), batch_first=True)
    valid = torch.arange(STEPS) < torch.tensor(LENGTHS)[:, None]
    wanted = SPIKES.sum(2).long() % 7 if kind is CrossEntropy else SPIKES[..., :7].clone()
    wanted[~valid] = padding
    [scores] = Trainer(tmp_path, **QUIET).test(
        module, DataLoader([({"x": SPIKES, "valid": valid}, wanted)], None), verbose=False
    )
    output = module.model({"x": SPIKES.transpose(0, 1), "valid": valid.T}).outputs["voltage"]
    loss = functional.cross_entropy if kind is CrossEntropy else functional.mse_loss
    each = [loss(output[:length, i], wanted[i, :length]).item() for i, length in enumerate(LENGTHS)]
    assert scores["test_loss"] == pytest.approx(np.mean(each), rel=1e-5)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.roll(np.random.randint(3) + random.randrange(2), 0) * (torch.rand(WIDTH) < 0.8), y


@pytest.mark.parametrize(("steps", "own_generator"), [(3, False), (4, False), (2, True), (6, True)])
def test_a_shuffled_and_augmented_loader_resumes_exactly(tmp_path, steps, own_generator):
    def train(folder, seed, **options):
        lightning.seed_everything(seed, verbose=False)
        net = tiny_network()
        net.connect(net.inputs["x"], net.populations["h"].excitatory, name="dropped", synapse=snn.Delta(), dropout=0.5)
        module = module_of(tiny_bundle(net, schedule=CosineSchedule(epochs=3)), batch_first=True)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        loader = DataLoader(Augmented(SPIKES, LABELS), 4, shuffle=True, generator=generator)
        trainer = fit(
            tmp_path / folder, module, loader, DataLoader(TensorDataset(SPIKES, LABELS), 5), max_epochs=3, **options
        )
        return module.model.weights(), trainer.checkpoints.history.rows

    weights, history = train("whole", 1)
    train("parts", 1, max_steps=steps)
    resumed_weights, resumed_history = train("parts", 2, ckpt_path="last")
    assert_identical(resumed_weights, weights)
    assert resumed_history == history
    assert read_checkpoint(tmp_path / "parts/best.ckpt")["snnfuse"]["protocol"]["representation"] == "data_loader"


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((SPIKES.transpose(0, 1), LABELS), "each of the 8 samples.*batch_first=True"),
        ((SPIKES, LABELS, LABELS), r"must be \(inputs, targets\)"),
        ((SPIKES[:, 0], LABELS), "a time and a batch axis"),
        (({"y": SPIKES}, LABELS), r"lacks the inputs \['x'\]"),
        ((SPIKES, LABELS + 1), "must lie in 0 to 2"),
        ((SPIKES, functional.one_hot(LABELS)), "integer labels"),
        ((SPIKES, ["a"] * 10), "must be a tensor"),
    ],
)
def test_a_bad_batch_is_refused_by_name(tmp_path, batch, message):
    with pytest.raises(SnnError, match=message):
        fit(tmp_path, module_of(batch_first=True), DataLoader([batch], None))


def test_a_loader_without_a_length_trains_unless_a_schedule_needs_one(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(SPIKES, LABELS, strict=True)

    trainer = fit(tmp_path / "plain", module_of(batch_first=True), DataLoader(Stream(), 4))
    assert [row["train_samples"] for row in trainer.checkpoints.history.rows] == [10, 10]
    scheduled = module_of(tiny_bundle(schedule=CosineSchedule(epochs=2)), batch_first=True)
    with pytest.raises(SnnError, match="limit_train_batches"):
        fit(tmp_path / "scheduled", scheduled, DataLoader(Stream(), 4))


def test_a_run_with_a_quantiser_that_learns_resumes_exactly(tmp_path):
    def trained(folder, **options):
        module = module_of(batch_first=True)
        quantiser = quantization.FakeQuantize(quantization.MovingAverageMinMaxObserver, averaging_constant=0.2)
        parametrize.register_parametrization(module.model, "x_h:weight", quantiser)
        fit(tmp_path / folder, module, DataLoader(TensorDataset(SPIKES, LABELS), 2), **options)
        return module.state_dict()

    trained("stopped", max_steps=3)
    assert_identical(trained("stopped", ckpt_path="last"), trained("whole"))


def test_a_saved_model_is_no_run_to_resume(tmp_path):
    module, loader = module_of(batch_first=True), DataLoader(TensorDataset(SPIKES, LABELS), 5)
    path = module.model.save(tmp_path / "model.ckpt")
    with pytest.raises(SnnError, match="is a saved model"):
        fit(tmp_path / "run", module, loader, ckpt_path=path)
    assert_identical(SpikingModule.load_from_checkpoint(path).model.weights(), module.model.weights())
