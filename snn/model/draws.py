"""Random numbers that a run consumes, made a piece at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snn.graph.settings import derive_seed

_BLOCK_VALUES = 2**16  # enough that seeding a generator costs little beside the draw


@dataclass(frozen=True)
class Draws:
    """A stream of standard normal values, or of booleans that are true with `probability`.

    Steps are drawn in blocks that are seeded by their place in the whole run, so a split run reads the same values.
    """

    shape: tuple[int, int, int]
    first_step: int
    key: str
    probability: float | None = None

    def read(self, start: int, stop: int, device: torch.device) -> Tensor:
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
