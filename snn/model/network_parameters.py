"""The half of a `Model` that holds its parameters: reading, loading and bounding them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.graph import Connections
from snn.graph.learned_delays import LEARNING_RATE_STEPS
from snn.model import delays, reparametrized
from snn.model.constraints import bounded, clamp_
from snn.model.draw_marks import graph_draws, mark_state_dicts
from snn.model.evaluation import effective
from snn.model.parameters import attribute, checked_weights, draw
from snn.units import Quantity, scalar


class NetworkParameters(nn.Module):
    """A bundle's weights, learnable constants, biases and learned delays, drawn from `seed`."""

    def __init__(self, bundle: Bundle, seed: int) -> None:
        super().__init__()
        self.bundle, self.seed = bundle, seed
        self._keys = {name: attribute(name) for name in bundle.graph.parameters}
        self.register_buffer("_like", torch.zeros(()), persistent=False)  # follows .to(), with or without parameters
        for name, parameter in bundle.graph.parameters.items():
            self.register_parameter(self._keys[name], nn.Parameter(draw(parameter, seed), parameter.trainable))
        mark_state_dicts(self)

    @cached_property
    def _draws(self) -> dict[str, str]:
        return graph_draws(self.bundle.graph)

    def parameter(self, parameter_id: str) -> nn.Parameter:
        """A weight, a bias, delays in ms, or a learnable constant: a positive one as its logarithm."""
        parameter_id = getattr(parameter_id, "id", parameter_id)
        if parameter_id not in self._keys:
            raise SnnError(f"expected one of the parameters {list(self._keys)}, got {parameter_id!r}")
        return reparametrized.read(self, self._keys[parameter_id])  # type: ignore[return-value]

    def parameter_groups(self, delay_lr: Quantity | None = None) -> list[dict[str, Any]]:
        """The trainable parameters for a `torch.optim` optimiser, in place of `parameters()`.

        Only weights are subject to its weight decay. Learned delays get the rate `delay_lr`, by default a tenth of a
        step, which suits Adam and its like.
        """
        graph = self.bundle.graph
        rate = LEARNING_RATE_STEPS * graph.dt_ms if delay_lr is None else scalar(delay_lr, "ms", "delay_lr")
        if rate < 0:
            raise SnnError(f"delay_lr: expected a non-negative time, got {delay_lr!r}")
        groups: list[dict[str, Any]] = [{}, {"weight_decay": 0.0}, {"weight_decay": 0.0, "lr": rate}]
        weights, constants, learned_delays = groups
        seen = set()  # two parameters may share a parametrisation
        for name, declared in graph.parameters.items():
            group = learned_delays if name in graph.learned_delays else constants if declared.is_constant else weights
            for stored in self.stored_parameters(name).values():
                if stored.requires_grad and stored not in seen:
                    seen.add(stored)
                    group.setdefault("params", []).append(stored)
        return [group for group in groups if "params" in group]

    @torch.enable_grad()
    def stored_parameters(self, parameter_id: str) -> dict[str, nn.Parameter]:
        """What an optimiser must update to change one of the graph's parameters.

        That is the parameter itself, under its id. For one that is pruned or parametrised, it is the trainable tensors
        that it is computed from, under their keys in the `state_dict`.
        """
        value: Tensor = self.parameter(parameter_id)
        if isinstance(value, nn.Parameter):
            return {parameter_id: value}
        if not value.requires_grad:
            return {}
        trainable = {key: stored for key, stored in self.named_parameters() if stored.requires_grad}
        gradients = torch.autograd.grad(value.sum(), list(trainable.values()), allow_unused=True)
        return {key: trainable[key] for key, gradient in zip(trainable, gradients, strict=True) if gradient is not None}

    def connections(self, projection_id: str) -> Connections:
        """A projection's sources, targets and present delays, in the order of its weight."""
        graph = self.bundle.graph
        if name := graph.projection_from_cells(projection_id).learned_delay:
            steps = delays.in_steps(self._bounded(name).detach().cpu().double(), graph.dt_ms)
            return graph.connections(projection_id, steps.numpy() * graph.dt_ms)
        return graph.connections(projection_id)

    def source_delays(self, projection_id: str) -> Tensor:
        """The delay of each source of a projection, in whole steps, for a format or a chip that has only those.

        It is refused if the connections of one source differ, or if learned delays have not been rounded.
        """
        graph = self.bundle.graph
        projection = graph.projection_from_cells(projection_id)
        steps = torch.full((graph.signals[str(projection.source)].width,), projection.delay_steps, device="cpu")
        if projection.delays or projection.learned_delay:
            delays.fill_by_source(steps, self.connections(projection.id), graph.dt_ms, projection.id)
        return steps

    @torch.no_grad()
    def round_delays_(self) -> None:
        """Moves each learned delay to the nearest whole step within its bounds. They then act as fixed delays do."""
        graph = self.bundle.graph
        self._write({name: delays.rounded(graph, name, self._bounded(name)) for name in graph.learned_delays})

    def constant(self, name: str) -> Tensor:
        """A neuron's or synapse's constant, such as "h.tau_mem", in its declared unit."""
        graph = self.bundle.graph
        if name in graph.parameters and graph.parameters[name].is_constant:
            return effective(graph.parameters[name], self._bounded(name), self._working().dtype)
        owner, _, keyword = name.rpartition(".")
        models: dict[str, Any] = {p.id: p.neuron for p in graph.populations.values()}
        if k := graph.projections.get(owner):
            models[owner] = next(
                (x for x in (k.synapse, k.plasticity, k.short_term) if x and keyword in x.rules), k.synapse
            )
        if owner not in models or keyword not in models[owner].rules:
            raise SnnError(f"there is no constant {name!r}; expected '<population or projection>.<keyword>'")
        return torch.tensor(models[owner].value(keyword)).to(self._working())

    def weights(self) -> dict[str, Tensor]:
        """A detached copy of every parameter, by id, as a call would use it: within its bounds."""
        return {name: self._bounded(name).detach().clone() for name in self._keys}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Sets every parameter from what `weights()` returned. On an error, none is changed."""
        self._write(checked_weights(self.bundle.graph, weights))

    def _write(self, values: Mapping[str, Tensor]) -> None:
        computed = not all(isinstance(self.parameter(name), nn.Parameter) for name in values)
        before = [(stored, stored.clone()) for stored in self.parameters()] if computed else []
        for name, value in values.items():
            if not reparametrized.write(self, self._keys[name], value):
                for stored, old in before:
                    stored.copy_(old)
                raise SnnError(
                    f"parameter {name!r}: its parametrisation cannot give these values; if it lacks a right_inverse, "
                    "add one, or load the weights before you register it"
                )

    def constrain_(self) -> None:
        """Clamps the stored parameters, as every step of a `torch.optim` optimiser does, for a loop without one."""
        for name, parameter in self.bundle.graph.parameters.items():
            if isinstance(stored := self._unpruned(name)[0], nn.Parameter):
                clamp_(parameter, stored)

    def _unpruned(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A parameter before any mask of `prune`, and that mask."""
        key = self._keys[name]
        mask = reparametrized.pruning_mask(self, key)
        return reparametrized.read(self, key if mask is None else f"{key}_orig"), mask

    def _bounded(self, name: str) -> Tensor:
        """A parameter as a call uses it. Pruning goes last, so that its zeros stay even if zero is out of bounds."""
        value, mask = self._unpruned(name)
        value = bounded(self.bundle.graph.parameters[name], value)
        return value if mask is None else value * mask

    def _working(self) -> Tensor:
        """A tensor with the device and float type of a run. State is never narrower than float32."""
        like: Any = self._like
        return like if like.itemsize >= 4 else like.float()
