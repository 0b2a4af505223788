"""What neurons, synapses and surrogates share: checked keywords, a registered name, and a form as plain data."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
import torch
from torch import Tensor

from snn.dynamics.constants import ConstantRule, Drawn, Learnable, plain
from snn.dynamics.keywords import refuse_unknown
from snn.errors import SnnError
from snn.laws import Law
from snn.settings import derive_seed
from snn.units import Quantity, describe, nearest_steps

Values = SimpleNamespace
"""Tensors by attribute: a model's state, or its constants together with `dt` in ms."""

REGISTRY: dict[tuple[str, str], type["Dynamics"]] = {}
"""Every named model, by (role, name)."""


def approach(span: Tensor) -> Tensor:
    """`1 - exp(-span)`: the share of the way to its target that a leaky variable covers in `span` time constants.

    Written as a subtraction, it would cancel to zero in float32 for a very long time constant.
    """
    return -torch.expm1(-span)


def is_built_in(model: type) -> bool:
    """Whether a class of neuron, synapse or surrogate comes with this package."""
    return model.__module__.startswith("snn.dynamics")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Frozen:
    """Makes each subclass a frozen dataclass that takes keywords."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, repr=False)(cls)


class Dynamics(_Frozen):
    """A frozen dataclass of constants. `class Mine(Neuron, name="mine")` registers one, so that bundles can name it."""

    role: ClassVar[str]
    kind: ClassVar[str | None] = None
    """The registered name."""
    unstored_keywords: ClassVar[frozenset[str]] = frozenset()
    """For a model that was read from a file, the keywords that the file lacked. They are at their defaults."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        for f in fields(cls):
            if f.name in ("dt", "kind", "role", "output", "units", "initial", "step", "scale", "area", *dir(Dynamics)):
                raise SnnError(f"{cls.__name__}: the name {f.name!r} is reserved; call that field something else")
        cls.kind = name
        if name is None:
            return
        earlier = REGISTRY.get((cls.role, name), cls)
        # A notebook cell or a script may run twice; only another class is a clash.
        if earlier.__name__ != cls.__name__ or (is_built_in(earlier) and earlier is not cls):
            raise SnnError(f"the {cls.role} name {name!r} is taken by {earlier.__module__}.{earlier.__name__}")
        REGISTRY[cls.role, name] = cls

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        known = [f.name for f in fields(cls)]
        positional = [f.name for f in fields(cls) if not f.kw_only]
        if len(args) > len(positional):
            but = f", but for {' and '.join(positional)}" if positional else ""
            raise SnnError(f"{cls.__name__} takes keywords only{but}: {', '.join(known) or 'it has none'}")
        refuse_unknown(keywords, known, cls.__name__)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for f in fields(self):
            value, what = getattr(self, f.name), f"{type(self).__name__}({f.name}=)"
            if "rule" not in f.metadata:
                if not isinstance(value, str | bool | int | float | None):
                    raise SnnError(f"{what}: an option is text, a flag or a number; declare others with snn.constant")
            elif value is not None or f.default is not None:
                object.__setattr__(self, f.name, f.metadata["rule"].check(value, f.name, what))
        if self.drawn and self.role == "surrogate":
            raise SnnError(f"{type(self).__name__}({self.drawn[0]}=): a surrogate's constants cannot be drawn")

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            return describe(value) if isinstance(value, float | tuple) else repr(value)

        changed = [
            f for f in fields(self) if f.default is MISSING or not f.kw_only or getattr(self, f.name) != f.default
        ]
        changed.sort(key=lambda f: bool(f.kw_only))
        return f"{type(self).__name__}({', '.join(f'{f.name}={shown(getattr(self, f.name))}' for f in changed)})"

    @property
    def rules(self) -> dict[str, ConstantRule]:
        """The constants that have a value."""
        return {
            f.name: f.metadata["rule"]
            for f in fields(self)
            if "rule" in f.metadata and getattr(self, f.name) is not None
        }

    @property
    def learnable(self) -> tuple[str, ...]:
        """The constants that are parameters."""
        return tuple(name for name in self.rules if isinstance(getattr(self, name), Learnable))

    @property
    def drawn(self) -> tuple[str, ...]:
        """The constants whose values, or starting values, are drawn for each cell."""
        return tuple(name for name in self.rules if isinstance(_start(getattr(self, name)), Drawn))

    def drawn_for(self, size: int, seed: int, what: str) -> Self:
        """This model for `size` cells, with each drawn constant tied to its own stream of `seed`."""
        changes: dict[str, Any] = {}
        for name in self.drawn:
            value = getattr(self, name)
            drawn = Drawn(_start(value).law, size, derive_seed(seed, "constant", name))
            changes[name] = replace(value, value=drawn) if isinstance(value, Learnable) else drawn
        try:
            return replace(self, **changes) if changes else self
        except SnnError as error:
            raise SnnError(f"{what}, as drawn: {error}") from None

    def with_numbers(self, numbers: Mapping[str, np.ndarray]) -> Self:
        """This model with other values, or starting values, for some constants. They are in the declared units."""
        changes: Any = {k: self.rules[k].with_numbers(getattr(self, k), x, k) for k, x in numbers.items()}
        return replace(self, **changes) if changes else self

    def value(self, name: str) -> np.ndarray:
        """A constant in its declared unit, as one number or an array. For a learnable one, its starting value."""
        return plain(getattr(self, name))

    def typical(self, name: str, otherwise: float) -> float:
        """The mean of a constant, if the model has it."""
        return float(self.value(name).mean()) if name in self.rules else otherwise

    def always(self, name: str, number: float) -> bool:
        """Whether a constant is fixed at `number` in every cell, so that `step` can leave a term out."""
        return not isinstance(getattr(self, name), Learnable) and bool((self.value(name) == number).all())

    def tensors(self, dt_ms: float) -> dict[str, Tensor]:
        """Every constant as `step` sees it, in float64."""
        return {
            name: torch.tensor(nearest_steps(self.value(name), dt_ms) if rule.steps else self.value(name))
            for name, rule in self.rules.items()
        }

    def to_json(self) -> dict[str, Any]:
        """The registered name and every keyword, as plain data."""
        if self.kind is None:
            name = type(self).__name__
            raise SnnError(f'{name} has no registered name; declare it as `class {name}(..., name="{name.lower()}")`')
        return {"kind": self.kind, "values": {f.name: _to_json(getattr(self, f.name)) for f in fields(self)}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """The model that `to_json` described. Its class must be registered already: nothing is imported."""
        model: Any = REGISTRY.get((cls.role, data["kind"]))
        if model is None:
            raise SnnError(
                f"the {cls.role} {data['kind']!r} is not registered; import the module that defines it first "
                "(on the command line, --import MODULE)"
            )
        loaded = model(**{name: _from_json(value) for name, value in data["values"].items()})
        unstored = frozenset(f.name for f in fields(model) if f.name not in data["values"])
        object.__setattr__(loaded, "unstored_keywords", unstored)
        return loaded


def _start(value: Any) -> Any:
    return value.value if isinstance(value, Learnable) else value


def _to_json(value: Any) -> Any:
    if isinstance(value, Drawn):
        return {"drawn": asdict(value.law), "size": value.size, "seed": value.seed}
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, Learnable):
        return {"learnable": [_to_json(part) for part in (value.value, value.low, value.high)]}
    if isinstance(value, Quantity):
        return {"value": _to_json(value.value), "unit": value.unit}
    return list(value) if isinstance(value, tuple) else value


def _from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "drawn" in data:
        return Drawn(Law(**data["drawn"]), data["size"], data["seed"])
    return Learnable(*map(_from_json, data["learnable"])) if "learnable" in data else Quantity(**data)
