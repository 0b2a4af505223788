"""`snn.profile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.model import Model
from snn.model.buffers import buffers_kept
from snn.profiling.batches import batches, steps_and_batch
from snn.profiling.graphs import GraphCounter
from snn.profiling.operations import Counts
from snn.profiling.report import ACCUMULATE_PJ, MULTIPLY_ACCUMULATE_PJ, PopulationProfile, Profile, ProjectionProfile
from snn.profiling.stacks import StackCounter
from snn.settings import checked_seed, derive_seed, flag
from snn.units import scalar


def profile(
    model: nn.Module,
    inputs_or_loader: Any = None,
    *,
    mask: Tensor | None = None,
    batch_first: bool = False,
    steps: int | None = None,
    batch: int | None = None,
    seed: int = 0,
    accumulate_pj: float = ACCUMULATE_PJ,
    multiply_accumulate_pj: float = MULTIPLY_ACCUMULATE_PJ,
) -> Profile:
    """Runs a network in evaluation mode, and counts its synaptic operations, sparsity, footprint and energy.

    The network's mode, its buffers and PyTorch's generators are left as they were.

    Args:
        model: A `Model`, or any module that takes (time, batch, ...), such as a stack of `snn.nn` layers.
        inputs_or_loader: One batch, as a tensor or a mapping by name, or an iterable of batches or `(batch, targets)`.
        mask: For one batch, the (time, batch) steps that count. By default, those that any mask input keeps, or all.
        batch_first: Whether the tensors that are given have the batch before time.
        steps: The length of the run, for a network without inputs. `batch` is then 1 by default.
        seed: For noise and Poisson backgrounds.
        accumulate_pj: The energy of one accumulate, in picojoules. `multiply_accumulate_pj` is that of the other kind.
    """
    if not isinstance(model, nn.Module):
        raise SnnError(f"profile: expected an snn.Model or another torch.nn.Module, got {type(model).__name__}")
    if not isinstance(model, Model) and (steps, batch) != (None, None):
        raise SnnError("profile: steps= and batch= are for an snn.Model that has no inputs")
    costs = _cost(accumulate_pj, "accumulate_pj"), _cost(multiply_accumulate_pj, "multiply_accumulate_pj")
    seed, batch_first = checked_seed(seed, "profile(seed=)"), flag(batch_first, "profile(batch_first=)")
    samples = rows = 0
    with _evaluating(model, seed):
        counter = GraphCounter(model) if isinstance(model, Model) else StackCounter(model)
        for inputs, valid in batches(model, inputs_or_loader, mask, batch_first):
            if isinstance(counter, GraphCounter):
                # As in `simulate`, noise is drawn by place in a batch, so each later batch needs a seed of its own.
                own_seed = derive_seed(seed, samples) if samples else seed
                samples += counter.add(inputs, valid, steps=steps, batch=batch, seed=own_seed)
                rows = counter.rows
            else:
                length, size = steps_and_batch(inputs)
                counter.add(inputs, valid)
                samples, rows = samples + size, rows + (length * size if valid is None else int(valid.sum()))
        if not samples:
            raise SnnError("profile: the loader gave no batch")
        counts, populations = counter.projections(), counter.populations()
        footprint = counter.parameter_bytes() + sum(part.index_bytes for part in counts.values())
    return Profile(
        {name: _for_one_sample(part, samples, *costs) for name, part in counts.items()},
        {name: PopulationProfile(x.nonzero / samples, x.values / samples) for name, x in populations.items()},
        samples,
        rows / samples,
        footprint,
        *costs,
        counter.not_counted() if isinstance(counter, StackCounter) else (),
    )


def _cost(value: Any, name: str) -> float:
    if (cost := scalar(value, "1", f"profile({name}=)")) < 0:
        raise SnnError(f"profile({name}=): expected a non-negative number of picojoules, got {value!r}")
    return cost


@contextmanager
def _evaluating(model: nn.Module, seed: int) -> Iterator[None]:
    """Evaluation mode, without gradients. Buffers are put back, since a quantiser's observers learn even then."""
    modes = [(part, part.training) for part in model.modules()]
    devices = {x.device for x in (*model.parameters(), *model.buffers()) if x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(list(devices)), buffers_kept(model):
        torch.default_generator.manual_seed(derive_seed(seed, "profile"))
        try:
            model.eval()
            yield
        finally:
            for part, training in modes:
                part.training = training


def _for_one_sample(counts: Counts, samples: int, accumulate_pj: float, multiply_pj: float) -> ProjectionProfile:
    operations = counts.operations / samples
    return ProjectionProfile(
        accumulates=operations if counts.only_spikes else 0.0,
        multiply_accumulates=0.0 if counts.only_spikes else operations,
        dense_operations=counts.dense_operations / samples,
        activation_sparsity=counts.activation_sparsity,
        connections=counts.connections,
        possible_connections=counts.possible_connections,
        footprint_bytes=counts.parameter_bytes + counts.index_bytes,
        energy_pj=operations * (accumulate_pj if counts.only_spikes else multiply_pj),
    )
