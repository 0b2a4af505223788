"""The settings of a rate model and of its training."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib.resources import files
from typing import Any

import yaml

from snn.errors import SnnError
from snn.storage.files import PathLike, existing_file


def _setting(default: Any, meaning: str, least: float = 1, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": meaning, "least": least, "most": most})


@dataclass(frozen=True)
class Settings:
    """Each field is also a key of a recipe's YAML and a flag of `snn nlb fit`."""

    causal: bool = _setting(False, "let a bin's rates depend on earlier spikes only", 0)
    step_ms: int = _setting(20, "the simulation step, rounded to whole bins")
    cells: int = _setting(160, "LIF cells in the generator; each encoder has half as many")
    feedback: bool = _setting(True, "feed the latents back to the generator, which is low-rank recurrence", 0)
    latents: int = _setting(40, "the latent dimensions")
    clock: int = _setting(12, "time-in-trial inputs; 0 for trials that are not aligned to an event", 0)
    smooth_ms: float = _setting(40.0, "the sigma of the Gaussian that smooths the latents, unless causal", 0)
    members: int = _setting(3, "networks that train on the recorded trials, each with its own seed")
    template_members: int = _setting(5, "further networks that train on trials drawn from templates", 0)
    updates: int = _setting(450, "optimiser steps for each network")
    batch_size: int = _setting(16, "trials in each step")
    lr: float = _setting(0.03, "the peak learning rate", 1e-9)
    weight_decay: float = _setting(0.5, "AdamW's weight decay on recorded trials", 0)
    mask: float = _setting(0.5, "the share of input neurons hidden in each training trial", 0, 0.95)
    dropout: float = _setting(0.5, "the share of a recorded trial's remaining input counts that is dropped", 0, 0.95)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, kind, rule = getattr(self, each.name), type(each.default), each.metadata
            typed = type(value) is kind or (kind is float and type(value) is int)
            if not (typed and math.isfinite(value) and rule["least"] <= value <= rule["most"]):
                limits = "" if kind is bool else f" from {rule['least']} to {rule['most']}"
                raise SnnError(f"setting {each.name!r}: expected {kind.__name__}{limits}, got {value!r}")

    @classmethod
    def load(cls, path: PathLike) -> "Settings":
        """Read a YAML mapping. What it leaves out keeps its default."""
        return cls(**cls.read(path))

    @classmethod
    def read(cls, path: PathLike) -> dict[str, Any]:
        """The settings that a YAML mapping names."""
        try:
            given = yaml.safe_load(existing_file(path).read_bytes()) or {}
        except yaml.YAMLError as error:
            raise SnnError(f"{path} is not valid YAML: {error}") from None
        kinds = {each.name: type(each.default) for each in fields(cls)}
        if not isinstance(given, dict) or given.keys() - kinds.keys():
            found = sorted(map(str, given.keys() - kinds.keys())) if isinstance(given, dict) else given
            raise SnnError(f"{path}: expected a mapping of the settings {', '.join(kinds)}; got {found!r}")
        for name, value in given.items():
            if kinds[name] is float and isinstance(value, str):  # PyYAML reads 1e-3 as text.
                with suppress(ValueError):
                    given[name] = float(value)
        return given

    @classmethod
    def recipe(cls, dataset: str) -> "Settings":
        """The settings shipped for a dataset, or for "reaching", the generated one."""
        path = files("snn.recipes") / "nlb" / f"{dataset}.yaml"
        if not path.is_file():
            raise SnnError(f"there is no recipe for {dataset!r}")
        return cls.load(str(path))
