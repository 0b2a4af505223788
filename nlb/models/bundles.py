"""Rates from any trained network with a rate output."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from snn.errors import SnnError
from snn.graph.bundle import Bundle
from snn.graph.recipe import PoissonLikelihood
from snn.model import Model
from snn.nlb.data.rates import BATCH_TRIALS, Rates
from snn.storage import read_checkpoint
from snn.storage.files import PathLike


@dataclass(frozen=True)
class BundleRates:
    """Scores a model whose one input takes held-in counts, and which outputs held-in then held-out rates per step.

    A bin's counts arrive in its first step, and its rate is the sum over its steps. The forecast is the same network,
    run on for `forward_bins` without input.

    Args:
        output: The rate output; by default the only output.
        log: Whether it holds logarithms. By default true if the bundle's recipe fits it by `PoissonLikelihood`.
    """

    model: Model
    bin_ms: int
    output: str | None = None
    log: bool | None = None
    forward_bins: int = 0

    @staticmethod
    def load_model(checkpoint: PathLike) -> Model:
        """The trained network in a checkpoint of `snn train` or `snn fit`."""
        stored = read_checkpoint(checkpoint)
        if "nlb" in stored:
            raise SnnError(f"{checkpoint} is one member of an `snn nlb fit` run; give the run's folder")
        model = Model(Bundle.from_payload(stored["snnfuse"]["bundle"]))
        model.load_weights(stored["snnfuse"]["weights"])
        return model

    @torch.no_grad()
    def __call__(self, heldin: np.ndarray) -> Rates:
        graph, (_, bins, neurons) = self.model.bundle.graph, heldin.shape
        shapes = {name: declared.shape for name, declared in graph.inputs.items()}
        if list(shapes.values()) != [("time", "batch", neurons)]:
            raise SnnError(f"expected a network with one input, of {neurons} held-in neurons; it has {shapes}")
        steps = round(self.bin_ms / graph.dt_ms)
        if not math.isclose(steps * graph.dt_ms, self.bin_ms):
            raise SnnError(f"the network's step of {graph.dt_ms} ms does not divide the bin width, {self.bin_ms} ms")
        name, log = self._output(neurons)
        device, found = next(self.model.buffers()).device, []
        for batch in torch.from_numpy(np.nan_to_num(heldin).astype(np.float32)).split(BATCH_TRIALS):
            counts = torch.zeros((bins + self.forward_bins) * steps, len(batch), neurons, device=device)
            counts[: bins * steps : steps] = batch.transpose(0, 1).to(device)
            values = self.model(dict.fromkeys(shapes, counts), record="none").outputs[name]
            found.append((values.exp() if log else values).unflatten(0, (-1, steps)).sum(1).transpose(0, 1).cpu())
        rates = torch.cat(found).numpy()
        return Rates(rates[:, :bins], rates[:, bins:] if self.forward_bins else None)

    def _output(self, heldin: int) -> tuple[str, bool]:
        outputs, recipe = self.model.bundle.graph.outputs, self.model.bundle.training
        name = self.output or (next(iter(outputs)) if len(outputs) == 1 else None)
        if name is None or name not in outputs:
            raise SnnError(f"name the rate output, one of {', '.join(outputs)}; got {self.output!r}")
        if not outputs[name].is_sequence or outputs[name].width <= heldin:
            raise SnnError(
                f"output {name!r} is shaped {outputs[name].shape}; expected (time, batch, neurons), "
                f"with the {heldin} held-in neurons and then the held-out ones"
            )
        if self.log is not None:
            return name, self.log
        fitted = (
            [each.prediction for each in recipe.objectives if isinstance(each, PoissonLikelihood)] if recipe else []
        )
        if name not in fitted and outputs[name].id not in fitted:
            raise SnnError(f"say whether output {name!r} holds log rates: log=True or False, --log or --no-log")
        return name, True
