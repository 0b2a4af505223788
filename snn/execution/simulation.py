"""`simulate`: check a request, run it without gradients, and refuse a result that is not finite."""

import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from snn import __version__
from snn.errors import SnnError
from snn.execution.feeds import Feed, Windowed, open_feed
from snn.execution.options import Options, intervention_row
from snn.execution.result import ExecutionResult
from snn.execution.sources import load_network, load_state
from snn.execution.spec import ExecutionSpec, resolve_device
from snn.graph import Graph
from snn.inputs.streams import Value, whole_tensor
from snn.model import Model, Run, SpikeTimes, State
from snn.model.arguments import recorded_signals
from snn.model.interventions import SpikeEdit
from snn.model.sizes import RunSize
from snn.model.spike_times import join_batches
from snn.model.weight_samples import sample_steps
from snn.settings import derive_seed
from snn.units import scalar

PROGRESS_DELAY_S = 2.0


def simulate(
    spec: ExecutionSpec, *, runtime_state: State | str | Path | None = None, progress: bool = False
) -> ExecutionResult:
    """Run a bundle on its inputs. Everything is checked before the first step.

    `spec.options` may hold `batch_size` (for a snapshot), `inference_interventions` (rows with a `kind`),
    `inference_overrides` (with `projection_scales`) and, for a graph without inputs, `duration_ms` and `batch_size`.

    Args:
        runtime_state: Where to continue from, in place of `spec.runtime_state`.
        progress: Show a bar on standard error once the run has taken two seconds.
    """
    if not isinstance(spec, ExecutionSpec):
        raise SnnError(f"simulate: expected an snn.ExecutionSpec, got {type(spec).__name__}")
    bundle, weights, sources, _ = load_network(spec.bundle, spec.checkpoint)
    state, sources["runtime_state"] = load_state(spec.runtime_state if runtime_state is None else runtime_state)
    graph, device = bundle.graph, resolve_device(spec.device, spec.backend)
    options = Options.of(spec, graph)
    first_step = 0 if state is None else state.completed_steps
    feed = open_feed(spec, graph, options, first_step)
    recording = spec.recording if isinstance(spec.recording, str) else [getattr(s, "id", s) for s in spec.recording]
    recorded = recorded_signals(graph, recording)
    RunSize(graph, recorded).check(feed.steps, feed.samples)
    sampling = _weight_sampling(graph, options, first_step, feed)
    _check_batch(state, feed.samples)
    given = feed.given if state is None or "path" in sources["runtime_state"] else feed.given.with_state(state)
    model = Model.short_lived(bundle, feed.protocol["seeds"]["execution"], spec.backend).to(device)
    if weights is not None:
        model.load_weights(weights)
    del weights  # the model has its own copy, and they may take gigabytes
    request = {
        **sources,
        "interventions": [intervention_row(change) for change in options.interventions],
        "recording": recording,
        **({"spike_times": list(options.spike_times)} if options.spike_times else {}),
        **sampling,
    }

    started = time.perf_counter()
    with torch.no_grad():
        state = None if state is None else state.to(device)
        run = _run_batches(model, feed, state, recorded, options, device, progress)
    seconds = feed.protocol["timing"]["duration_ms"] / 1000
    metrics = {
        "backend": model.backend,
        "device": str(device),
        "rates_hz": {name: count.mean().item() / seconds for name, count in run.counts.items()},
        "wall_seconds": time.perf_counter() - started,
        "versions": {"snnfuse": __version__, "torch": str(torch.__version__)},
        "simulation": request,
        "execution_protocol": feed.protocol,
    }
    return ExecutionResult(run.outputs, run.recordings, run.state, metrics, model, run.spike_times, run.weights, given)


def _weight_sampling(graph: Graph, options: Options, first_step: int, feed: Feed) -> dict[str, float]:
    """Check `weights_every` for all the samples together, and return its entry in the run's record."""
    if options.weights_every is None:
        return {}
    after = sample_steps(graph, options.weights_every, first_step, feed.steps, feed.samples)
    interval_ms = scalar(options.weights_every, "ms", "weights_every")
    if not after:
        raise SnnError(
            f"weights_every: a run of {feed.steps * graph.dt_ms:g} ms ends before the weights are first sampled; "
            f"choose an interval shorter than {interval_ms:g} ms"
        )
    return {"weights_every_ms": interval_ms}


def _check_batch(state: State | None, samples: int) -> None:
    for value in state.values() if state is not None else ():
        if value.shape[:1] != (samples,):
            raise SnnError(f"the runtime state has shape {tuple(value.shape)}, but the batch size is {samples}")


def _run_batches(
    model: Model,
    feed: Feed,
    state: State | None,
    recorded: Mapping[str, str],
    options: Options,
    device: torch.device,
    progress: bool,
) -> Run:
    graph, whole = model.bundle.graph, None
    spiking = [name for name, population in graph.populations.items() if population.spiking]
    events: dict[str, list[SpikeTimes]] = {name: [] for name in options.spike_times}
    bar = tqdm(
        total=feed.steps * feed.samples,
        desc="simulating",
        unit=" sample-steps",
        unit_scale=True,
        disable=not progress,
        delay=PROGRESS_DELAY_S,
        mininterval=0.2 if progress and sys.stderr.isatty() else 2.0,
    )
    with bar:
        for samples in feed.batches():

            def reached(step: int, samples: range = samples) -> None:
                bar.update(max(0, samples.start * feed.steps + step * len(samples) - bar.n))

            def reseeded(seed: Any, samples: range = samples) -> int:
                """Noise is drawn by place in a batch, so each later batch needs seeds of its own."""
                return derive_seed(seed, samples.start) if samples.start else seed

            inputs, valid = feed.inputs(samples)
            masks, valid = feed.protocol["masks"], None if valid is None else whole_tensor(valid, device)
            run = model(
                {k: whole_tensor(x, device) if k in masks else _in_windows(x) for k, x in inputs.items()},
                None if state is None else _state_of(state, slice(samples.start, samples.stop)),
                record=list(recorded),
                count=spiking,
                count_mask=valid,
                spike_times=options.spike_times,
                weights_every=options.weights_every,
                progress=reached if progress else None,
                seed=reseeded(model.seed),
                interventions=[
                    replace(c, seed=reseeded(c.seed)) if isinstance(c, SpikeEdit) else c for c in options.interventions
                ],
                steps=feed.steps,
                batch=len(samples),
            )
            _check_finite(run, samples, feed.steps)
            if valid is not None:
                # Each sample counts for the whole duration, at the rate of its valid steps.
                for count in run.counts.values():
                    count *= feed.steps / valid.sum(0).clamp(min=1).view(-1, *[1] * (count.dim() - 1))
            reached(feed.steps)
            if len(samples) == feed.samples:
                return run
            whole = whole or Run({}, {}, replace(run.state, variables={}, history={}), {})
            _collect(whole, run, graph, recorded, samples, feed.samples)
            for name, parts in events.items():
                parts.append(run.spike_times[name])
    assert whole is not None, "a feed has at least one sample"
    return replace(whole, spike_times={name: join_batches(parts) for name, parts in events.items()})


def _in_windows(x: Value) -> Any:
    return Windowed(x) if isinstance(x, Tensor) else x


def _state_of(state: State, samples: slice) -> State:
    variables = {name: value[samples] for name, value in state.items()}
    history = {name: value[:, samples] for name, value in state.history.items()}
    return replace(state, variables=variables, history=history)


def _collect(whole: Run, run: Run, graph: Graph, recorded: Mapping[str, str], samples: range, total: int) -> None:
    """Copy a batch's results to their place among all the samples."""

    def place(into: Mapping[str, Tensor], part: Mapping[str, Tensor], sequences: list[str]) -> None:
        assert isinstance(into, dict)
        for name, value in part.items():
            axis = int(name in sequences)
            if name not in into:
                into[name] = value.new_empty(*value.shape[:axis], total, *value.shape[axis + 1 :])
            into[name].narrow(axis, samples.start, len(samples)).copy_(value)

    place(whole.outputs, run.outputs, [name for name, signal in graph.outputs.items() if signal.is_sequence])
    place(whole.recordings, run.recordings, [name for name, key in recorded.items() if graph.signals[key].is_sequence])
    place(whole.counts, run.counts, [])
    place(whole.state.variables, run.state, [])
    place(whole.state.history, run.state.history, list(run.state.history))
    for name, part in run.weights.items():
        if name not in whole.weights:
            times, _, *shape = part.values.shape
            whole.weights[name] = replace(part, values=part.values.new_empty(times, total, *shape))
        whole.weights[name].values[:, samples.start : samples.stop] = part.values


def _check_finite(run: Run, samples: range, steps: int) -> None:
    """The state comes first, since it shows in which population a NaN arose."""
    for kind, tensors in (("state", run.state), ("output", run.outputs), ("recording", run.recordings)):
        for name, value in tensors.items():
            if value.numel() and not torch.stack(value.aminmax()).isfinite().all():
                raise SnnError(
                    f"the simulation diverged: {kind} {name!r} is not finite after {steps:,} steps, among samples "
                    f"{samples.start} to {samples.stop - 1}; try a smaller dt, or smaller weights or inputs"
                )
