"""Times the two plastic recipes here. Each time is the best of a few, and leaves out compiling."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import snn
from benchmarks.plasticity.copied_rule import CopiedSTDP
from benchmarks.timing import seconds_of
from snn import ms, nS
from snn.recipes import song, vogels

STEPS_PER_SECOND = 10_000


class Timed(NamedTuple):
    seconds: float
    rate_hz: float
    """The mean over the timed run."""


class Vogels:
    """The plastic seconds of Vogels's network, through each interface. All continue the same frozen second."""

    def __init__(self, plastic_s: int, device: str, repeats: int) -> None:
        self.plastic_s, self.device, self.repeats = plastic_s, device, repeats
        spec = snn.ExecutionSpec(bundle=snn.compile(vogels.network()), spike_times=["E"], device=device)
        frozen = replace(spec, interventions=[snn.FreezeWeights("I_E")], options={"duration_ms": vogels.FROZEN_MS})
        self.state = snn.simulate(frozen).runtime_state
        self.spec = replace(spec, runtime_state=self.state)

    @torch.no_grad()
    def through_model(self) -> Timed:
        model = snn.Model(self.spec.bundle).to(self.device)

        def run(seconds: float) -> float:
            found = model({}, self.state, steps=round(seconds * STEPS_PER_SECOND), spike_times=["E"])
            return found.spike_times["E"].rates_hz().mean().item()

        return _best(run, self.plastic_s, self.repeats)

    def through_simulate(self) -> Timed:
        def run(seconds: float) -> float:
            return snn.simulate(replace(self.spec, options={"duration_ms": 1000 * seconds})).metrics["rates_hz"]["E"]

        return _best(run, self.plastic_s, self.repeats)

    def through_command(self) -> Timed:
        """The whole process, once: it starts Python, loads and builds the network, and writes the results."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self.spec.bundle.write(folder / "bundle")
            snn.save_runtime_state(folder / "frozen.npz", self.state)
            command = [sys.executable, "-m", "snn", "sim", f"--bundle={folder / 'bundle'}", f"--device={self.device}"]
            command += [f"--load-runtime-state={folder / 'frozen.npz'}", f"--t-ms={1000 * self.plastic_s}"]
            command += ["--spike-times=E", f"--save-weights={folder / 'learned.ckpt'}", f"--out-dir={folder / 'run'}"]
            seconds = seconds_of(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
            return Timed(seconds, json.loads((folder / "run" / "metrics.json").read_text())["rates_hz"]["E"])


def song_through_simulate(duration_s: int, device: str, repeats: int) -> Timed:
    """It includes drawing the Poisson input, as Brian2's time does."""

    def run(seconds: float) -> float:
        return snn.simulate(replace(song.experiment(1000 * seconds), device=device)).metrics["rates_hz"]["cell"]

    return _best(run, duration_s, repeats)


@torch.no_grad()
def built_in_and_copy(duration_s: float, device: str, repeats: int) -> tuple[Timed, Timed]:
    """STDP and a user's copy of it, in turns, on Vogels's inhibition. The cells fire fast, so the rule dominates."""
    constants = {"tau_pre": 20 * ms, "a_plus": 0.001 * nS, "a_minus": 0.001 * nS, "w_max": 100 * nS}
    rules = snn.STDP(**constants), CopiedSTDP(**constants)
    models = [snn.Model(snn.compile(vogels.network(rule=rule))).to(device) for rule in rules]
    weights = {}

    def measure(model: snn.Model) -> Timed:
        def run(seconds: float) -> float:
            found = model({}, steps=round(seconds * STEPS_PER_SECOND), count=["E"])
            weights[model] = found.state["I_E.weight"]
            return found.counts["E"].mean().item() / seconds

        return _best(run, duration_s, 1)

    turns = [[measure(model) for model in models] for _ in range(repeats)]
    torch.testing.assert_close(*weights.values(), rtol=0, atol=0)
    built_in, copy = map(min, zip(*turns, strict=True))
    return built_in, copy


def _best(run: Callable[[float], float], duration_s: float, repeats: int) -> Timed:
    """`run` simulates so many seconds and returns a rate, which makes it wait for a GPU. A short run compiles first."""
    run(min(duration_s, 0.1))
    rates: list[float] = []
    seconds = min(seconds_of(lambda: rates.append(run(duration_s))) for _ in range(repeats))
    return Timed(seconds, rates[-1])
