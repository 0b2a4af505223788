"""The terms of a recipe's loss. Each is a mean over samples, so a batch can be split between processes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph
from snn.graph.recipe import MeanSquaredError, Objective, PoissonLikelihood
from snn.inputs.targets import Target


def objective_loss(objective: Objective, output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean over channels, then over each sample's valid steps, then over samples.

    Args:
        output: (batch, width) or (time, batch, width).
        target: Labels, as (batch,) or (time, batch), or values, with a last axis of `width` unless that is 1.
        mask: The (time, batch) valid steps of a per-step output.
    """
    mask = mask if output.dim() == 3 else None
    if mask is not None:  # whatever the padding holds must not reach a gradient
        output = torch.where(mask[..., None], output, 0.0)
    losses = objective.loss(output, target, mask)
    axes = output.shape[:-1]
    if isinstance(losses, Tensor) and losses.shape[: len(axes)] == axes:
        losses = losses.flatten(len(axes)).mean(-1) if losses.dim() > len(axes) else losses
        return (_time_mean(losses, mask) if len(axes) == 2 else losses).mean()
    if not isinstance(losses, Tensor) or losses.shape not in ((), axes[-1:]):
        raise SnnError(
            f"{type(objective).__name__}.loss must return one number, or a tensor that starts with the axes "
            f"{tuple(axes)} of its output; got {getattr(losses, 'shape', losses)}"
        )
    return losses.mean() if losses.dim() else losses


def predicted_labels(output: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """Classes shaped like `labels`. Given one label a sample, a per-step output votes with its mean softmax."""
    if output.dim() == 3 and labels.dim() == 1:
        output = _time_mean(output.softmax(-1), None if mask is None else mask[..., None])
    return output.argmax(-1)


def correct_samples(predicted: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """How many samples are right. With a label at each step, a sample counts as the share of its steps that are."""
    hits = predicted == labels
    return (hits if labels.dim() == 1 else _time_mean(hits.float(), mask)).sum(dtype=torch.float32)


def _time_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    return values.mean(0) if mask is None else torch.where(mask, values, 0.0).sum(0) / mask.sum(0)


def check_target(objective: Objective, graph: Graph, targets: Mapping[str, Target], steps: int, source: str) -> None:
    """Refuse a target that the objective cannot use, before any update."""
    kind, output = type(objective).__name__, graph.outputs[objective.prediction]
    if objective.target not in targets:
        raise SnnError(
            f"{kind} needs the target {objective.target!r}, and {source} supplies {sorted(targets) or 'none'}; "
            "name it with target_id (--dataset-target-id), sample_targets or step_targets"
        )
    target = targets[objective.target]
    values, per_step = target.values, target.sample_axis == 1
    if per_step and not (output.is_sequence and len(values) == steps):
        expected = f"{steps} steps" if output.is_sequence else "one value a sample"
        raise SnnError(
            f"{_target_of(objective, source)} has a value at each of {len(values)} steps, but the output has {expected}"
        )
    check_target_shape(objective, graph, values.shape[1 + per_step :], values.dtype.kind == "f", source)
    check_target_values(objective, graph, values, source)


def check_target_shape(objective: Objective, graph: Graph, each: Sequence[int], floating: bool, source: str) -> None:
    """`each` is the shape of the target for one sample, or for one step of it."""
    output, each = graph.outputs[objective.prediction], tuple(each)
    if objective.classifies:
        if floating or each:
            got = f"{'floats' if floating else 'integers'}, each of shape {each}"
            raise SnnError(f"{_target_of(objective, source)} must hold integer labels; got {got}")
    elif isinstance(objective, MeanSquaredError | PoissonLikelihood) and (each or (1,)) != output.cell_shape:
        size = f"{output.width} wide" if len(output.cell_shape) == 1 else f"shaped {output.cell_shape}"
        raise SnnError(f"{_target_of(objective, source)} must be {size}, like the output; got values of shape {each}")


def check_target_values(objective: Objective, graph: Graph, values: np.ndarray, source: str) -> None:
    classes = graph.outputs[objective.prediction].width
    if objective.classifies and (values.min() < 0 or values.max() >= classes):
        got = f"labels {values.min()} to {values.max()}"
        raise SnnError(f"{_target_of(objective, source)} must lie in 0 to {classes - 1}; got {got}")
    if isinstance(objective, PoissonLikelihood) and values.min() < 0:
        raise SnnError(f"{_target_of(objective, source)} must hold counts; got {values.min()}")


def is_per_step(objective: Objective, graph: Graph, shape: Sequence[int], samples: int, batch_axis: int = 1) -> bool:
    """Whether a target has a value at each step. A shape that could be read either way has one for each sample."""
    each = () if objective.classifies else graph.outputs[objective.prediction].cell_shape
    return len(shape) > 1 and tuple(shape) != (samples, *each) and shape[batch_axis] == samples


def _target_of(objective: Objective, source: str) -> str:
    return (
        f"target {objective.target!r} of {source}, for {type(objective).__name__} on output {objective.prediction!r},"
    )
