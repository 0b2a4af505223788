"""Random numbers that a run consumes, made a piece at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn.graph.settings import derive_seed
from snn.inputs.noise import fill_chance, fill_normal
from snn.kernels.cpu.threads import parallel_map, thread_shares

_BLOCK_VALUES = 2**16  # enough that seeding a generator costs little beside the draw
_VALUES_A_THREAD = 1 << 18  # some 200 microseconds of drawing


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
