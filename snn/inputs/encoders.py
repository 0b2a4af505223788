"""Encoders that turn a snapshot's feature array into input, a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from snn.errors import SnnError
from snn.inputs import checks
from snn.inputs.bindings import DatasetEncoder
from snn.inputs.sample_events import SampleEvents, channel_bits
from snn.inputs.streams import PoissonStream, Value


@dataclass(frozen=True)
class Request:
    """What an encoder must produce, and from which file."""

    settings: DatasetEncoder
    what: str
    dt_ms: float
    width: int
    sample_count: int
    selected: np.ndarray

    def steps(self) -> int:
        what = f"duration_ms of the {self.settings.kind} encoder"
        return checks.steps_in(what, self.settings.duration_ms, self.dt_ms)


class Encoder(ABC):
    """The checked samples of one snapshot."""

    takes: ClassVar[tuple[str, ...]] = ()
    """The `DatasetEncoder` settings that apply. Any other is refused."""
    signal_types: ClassVar[tuple[str, ...]] = ("spikes",)
    steps: int
    facts: Mapping[str, Any] = {}
    """Added to the encoder's record in the protocol."""

    @abstractmethod
    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None: ...

    @abstractmethod
    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        """(time, len(samples), channels) input for these sample indices."""

    @staticmethod
    def keys(feature_key: str) -> dict[str, str]:
        """The file's key for each array that the encoder reads."""
        return {"features": feature_key}


def _static_features(request: Request, features: np.ndarray) -> str:
    what, expected = f"the features of {request.what}", (request.sample_count, request.width)
    if features.shape != expected:
        hint = ""
        if features.shape == expected[::-1]:
            hint = "; the two axes look swapped"
        elif features.ndim > 2 and features.size == expected[0] * expected[1]:
            hint = "; flatten each sample"
        raise SnnError(
            f"{what} must have shape (samples, channels) = {expected} for {request.settings.kind}, "
            f"got {features.shape}{hint}"
        )
    return what


def _intensities(request: Request, features: np.ndarray) -> np.ndarray:
    what = _static_features(request, features)
    low, high = features.min(), features.max()
    if features.dtype.kind != "f" or not 0 <= low <= high <= 1:
        raise SnnError(
            f"{what} must be floating point, finite and in [0, 1], got {features.dtype} from {low} to {high}"
            + checks.pixel_hint(features)
        )
    return features.astype(np.float32, copy=False)


def check_time_major(what: str, array: np.ndarray, expected: tuple[int | None, ...]) -> None:
    """`expected` gives the leading axes, starting (time, samples); a time of None is any positive length."""

    def fits(shape: tuple[int, ...]) -> bool:
        return len(shape) >= len(expected) and all(e in (None, n) and n for n, e in zip(shape, expected, strict=False))

    if not fits(array.shape):
        swapped = array.ndim > 1 and fits(array.swapaxes(0, 1).shape)
        hint = "; the time and sample (batch) axes look swapped: time comes first" if swapped else ""
        sizes = ", ".join("time" if size is None else str(size) for size in expected)
        names = ", ".join(("time", "samples", "channels")[: len(expected)])
        raise SnnError(f"{what} must have the axes ({names}) = ({sizes}), got shape {array.shape}{hint}")


class RatePoisson(Encoder):
    """Each feature scales `max_rate_hz`."""

    takes = ("duration_ms", "max_rate_hz", "seed")

    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None:
        rate = request.settings.max_rate_hz
        self.steps = request.steps()
        self.chance = np.float32(checks.step_chance("max_rate_hz of the rate_poisson encoder", rate, request.dt_ms))
        self.seed = checks.whole("the encoder's seed", request.settings.seed)
        self.features = _intensities(request, arrays["features"])
        self.facts = {
            "max_rate_hz": checks.amount("max_rate_hz", rate),
            "distribution": "independent Bernoulli trials with probability feature * max_rate_hz * dt",
        }

    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        return PoissonStream(self.features[samples] * self.chance, samples, self.steps, self.seed, epoch)


class Latency(Encoder):
    """A feature x fires once, at step round((1 - x) (T - 1)). Zero stays silent."""

    takes = ("duration_ms",)

    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None:
        self.steps = request.steps()
        self.features = _intensities(request, arrays["features"])
        self.facts = {"spike_step": "round((1 - feature) * (steps - 1))", "zero": "silent"}

    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        features = self.features[samples]
        (batch, width), (rows, channels) = features.shape, np.nonzero(features > 0)
        steps = np.rint((1 - features[rows, channels].astype(float)) * (self.steps - 1)).astype(np.int64)
        events = np.sort((rows * self.steps + steps) << channel_bits(width) | channels)
        spans = np.searchsorted(rows, np.arange(batch)[:, None] + np.arange(2))
        return SampleEvents(events, spans, -self.steps * np.arange(batch), samples, epoch, (self.steps, batch, width))


class PrebinnedSpikes(Encoder):
    """(time, samples, channels) values, passed on as they are."""

    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None:
        what, features = f"the features of {request.what}", arrays["features"]
        check_time_major(what, features, (None, request.sample_count, request.width))
        if features.ndim != 3:
            raise SnnError(f"{what} must have shape (time, samples, channels), got {features.shape}")
        self.steps, self.features = len(features), self.check(what, features)

    def check(self, what: str, features: np.ndarray) -> np.ndarray:
        return checks.binary(what, features)

    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        return torch.from_numpy(self.features.take(samples, axis=1))


class PrebinnedCounts(PrebinnedSpikes):
    """Spike counts in each step."""

    signal_types = ("spikes", "continuous")

    def check(self, what: str, features: np.ndarray) -> np.ndarray:
        fractions = features.dtype.kind == "f" and (checks.finite(what, features) % 1).any()
        if fractions or features.min() < 0:
            found = "fractions" if fractions else features.min()
            raise SnnError(f"{what} must be whole, non-negative counts, got {found}")
        return features.astype(np.uint8 if features.max() <= 255 else np.float32, copy=False)


class Continuous(PrebinnedSpikes):
    """Finite numbers: a time series or, given a duration, one vector for each sample that is held throughout."""

    takes = ("duration_ms",)
    signal_types = ("continuous",)

    def __init__(self, request: Request, arrays: Mapping[str, np.ndarray]) -> None:
        features = arrays["features"]
        if request.settings.duration_ms is None and features.ndim != 2:
            super().__init__(request, arrays)
        else:
            self.steps, self.features = request.steps(), self.check(_static_features(request, features), features)[None]

    def check(self, what: str, features: np.ndarray) -> np.ndarray:
        return checks.finite(what, features)

    def encode(self, samples: np.ndarray, epoch: int) -> Value:
        return torch.from_numpy(self.features.take(samples, axis=1)).expand(self.steps, -1, -1)
