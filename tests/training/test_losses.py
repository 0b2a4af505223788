import pytest
import torch
from torch.nn import functional

from snn.training import CrossEntropy, MeanSquaredError, NonFiniteError, PoissonLikelihood
from snn.training.guard import Guard
from snn.training.losses import correct_samples, objective_loss, predicted_labels

NAMES = {"prediction": "y", "target": "t"}


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(4, 3), (5, 4, 3), (4, 4, 4)])
def test_objectives_match_pytorchs(shape):
    output, counts = draw(*shape), draw(*shape, seed=1).abs().round()
    labels = counts.argmax(-1)
    for kind, target, expected in (
        (MeanSquaredError, counts, functional.mse_loss(output, counts)),
        (PoissonLikelihood, counts.long(), functional.poisson_nll_loss(output, counts)),
        (CrossEntropy, labels, functional.cross_entropy(output.flatten(0, -2), labels.flatten())),
    ):
        torch.testing.assert_close(objective_loss(kind(**NAMES), output, target), expected)


@pytest.mark.parametrize("target_shape", [(4,), (4, 1), (4, 4), (4, 4, 1)])
def test_a_one_wide_target_never_broadcasts_across_samples(target_shape):
    output, target = draw(4, 4, 1), draw(*target_shape, seed=1)
    expected = (output[..., 0] - target.squeeze(-1)).square().mean()
    torch.testing.assert_close(objective_loss(MeanSquaredError(**NAMES), output, target), expected)


@pytest.mark.parametrize("kind", [CrossEntropy, MeanSquaredError, PoissonLikelihood])
def test_masked_steps_count_as_if_each_sample_were_cut_short(kind):
    lengths, objective = [6, 2, 4], kind(**NAMES)
    mask = torch.arange(6)[:, None] < torch.tensor(lengths)
    output = draw(6, 3, 2).masked_fill(~mask[..., None], float("inf")).requires_grad_()
    target = torch.tensor([0, 1, 1]) if kind is CrossEntropy else draw(3, 2, seed=1).abs()
    alone = [objective_loss(objective, output[:n, i : i + 1], target[i : i + 1]) for i, n in enumerate(lengths)]
    loss = objective_loss(objective, output, target, mask)
    torch.testing.assert_close(loss, torch.stack(alone).mean())
    loss.backward()
    assert output.grad.isfinite().all()
    assert not output.grad[~mask].any()


def test_a_per_step_output_votes_over_its_valid_steps_only():
    output = torch.tensor([[[0.0, 9]], [[9, 0]], [[9, 0]]])
    mask, label = torch.tensor([[True], [False], [False]]), torch.tensor([1])
    assert predicted_labels(output, label).tolist() == [0]
    assert predicted_labels(output, label, mask).tolist() == [1]
    labels = label.expand(3, 1)
    assert correct_samples(predicted_labels(output, labels), labels) == pytest.approx(1 / 3)
    assert correct_samples(predicted_labels(output, labels), labels, mask) == 1


def with_gradients(scale=1.0):
    parameters = {"a": torch.zeros(3, 4, requires_grad=True), "b": torch.zeros(5, requires_grad=True)}
    for parameter in parameters.values():
        parameter.grad = scale * draw(*parameter.shape)
    return parameters


@pytest.mark.parametrize("scale", [0.01, 100])
def test_clipping_matches_pytorchs(scale):
    ours, theirs = with_gradients(scale), with_gradients(scale)
    Guard(ours, 2.0)(torch.tensor(1.0))
    torch.nn.utils.clip_grad_norm_(theirs.values(), 2.0)
    for name in ours:
        torch.testing.assert_close(ours[name].grad, theirs[name].grad)


def test_the_guard_names_a_non_finite_gradient_or_loss():
    parameters = with_gradients()
    with pytest.raises(NonFiniteError, match="the loss is inf"):
        Guard(parameters)(torch.tensor(float("inf")))
    parameters["b"].grad[2] = float("nan")
    with pytest.raises(NonFiniteError, match="gradient of b is"):
        Guard(parameters)(torch.tensor(1.0))
