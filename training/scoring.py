"""Runs a batch through a network, and scores it by the recipe."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.graph import Graph
from snn.graph.recipe import Activity, Regularizer, TrainSpec
from snn.inputs.masks import counted_steps
from snn.model import Model, Run
from snn.training import losses
from snn.training.batches import Share


class Score(NamedTuple):
    loss: Tensor
    totals: Tensor
    """The sum over the samples of each metric in `Scorer.names`, and then their number. It carries no gradient."""
    predicted: Tensor | None
    """The classes that the first classifier chose."""


class Scorer:
    """A recipe's loss and metrics. Nothing here reads a value back from the device."""

    def __init__(self, graph: Graph, recipe: TrainSpec) -> None:
        self.graph, self.recipe = graph, recipe
        self.spiking = tuple(name for name, population in graph.populations.items() if population.spiking)
        self.classifiers = [objective for objective in recipe.objectives if objective.classifies]
        accuracies = [
            f"accuracy/{o.prediction}/{o.target}" if i else "accuracy" for i, o in enumerate(self.classifiers)
        ]
        self.names = ["loss", *accuracies, *(f"rate_hz/{name}" for name in self.spiking)]
        self._masks = [name for name, declared in graph.inputs.items() if declared.signal_type == "mask"]
        self._recorded = tuple(dict.fromkeys(signal for penalty in recipe.regularizers for signal in penalty.recorded))

    def __call__(self, model: Model, share: Share, seed: int) -> Score:
        batch, valid = share.batch, share.batch.mask
        if valid is None:
            valid = counted_steps(cast(Tensor, batch.inputs[name]) for name in self._masks)
        run = model(batch.inputs, record=self._recorded or "none", count=self.spiking, count_mask=valid, seed=seed)
        steps = next(iter(batch.inputs.values())).shape[0] if valid is None else valid.sum(0)
        seconds = steps * self.graph.dt_ms / 1000  # one number, or one for each sample
        terms, totals, choices = [], [], []
        for objective in self.recipe.objectives:
            output, target = run.outputs[objective.prediction], batch.targets[objective.target]
            if len(cells := self.graph.outputs[objective.prediction].cell_shape) > 1:
                output = output.flatten(-len(cells))
                target = target.flatten(-len(cells)) if target.shape[-len(cells) :] == cells else target
            mask = batch.mask if objective.mask is None else cast(Tensor, batch.inputs[objective.mask])
            term = losses.objective_loss(objective, output, target, mask)
            terms.append(term if objective.weight == 1 else objective.weight * term)
            if objective.classifies:
                choices.append(losses.predicted_labels(output.detach(), target, mask))
                totals.append(losses.correct_samples(choices[-1], target, mask))
        terms += [self._penalty(penalty, model, run, share, seconds, valid) for penalty in self.recipe.regularizers]
        loss = sum(terms[1:], terms[0])
        for name in self.spiking:
            spikes, size = run.counts[name].detach().flatten(1), self.graph.populations[name].size
            totals.append(spikes.sum() / (size * seconds) if valid is None else (spikes.mean(1) / seconds).sum())
        summed = torch.stack([loss.detach() * share.samples, *totals, loss.new_full((), share.samples)])
        return Score(loss, summed if share.samples else torch.zeros_like(summed), choices[0] if choices else None)

    def _penalty(
        self, penalty: Regularizer, model: Model, run: Run, share: Share, seconds: float | Tensor, valid: Tensor | None
    ) -> Tensor:
        activity = Activity(
            counts=[run.counts[self.graph.signals[signal].owner].flatten(1) for signal in penalty.signals],
            seconds=self.recipe.presentation_ms / 1000 if self.recipe.presentation_ms else seconds,
            recordings=[run.recordings[signal] for signal in penalty.recorded],
            parameters=[model.parameter(name) for name in penalty.parameters],
            mask=valid,
            batch_mean=share.batch_mean,
        )
        value = penalty.penalty(activity)
        if not isinstance(value, Tensor) or value.dim():
            got = getattr(value, "shape", value)
            raise SnnError(f"{type(penalty).__name__}.penalty must return one number, as a tensor; got {got}")
        return penalty.strength * value
