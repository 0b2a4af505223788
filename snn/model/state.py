"""Where a run stopped, and its file format."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from snn.dynamics.probe import probe
from snn.dynamics.rule_probe import probe_rule
from snn.errors import SnnError
from snn.graph.codec import digest, encode
from snn.graph.graph import Graph
from snn.graph.slices import label
from snn.storage import check_format, read_arrays, write_arrays

FORMAT = 2
"""Version 2 added the noise seed."""


@dataclass(frozen=True, eq=False)
class State(Mapping[str, Tensor]):
    """All that a run needs in order to continue. It stays attached to the autograd graph.

    It is a mapping of its `variables`. The only weights among them are those of plastic projections.
    """

    variables: Mapping[str, Tensor]
    """(batch, *cells) by name, such as "h.voltage" or "x_h.current"."""
    history: Mapping[str, Tensor]
    """(delay, batch, *cells), oldest first, by the id of each signal that a delayed projection reads."""
    completed_steps: int
    signature: str
    """Identifies the dynamics and wiring that the state belongs to."""

    noise_seed: int | None = None
    """The stream of random numbers that the run drew from, if it drew any."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a mapping would compare tensors, which has no single answer

    def __getitem__(self, variable: str) -> Tensor:
        return self.variables[variable]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def detach(self) -> "State":
        """The same state, through which no gradient passes."""
        return self._map(Tensor.detach)

    def to(self, device: torch.device | str) -> "State":
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, function: Callable[[Tensor], Tensor]) -> "State":
        variables, history = ({name: function(x) for name, x in part.items()} for part in (self, self.history))
        return replace(self, variables=variables, history=history)


def signature(graph: Graph) -> str:
    """A digest of what gives a state its meaning: dt, models, sizes, wiring and delays. Constants may differ.

    Saved states hold this digest. Append to an entry only for networks that use a new feature, so that theirs stays.
    """
    cells = {p.id: [p.shape or p.size, p.neuron.kind, probe(p.neuron).states] for p in graph.populations.values()}
    wiring: dict[str, list[object]] = {}
    for k in graph.projections.values():
        width = graph.signals[k.source].width if k.source else None
        wiring[k.id] = [k.source, width, k.target, k.port, k.synapse.kind, k.delay_steps, k.enabled]
        if k.delays:  # with the connections, since they say which delay is whose
            wiring[k.id] += [encode(k.delays)[0], encode(graph.connectivity(k.weight).parameter_entries())[0]]
        if k.learned_delay:  # their values may differ, as weights may
            wiring[k.id] += ["learned", graph.delay_limits(k)[1]]
        if k.is_sliced:
            wiring[k.id] += [label(k.source_cells), label(k.cells)]
        if k.dropout and graph.delay_limits(k)[1]:  # it has a history of its own
            wiring[k.id] += ["dropout"]
        if k.plasticity:  # with the connections, since they say which weight is whose
            joined = graph.connectivity(k.weight).parameter_entries()
            slices = {"sources": k.source_cells, "targets": k.cells}
            wiring[k.id] += [probe_rule(k.plasticity).traces, encode(joined | slices)[0]]
        if k.short_term:
            wiring[k.id] += [k.short_term.states]
    return digest([graph.dt_ms, cells, wiring])


def save_runtime_state(path: str | os.PathLike[str], state: State) -> None:
    """Writes a state as one NPZ file, atomically."""
    if not isinstance(state, State):
        raise SnnError(f"save_runtime_state(path, state): expected a run's .state, got {type(state).__name__}")
    parts = {"values": state.variables, "history": state.history}
    tensors = {f"{part}:{name}": x for part, named in parts.items() for name, x in named.items()}
    header = {"snnfuse_state_format": FORMAT, "completed_steps": state.completed_steps, "signature": state.signature}
    if state.noise_seed is not None:
        header["noise_seed"] = str(state.noise_seed)  # as text, since a seed may have any number of bits
    write_arrays(path, header | {key: x.detach().cpu().numpy() for key, x in tensors.items()}, compress=True)


def load_runtime_state(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> State:
    """Reads what `save_runtime_state` wrote."""
    arrays = read_arrays(path)
    header = [arrays.pop(key, None) for key in ("snnfuse_state_format", "completed_steps", "signature")]
    version, steps, found = (None if value is None or value.size != 1 else value.item() for value in header)
    if version is None:
        raise SnnError(f"{path} is not a runtime state: it has no format version")
    check_format(f"runtime state {path}", version, FORMAT)
    if not isinstance(steps, int) or steps < 0 or not isinstance(found, str):
        raise SnnError(f"runtime state {path} is altered: its step count or signature is missing")
    try:
        seed = int(arrays.pop("noise_seed").item()) if "noise_seed" in arrays else None
    except ValueError:
        raise SnnError(f"runtime state {path} is altered: its noise seed is not a whole number") from None
    parts: dict[str, dict[str, Tensor]] = {"values": {}, "history": {}}
    for key, array in arrays.items():
        part, _, name = key.partition(":")
        if part not in parts or array.dtype.kind != "f" or not np.isfinite(array).all():
            raise SnnError(f"runtime state {path}: {key!r} is not a state variable of finite floats")
        parts[part][name] = torch.tensor(array, device=device)
    return State(parts["values"], parts["history"], steps, found, seed)
