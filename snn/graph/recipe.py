"""`TrainSpec`: what to optimise and how. It is compiled into a bundle and checked against the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph.recipe_terms import (
    AdamW,
    CosineSchedule,
    CrossEntropy,
    MeanSquaredError,
    Objective,
    ParameterGroup,
    PoissonLikelihood,
    SpikeBudgetPenalty,
    StepSchedule,
    StopGradient,
    Term,
    UpperRatePenalty,
    check_count,
    check_number,
)
from snn.units import Quantity, ms, scalar

if TYPE_CHECKING:
    from snn.graph import Graph

__all__ = [
    "AdamW",
    "CosineSchedule",
    "CrossEntropy",
    "MeanSquaredError",
    "ParameterGroup",
    "PoissonLikelihood",
    "SpikeBudgetPenalty",
    "StepSchedule",
    "StopGradient",
    "TrainSpec",
    "UpperRatePenalty",
]

FORMAT = 1
_OBJECTIVES = {"cross_entropy": CrossEntropy, "poisson": PoissonLikelihood, "mean_squared_error": MeanSquaredError}
_SCHEDULES = {"cosine": CosineSchedule, "step": StepSchedule}


@dataclass(frozen=True)
class TrainSpec(Term):
    """A training recipe. The loss is the weighted sum of the objectives plus the regularizers.

    Args:
        parameter_groups: Each parameter belongs to exactly one. With none, all train at the optimizer's `lr`.
        gradient_clip: The largest joint L2 norm of the gradients.
        surrogate: The derivative of a spike. Defaults to the model's.
        presentation_duration: What spike budgets divide counts by. Defaults to the length of the run.
    """

    objectives: Sequence[Objective]
    parameter_groups: Sequence[ParameterGroup] = ()
    optimizer: AdamW = field(default_factory=AdamW)
    regularizers: Sequence[SpikeBudgetPenalty] = ()
    stop_gradients: Sequence[StopGradient] = ()
    epochs: int = 1
    gradient_clip: float | None = None
    surrogate: Surrogate | None = None
    presentation_duration: Quantity | None = None
    schedule: CosineSchedule | StepSchedule | None = None

    def __post_init__(self) -> None:
        lists: dict[str, tuple[type, ...]] = {
            "objectives": tuple(_OBJECTIVES.values()),
            "parameter_groups": (ParameterGroup,),
            "regularizers": (SpikeBudgetPenalty,),
            "stop_gradients": (StopGradient,),
        }
        for name, kinds in lists.items():
            terms = getattr(self, name)
            if not isinstance(terms, Sequence) or not all(type(term) in kinds for term in terms):
                raise SnnError(f"TrainSpec: {name} must be a list of {_either(kinds)}; got {terms!r}")
            object.__setattr__(self, name, tuple(terms))
        singles: dict[str, tuple[type, ...]] = {
            "optimizer": (AdamW,),
            "surrogate": (Surrogate, type(None)),
            "schedule": (*_SCHEDULES.values(), type(None)),
        }
        for name, kinds in singles.items():
            if not isinstance(getattr(self, name), kinds):
                raise SnnError(f"TrainSpec: {name} must be {_either(kinds)}; got {getattr(self, name)!r}")
        if not self.objectives:
            raise SnnError("TrainSpec: objectives is empty; give at least one, such as CrossEntropy")
        check_count(self, "epochs")
        if self.gradient_clip is not None:
            check_number(self, "gradient_clip", 0, above=True)
        if self.presentation_ms is not None and not self.presentation_ms > 0:
            raise SnnError(f"TrainSpec: presentation_duration must be positive; got {self.presentation_duration}")

    @property
    def presentation_ms(self) -> float | None:
        """`presentation_duration` in milliseconds."""
        if self.presentation_duration is None:
            return None
        return scalar(self.presentation_duration, "ms", "TrainSpec: presentation_duration")

    def resolve(self, graph: "Graph") -> "TrainSpec":
        """This recipe, checked against `graph`, with predictions as output names and defaults filled in."""
        from snn.graph.recipe_checks import resolve

        return resolve(self, graph)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "objectives": [_tagged(objective, _OBJECTIVES) for objective in self.objectives],
            "parameter_groups": [_plain(group) for group in self.parameter_groups],
            "optimizer": _plain(self.optimizer),
            "regularizers": [_plain(penalty) for penalty in self.regularizers],
            "stop_gradients": [stop.signal for stop in self.stop_gradients],
            "epochs": self.epochs,
            "gradient_clip": self.gradient_clip,
            "surrogate": self.surrogate and self.surrogate.to_json(),
            "presentation_ms": self.presentation_ms,
            "schedule": self.schedule and _tagged(self.schedule, _SCHEDULES),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TrainSpec":
        try:
            if data["format"] != FORMAT:
                raise SnnError(f"the training recipe has format {data['format']!r}; this release reads format {FORMAT}")
            return cls(
                objectives=[_untagged(objective, _OBJECTIVES) for objective in data["objectives"]],
                parameter_groups=[ParameterGroup(**group) for group in data["parameter_groups"]],
                optimizer=AdamW(**data["optimizer"]),
                regularizers=[SpikeBudgetPenalty(**penalty) for penalty in data["regularizers"]],
                stop_gradients=[StopGradient(signal) for signal in data["stop_gradients"]],
                epochs=data["epochs"],
                gradient_clip=data["gradient_clip"],
                surrogate=data["surrogate"] and Surrogate.from_json(data["surrogate"]),
                presentation_duration=data["presentation_ms"] and data["presentation_ms"] * ms,
                schedule=data["schedule"] and _untagged(data["schedule"], _SCHEDULES),
            )
        except (KeyError, TypeError) as error:
            raise SnnError(f"the training recipe is damaged: {type(error).__name__}: {error}") from error


def _either(kinds: tuple[type, ...]) -> str:
    return " or ".join("None" if kind is type(None) else kind.__name__ for kind in kinds)


def _plain(term: Any) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(term).items()}


def _tagged(term: Any, kinds: Mapping[str, type]) -> dict[str, Any]:
    return {"kind": next(name for name, kind in kinds.items() if type(term) is kind), **_plain(term)}


def _untagged(data: Mapping[str, Any], kinds: Mapping[str, type]) -> Any:
    return kinds[data["kind"]](**{name: data[name] for name in data if name != "kind"})
