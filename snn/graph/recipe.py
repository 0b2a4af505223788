"""`TrainSpec`: what to optimise and how. It is compiled into a bundle and checked against the graph."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snn.dynamics import Surrogate
from snn.errors import SnnError
from snn.graph.codec import encode_model, record_type
from snn.graph.graph import Graph
from snn.graph.recipe_checks import check_recipe, default_groups, resolve_objective, with_delay_group
from snn.graph.recipe_losses import (
    Activity,
    CrossEntropy,
    LossTerm,
    MeanSquaredError,
    Objective,
    PoissonLikelihood,
    RateTarget,
    Regularizer,
    SpikeBudgetPenalty,
    UpperRatePenalty,
)
from snn.graph.recipe_schedules import CosineSchedule, DelaySmoothing, OneCycleSchedule, SlopeAnnealing, StepSchedule
from snn.graph.recipe_terms import AdamW, ParameterGroup, StopGradient, Term, check_count, check_number
from snn.units import Quantity, ms, scalar

__all__ = [
    "Activity",
    "AdamW",
    "CosineSchedule",
    "CrossEntropy",
    "DelaySmoothing",
    "MeanSquaredError",
    "Objective",
    "OneCycleSchedule",
    "ParameterGroup",
    "PoissonLikelihood",
    "RateTarget",
    "Regularizer",
    "SlopeAnnealing",
    "SpikeBudgetPenalty",
    "StepSchedule",
    "StopGradient",
    "TrainSpec",
    "UpperRatePenalty",
]

FORMAT = 1
_OBJECTIVES = (CrossEntropy, PoissonLikelihood, MeanSquaredError)
_REGULARIZERS = (SpikeBudgetPenalty, RateTarget)
_SCHEDULES = (CosineSchedule, OneCycleSchedule, StepSchedule)
_ANNEALINGS: dict[str, type[Term]] = {"delay_smoothing": DelaySmoothing, "slope_annealing": SlopeAnnealing}
_CUSTOM = "custom"  # the kind of a user's own objective or regularizer


@dataclass(frozen=True)
class TrainSpec(Term, stored_as="recipe", keys={"presentation_duration": "presentation_ms"}):
    """A training recipe. The loss is the weighted sum of the objectives plus the regularizers.

    Args:
        parameter_groups: Each parameter belongs to exactly one. With none, all train at the optimizer's `lr`.
            Learned delays that are in none form a group of their own, at a tenth of a step.
        gradient_clip: The largest joint L2 norm of the gradients.
        surrogate: The derivative of a spike. Defaults to the model's.
        presentation_duration: What spike budgets divide counts by. Defaults to the length of the run.
        delay_smoothing: Lets learned delays feel spikes that are further than a step away, early in training.
        slope_annealing: Sharpens or widens the surrogate as training goes on.
    """

    objectives: Sequence[Objective]
    parameter_groups: Sequence[ParameterGroup] = ()
    optimizer: AdamW = field(default_factory=AdamW)
    regularizers: Sequence[Regularizer] = ()
    stop_gradients: Sequence[StopGradient] = ()
    epochs: int = 1
    gradient_clip: float | None = None
    surrogate: Surrogate | None = None
    presentation_duration: Quantity | None = None
    schedule: CosineSchedule | OneCycleSchedule | StepSchedule | None = None
    delay_smoothing: DelaySmoothing | None = None
    slope_annealing: SlopeAnnealing | None = None

    def __post_init__(self) -> None:
        lists: dict[str, tuple[type, ...]] = {
            "objectives": (*_OBJECTIVES, Objective),
            "parameter_groups": (ParameterGroup,),
            "regularizers": (*_REGULARIZERS, Regularizer),
            "stop_gradients": (StopGradient,),
        }
        for name, kinds in lists.items():
            terms = getattr(self, name)
            if not isinstance(terms, Sequence) or not all(isinstance(term, kinds) for term in terms):
                raise SnnError(f"TrainSpec: {name} must be a list of {_either(kinds)}; got {terms!r}")
            object.__setattr__(self, name, tuple(terms))
        singles: dict[str, tuple[type, ...]] = {
            "optimizer": (AdamW,),
            "surrogate": (Surrogate, type(None)),
            "schedule": (*_SCHEDULES, type(None)),
            **{name: (kind, type(None)) for name, kind in _ANNEALINGS.items()},
        }
        for name, kinds in singles.items():
            if not isinstance(getattr(self, name), kinds):
                raise SnnError(f"TrainSpec: {name} must be {_either(kinds)}; got {getattr(self, name)!r}")
        if not self.objectives:
            raise SnnError("TrainSpec: objectives is empty; give at least one, such as CrossEntropy")
        for term in (*self.objectives, *self.regularizers):
            _tagged(term)  # It refuses a class that has no name to be stored under.
        if self.slope_annealing and self.surrogate and "slope" not in self.surrogate.rules:
            raise SnnError(f"TrainSpec: slope_annealing needs a surrogate with a slope; got {self.surrogate!r}")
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

    def resolve(self, graph: Graph) -> "TrainSpec":
        """This recipe, checked against `graph`, with predictions as output names and defaults filled in."""
        objectives = [resolve_objective(objective, graph) for objective in self.objectives]
        groups = with_delay_group(self.parameter_groups or default_groups(graph, self.optimizer.lr), graph)
        resolved = replace(self, objectives=objectives, parameter_groups=groups)
        check_recipe(resolved, graph)
        if self.delay_smoothing and not graph.learned_delays:
            raise SnnError(f"TrainSpec: delay_smoothing needs a learnable delay, and network {graph.name!r} has none")
        duration = self.presentation_ms
        if duration and abs(duration / graph.dt_ms - round(duration / graph.dt_ms)) > 1e-6:
            raise SnnError(f"TrainSpec: presentation_duration {duration:g} ms is not whole steps of {graph.dt_ms:g} ms")
        return resolved

    def to_json(self, *, fresh: bool = False) -> dict[str, Any]:
        """The recipe as training.json holds it. `fresh` is as in `codec.encode_model`."""
        return {
            "format": FORMAT,
            **_plain(self),  # the fields that are plain data; the entries below replace the others
            "objectives": [_tagged(objective) for objective in self.objectives],
            "parameter_groups": [_plain(group) for group in self.parameter_groups],
            "optimizer": _plain(self.optimizer),
            "regularizers": [
                _plain(term) if type(term) is SpikeBudgetPenalty else _tagged(term) for term in self.regularizers
            ],
            "stop_gradients": [stop.signal for stop in self.stop_gradients],
            "surrogate": self.surrogate and encode_model(self.surrogate, fresh=fresh),
            "presentation_ms": self.presentation_ms,
            "schedule": self.schedule and _tagged(self.schedule),
            **{name: _plain(term) for name in _ANNEALINGS if (term := getattr(self, name))},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "TrainSpec":
        try:
            if data["format"] != FORMAT:
                raise SnnError(f"the training recipe has format {data['format']!r}; this release reads format {FORMAT}")
            terms = {
                "objectives": [_loss_term(objective, Objective, _OBJECTIVES) for objective in data["objectives"]],
                "parameter_groups": [ParameterGroup.from_record(group) for group in data["parameter_groups"]],
                "optimizer": AdamW.from_record(data["optimizer"]),
                "regularizers": [  # A spike budget was the only kind at first, and so is stored without one.
                    _loss_term({"kind": SpikeBudgetPenalty.stored_as, **penalty}, Regularizer, _REGULARIZERS)
                    for penalty in data["regularizers"]
                ],
                "stop_gradients": [StopGradient(signal) for signal in data["stop_gradients"]],
                "surrogate": data["surrogate"] and Surrogate.from_json(data["surrogate"]),
                "presentation_ms": data["presentation_ms"] and data["presentation_ms"] * ms,
                "schedule": data["schedule"] and _untagged(data["schedule"], _SCHEDULES),
            }
            terms |= {name: kind.from_record(data[name]) for name, kind in _ANNEALINGS.items() if data.get(name)}
            return cls.from_record({key: value for key, value in data.items() if key != "format"} | terms)
        except (KeyError, TypeError, AttributeError) as error:
            raise SnnError(f"the training recipe is damaged: {type(error).__name__}: {error}") from error


def _either(kinds: tuple[type, ...]) -> str:
    return " or ".join("None" if kind is type(None) else kind.__name__ for kind in kinds)


def _plain(term: Term) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in term.to_record().items()}


def _tagged(term: Term) -> dict[str, Any]:
    if isinstance(term, LossTerm) and type(term) not in (*_OBJECTIVES, *_REGULARIZERS):
        return {"kind": _CUSTOM, **json.loads(json.dumps(term.to_named()))}
    return {"kind": record_type(term), **_plain(term)}


def _loss_term(data: Mapping[str, Any], role: type[LossTerm], built_in: Sequence[type[Term]]) -> Term:
    return role.from_named(data["name"], data["values"]) if data["kind"] == _CUSTOM else _untagged(data, built_in)


def _untagged(data: Mapping[str, Any], classes: Sequence[type[Term]]) -> Term:
    by_kind = {cls.stored_as: cls for cls in classes}
    return by_kind[data["kind"]].from_record({key: data[key] for key in data if key != "kind"})
