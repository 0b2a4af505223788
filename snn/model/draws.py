"""Random numbers that a run consumes, made a piece at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn.graph.graph import Graph
from snn.inputs.noise import fill_chance, fill_keys, fill_normal
from snn.kernels.cpu.threads import parallel_map, thread_shares
from snn.model.interventions import AddPoissonSpikes, DropSpikes
from snn.model.names import Internal, Purpose
from snn.model.state import State
from snn.model.transforms import check_draws_can_be_exported
from snn.settings import derive_seed

_BLOCK_VALUES = 2**16  # enough that seeding a generator costs little beside the draw
_VALUES_A_THREAD = 1 << 18  # some 200 microseconds of drawing


def noise_seed(seed: int | None, state: State | None) -> int:
    """The seed of a call that draws: the one given, that of the run being continued, or a new one, as for dropout."""
    check_draws_can_be_exported(seed, state)
    if seed is not None:
        return seed
    if state is not None and state.noise_seed is not None:
        return state.noise_seed
    return int(torch.randint(2**62, (), device="cpu"))


def random_inputs(
    graph: Graph,
    noisy: Sequence[str],
    edits: Sequence[DropSpikes | AddPoissonSpikes],
    seed: int | None,
    first_step: int,
    steps: int,
    batch: int,
) -> dict[Internal, "Draws"]:
    """The inputs that bring noise to these populations, and say which spikes these interventions change."""

    def draws(population: str, key: str, probability: float | None = None, cells: Sequence[int] = ()) -> Draws:
        key += f" {derive_seed(*cells)}" if cells else ""  # so that two slices differ, even with one seed
        return Draws(
            (steps, batch, len(cells) or graph.populations[population].size),
            first_step,
            f"{key} {population}",
            probability,
        )

    inputs = {Internal(Purpose.NOISE, name): draws(name, f"noise {seed}") for name in noisy}
    for index, edit in enumerate(edits):
        key = f"{type(edit).__name__} {f'{seed} {index}' if edit.seed is None else edit.seed}"
        inputs[Internal(Purpose.SPIKE_EDIT, index)] = draws(
            edit.population_id, key, edit.chance(graph.dt_ms), edit.cells or ()
        )
    return inputs


@dataclass(frozen=True)
class Draws:
    """A stream of standard normal values, or of booleans that are true with `probability`.

    Values are keyed by their step in the whole run, so a split run reads the same ones.
    """

    shape: tuple[int, int, int]
    first_step: int
    key: str
    probability: float | None = None

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        return self._hashed(start, stop) if device.type == "cpu" else self._generated(start, stop, device)

    def _hashed(self, start: int, stop: int) -> Tensor:
        """PyTorch's CPU generator is serial, and would take several times as long as the network."""
        out = np.empty((stop - start, *self.shape[1:]), np.float32 if self.probability is None else bool)
        key = derive_seed(self.key)

        def fill(steps: tuple[int, int]) -> None:
            first, end = steps
            if self.probability is None:
                fill_normal(out[first:end], key, self.first_step + start + first)
            else:
                fill_chance(out[first:end], key, self.first_step + start + first, self.probability)

        parallel_map(fill, thread_shares(len(out), 1 + out.size // _VALUES_A_THREAD))
        return torch.from_numpy(out)

    def _generated(self, start: int, stop: int, device: torch.device) -> Tensor:
        """In blocks of steps, each seeded by its place."""
        _, batch, width = self.shape
        length = max(1, _BLOCK_VALUES // (batch * width))
        first, skipped = divmod(self.first_step + start, length)
        blocks = torch.empty(
            -(-(skipped + stop - start) // length), length, batch, width, dtype=torch.float32, device=device
        )
        generator = torch.Generator(device)
        for index, block in enumerate(blocks, first):
            generator.manual_seed(derive_seed(self.key, index))
            (block.normal_ if self.probability is None else block.uniform_)(generator=generator)
        values = blocks.flatten(0, 1)[skipped : skipped + stop - start]
        return values if self.probability is None else values < self.probability


@dataclass(frozen=True)
class Keys:
    """A stream of random keys, as bytes, from which the kernels draw Poisson counts. Any device gets the same."""

    shape: tuple[int, int, int]
    first_step: int
    key: str

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
        keys = np.empty((stop - start, self.shape[1], 2), np.uint32)
        fill_keys(keys, derive_seed(self.key), self.first_step + start)
        return torch.from_numpy(keys.view(np.uint8)).to(device)
