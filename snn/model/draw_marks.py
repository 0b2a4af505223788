"""Keeps a `state_dict` from loading into a module whose connections, delays or constants were drawn otherwise.

Those are part of a network's declaration, so a `state_dict` does not hold them, and its weights mean nothing without
them. For each, it gets a mark instead: an entry whose key ends in a digest of the values. The entry's own value is
zero, so the mark survives whatever is done to the tensors, such as averaging them or changing their type.

A masked weight is a whole matrix, which other code may expect to be its projection's only entry. So the mark of a
mask goes in the metadata that PyTorch saves with a `state_dict`.
"""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from snn.dynamics import Neuron, Synapse
from snn.errors import SnnError
from snn.graph.connectivity import Masked
from snn.graph.graph import Graph
from snn.graph.sparse import Sparse
from snn.graph.weights import Initializer
from snn.model.parameters import attribute

_MARK = "@drawn="
_MASK = "mask"


def is_mark(key: str) -> bool:
    """Whether this key of a `state_dict` is a mark. One from version 0.1 has none, and loads unchecked."""
    return _MARK in key.rpartition(".")[2]


def mark_state_dicts(module: nn.Module) -> None:
    """Has a module write and check marks. Its `_draws` must give a digest for each thing that was drawn, by name."""
    module.register_state_dict_post_hook(_add_marks)
    module.register_load_state_dict_pre_hook(_check_marks)


def _add_marks(module: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for name, digest in module._draws.items():
        if name.rpartition(".")[2] == _MASK:
            metadata.setdefault("masks", {})[attribute(name)] = digest
        else:
            state_dict[f"{prefix}{attribute(name)}{_MARK}{digest}"] = torch.zeros((), device=module._like.device)


def _check_marks(module: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    keys = [key for key in state_dict if key.startswith(prefix) and is_mark(key) and "." not in key[len(prefix) :]]
    marks = dict(key.removeprefix(prefix).rsplit(_MARK, 1) for key in keys) | metadata.get("masks", {})
    for name, digest in module._draws.items() if marks else ():
        if marks.get(attribute(name), digest) != digest:
            raise SnnError(
                f"{type(module).__name__}: the state_dict was saved with other values of {prefix + name!r}, which it "
                "does not hold; declare the network with the same seed= and connectivity as then. To load its weights "
                "all the same, pass {k: v for k, v in state_dict.items() if '@drawn' not in k}"
            )
    for key in keys:  # PyTorch hands each module a copy, so the caller's dictionary keeps them
        del state_dict[key]


def graph_draws(graph: Graph) -> dict[str, str]:
    """A digest of each of a graph's sparse or masked connections, drawn delays and drawn constants, by name."""
    draws: dict[str, str] = {}
    for name, population in graph.populations.items():
        draws |= constant_draws(population.neuron, f"{name}.")
    for name, projection in graph.projections.items():
        draws |= constant_draws(projection.synapse, f"{name}.") | projection_draws(graph, name, f"{name}.")
    return draws


def constant_draws(model: Neuron | Synapse, prefix: str, *settings: object) -> dict[str, str]:
    """For the drawn constants that are not learned. `settings` is what else decides their values, as plain data."""
    fixed = (name for name in model.drawn if name not in model.learnable)
    return {prefix + name: _digest_of_data([asdict(getattr(model, name)), *settings]) for name in fixed}


def projection_draws(graph: Graph, projection_id: str, prefix: str = "") -> dict[str, str]:
    """For the connections and the delays of one projection."""
    draws, projection = {}, graph.projections[projection_id]
    connectivity = graph.connectivity(projection.weight)
    if isinstance(connectivity, Sparse):  # by value, since some rules, such as `Edges`, ignore their seed
        draws[f"{prefix}connections"] = _digest(*(array for array in connectivity.rows() if array is not None))
    elif isinstance(connectivity, Masked) and not _lacks_only_autapses(connectivity.mask):
        draws[prefix + _MASK] = _digest(connectivity.mask)
    for side, cells in ("sources", projection.source_cells), ("targets", projection.cells):
        draws |= {prefix + side: _digest(cells.indices)} if cells else {}  # a user may have drawn them
    if (delays := projection.delays) and isinstance(delays.times, Initializer):
        draws[f"{prefix}delays"] = _digest_of_data([asdict(delays.times.law_in("ms", "a delay")), delays.seed])
    return draws


def _lacks_only_autapses(mask: np.ndarray) -> bool:
    return mask.shape[0] == mask.shape[1] and mask.sum() == mask.size - len(mask) and not mask.diagonal().any()


def _digest(*arrays: np.ndarray) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()[:16]


def _digest_of_data(data: object) -> str:
    """A law and its seed stand for real numbers, whose last bits may differ from one processor to another."""
    return _digest(np.frombuffer(json.dumps(data, sort_keys=True).encode(), np.uint8))
