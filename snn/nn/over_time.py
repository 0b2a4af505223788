"""Ordinary layers, applied to every step at once."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import SnnError
from snn.kernels.private.pytorch import is_transformed
from snn.nn.checks import check_fit, check_sequence
from snn.nn.neurons import Neurons
from snn.nn.windows import AsLinks, suits_convolution
from snn.settings import flag


class OverTime(nn.Sequential):
    """Runs layers that know no time, such as convolutions, on a (time, batch, ...) input.

    They see one batch of `time * batch` samples, so a batch norm takes its statistics over both axes.

    >>> OverTime(nn.Conv2d(2, 12, 5), nn.BatchNorm2d(12))(torch.rand(20, 8, 2, 34, 34)).shape
    torch.Size([20, 8, 12, 30, 30])

    Args:
        accelerate: Run 2-D convolutions and pools on this package's kernels, which take float32 on the CPU, and give
            any other `Conv2d` a channels-last input. If false, the layers only get the folded tensor.
    """

    def __init__(self, *modules: Any, accelerate: bool = True) -> None:
        super().__init__(*modules)
        self.accelerate = flag(accelerate, "OverTime(accelerate=)")
        for module in self.modules():
            if module is not self and isinstance(module, Neurons | OverTime):
                name = type(module).__name__
                raise SnnError(f"OverTime hides the time axis, which {name} needs; put that layer outside it")

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            item.accelerate = self.accelerate  # type: ignore[assignment]
        return item

    def forward(self, x: Tensor) -> Tensor:
        check_sequence(x, "OverTime")
        # A graph break at each link would have the compiler trace this one loop anew for every layer of a model.
        if torch.compiler.is_dynamo_compiling() and _may_run_links(x) and any([self._accelerates(m) for m in self]):
            return torch.compiler.disable(self._run)(x)
        return self._run(x)

    def _accelerates(self, module: nn.Module) -> bool:
        return self.accelerate and isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)

    def _run(self, x: Tensor) -> Tensor:
        leading, y = (x.shape[0], x.shape[1]), x.flatten(0, 1)
        for module in self:
            if isinstance(y, Tensor):
                check_fit(module, (*leading, *y.shape[1:]))
                y = self._apply_layer(module, y)
            else:
                y = module(y)
        if not isinstance(y, Tensor) or y.shape[:1] != (leading[0] * leading[1],):
            got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise SnnError(f"OverTime: its layers must return a row for each of {leading} steps and samples; got {got}")
        return y.unflatten(0, leading)

    def _apply_layer(self, module: nn.Module, x: Tensor) -> Any:
        if not x.is_floating_point() and not isinstance(module, nn.Embedding):  # spikes, as booleans or counts
            x = x.to(next((weight.dtype for weight in self.parameters()), torch.get_default_dtype()))
        # An image one pixel wide gains nothing, and can crash PyTorch's channels-last convolution.
        if not self._accelerates(module) or x.ndim != 4 or 1 in x.shape[2:]:
            return module(x)
        if (
            torch.compiler.is_exporting()
            or torch.jit.is_tracing()
            or (not torch.compiler.is_compiling() and is_transformed())
        ):
            return module(x)
        as_link = _may_run_links(x) and x.dtype == torch.float32
        if isinstance(module, nn.Conv2d) and not (as_link and suits_convolution(module.out_channels, module.groups)):
            return module(x.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        if not as_link:
            return module(x)
        with AsLinks():
            return module(x)


def _may_run_links(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_autocast_enabled("cpu")
