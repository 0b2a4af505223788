"""A request to simulate or to train."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from snn.errors import SnnError
from snn.inputs import (
    DatasetSnapshotBinding,
    DenseArrayBinding,
    EventStreamBinding,
    PoissonInputBinding,
    TargetArrayBinding,
)
from snn.inputs.resolve import BoundInputs, bind_inputs
from snn.kernels.backends import obstacle

if TYPE_CHECKING:
    from snn.graph import Bundle, Graph
    from snn.graph.recipe import TrainSpec
    from snn.model import State
    from snn.model.interventions import Intervention
    from snn.units import Quantity


@dataclass(frozen=True, kw_only=True, eq=False)
class ExecutionSpec:
    """A bundle, its data and the settings of one run.

    Args:
        bundle: A compiled bundle or its folder. Defaults to the one inside `checkpoint`.
        inputs: Dense tensors by input id; short for `input_bindings`.
        dataset_binding: A snapshot. It cannot be combined with any other input.
        protocol: The caller's own metadata, copied into the execution protocol.
        seed: Draws the initial weights and membrane noise. Bindings and interventions carry their own seeds.
        device: "auto" (CUDA if it can run the fused kernels), "cpu", "cuda", "cuda:N" or "mps".
        backend: "auto", "cpu", "triton" or "reference".
        checkpoint: A training checkpoint.
        recording: "none", "observables", "full", or a list of observable names and signal ids.
        spike_times: Populations whose spikes to keep as events, in memory that follows their number.
        weights_every: How often to keep a copy of the plastic weights, such as `100 * snn.ms`.
        runtime_state: The state that an earlier simulation ended in, or its file.
        interventions: `DropSpikes`, `AddPoissonSpikes`, `ScaleProjection` and `FreezeWeights`.
        training: A recipe, in place of the bundle's. This and the next three serve training only.
        options: Further settings, which `snn.simulate` and `snn.training.train` each list.
    """

    bundle: "Bundle | str | Path | None" = None
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    input_bindings: Sequence[DenseArrayBinding] = ()
    event_bindings: Sequence[EventStreamBinding] = ()
    poisson_bindings: Sequence[PoissonInputBinding] = ()
    dataset_binding: DatasetSnapshotBinding | None = None
    protocol: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    device: str | torch.device = "auto"
    backend: str = "auto"
    checkpoint: str | Path | None = None
    recording: str | Sequence[str] = "observables"
    spike_times: str | Sequence[str] = ()
    weights_every: "Quantity | None" = None
    runtime_state: "State | str | Path | None" = None
    interventions: "Sequence[Intervention]" = ()
    training: "TrainSpec | None" = None
    validation_binding: DatasetSnapshotBinding | None = None
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    target_bindings: Sequence[TargetArrayBinding] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, example in (("inputs", "{'x': spikes}"), ("targets", "{'label': labels}")):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise SnnError(f"{name} must map ids to arrays, as in {example}; got {type(value).__name__}")
        for name in ("dataset_binding", "validation_binding"):
            if not isinstance(value := getattr(self, name), DatasetSnapshotBinding | None):
                raise SnnError(f"{name} must be an snn.DatasetSnapshotBinding(path, ...); got {type(value).__name__}")

    def bind_inputs(self, graph: "Graph", first_step: int = 0) -> BoundInputs:
        """The request's arrays, events and Poisson inputs, validated against `graph`."""
        return bind_inputs(
            graph,
            dense_bindings=self.input_bindings,
            event_bindings=self.event_bindings,
            poisson_bindings=self.poisson_bindings,
            inputs=self.inputs,
            seed=self.seed,
            protocol=self.protocol,
            first_step=first_step,
        )

    def check_routes(self) -> None:
        """Refuse a snapshot beside any other input."""
        others = [k for k in ("inputs", "input_bindings", "event_bindings", "poisson_bindings") if getattr(self, k)]
        if self.dataset_binding is not None and others:
            raise SnnError(f"a dataset snapshot cannot be combined with replay or generated inputs, got {others} too")


def resolve_device(device: str | torch.device, backend: str = "auto") -> torch.device:
    """The device that a request runs on. "auto" is CUDA where there is one that the backend can use."""
    if device == "auto":
        if backend == "cpu" or not torch.cuda.is_available():
            return torch.device("cpu")
        if backend == "auto" and (reason := obstacle("triton", torch.device("cuda"), torch.float32)):
            warnings.warn(f"running on the CPU's fused kernels, since the GPU backend {reason}", stacklevel=2)
            return torch.device("cpu")
        return torch.device("cuda")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    kind, _, index = str(device).partition(":")
    if kind not in counts or not (index or "0").isdecimal():
        raise SnnError(f"the device must be auto, cpu, cuda, cuda:N or mps, got {device!r}")
    if int(index or 0) >= counts[kind]:
        raise SnnError(f"device {device!r} is not available: PyTorch sees {counts[kind]} of that kind")
    return torch.device(kind, int(index)) if index else torch.device(kind)
