"""Runs PyTorch's convolutions and pools on the CPU as the links that graphs use, which skip silent sources."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snn import kernels
from snn.errors import SnnError
from snn.kernels.program import Tensors

_LEAST_CHANNELS = 8  # a pixel's channels are a vector of 16, so with fewer most of the work would be padding
_NO_BUDGET = 1 << 62  # there is no tape, so running chunks again would save nothing


class AsLinks(TorchFunctionMode):
    """Within it, `conv2d`, `max_pool2d` and `avg_pool2d` run as links where that is faster, and otherwise as usual.

    The layers themselves are called as ever, so their hooks, parametrisations and padding modes still apply.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        form, kwargs = _FORMS.get(func), kwargs or {}
        result = form(*args, **kwargs) if form and not _has_subclass(types) else None
        return func(*args, **kwargs) if result is None else result


def _has_subclass(types: Sequence[type]) -> bool:
    """A subclass of `Tensor` may have no memory for a kernel to read."""
    return any(kind is not Tensor for kind in types)


def suits_convolution(channels: int, groups: int) -> bool:
    """Whether a convolution with so many output channels is faster as a link."""
    return groups == 1 and channels >= _LEAST_CHANNELS


def _convolution(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor | None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if not all(map(_is_plain, tensors)) or x.ndim != 4 or not suits_convolution(len(weight), groups):
        return None
    size, dilation = _pair(weight.shape[2:]), _pair(dilation)
    if padding == "same":
        reach = [d * (k - 1) for d, k in zip(dilation, size, strict=True)]
        padding = None if reach[0] % 2 or reach[1] % 2 else (reach[0] // 2, reach[1] // 2)
    # The weights of a silent source are never read, so a NaN among them would be hidden.
    if padding is None or not weight.detach().sum().isfinite():
        return None
    options = len(weight), size, _pair(stride), _pair(0 if padding == "valid" else padding), dilation, groups
    return _run(kernels.Conv2d, options, x, weight, bias)


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    is_simple = _pair(padding) == (0, 0) and _pair(dilation) == (1, 1) and not (ceil_mode or return_indices)
    return _pool(x, kernel_size, "max", stride) if is_simple else None


def _mean_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    is_simple = _pair(padding) == (0, 0) and not ceil_mode and divisor_override in (None, 1)
    return _pool(x, kernel_size, "sum" if divisor_override else "mean", stride) if is_simple else None


def _pool(x: Tensor, size: Any, operation: str, stride: Any) -> Tensor | None:
    if not _is_plain(x) or x.ndim != 4 or not x.is_contiguous():  # PyTorch pools channels-last images well enough
        return None
    return _run(kernels.Pool2d, (_pair(size), operation, _pair(stride or size)), x)


_FORMS: dict[Any, Callable[..., Tensor | None]] = {
    torch.conv2d: _convolution,
    functional.max_pool2d: _max_pool,
    functional.avg_pool2d: _mean_pool,
}


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32


def _pair(value: Any) -> tuple[int, ...]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _relay(state: Tensors, drives: Tensors, constants: Tensors) -> tuple[Tensors, Tensors]:
    return {}, {"y": drives["link"] + constants["bias"] if constants else drives["link"]}


@lru_cache(maxsize=256)
def _program(kind: Any, shape: tuple[int, ...], options: tuple[Any, ...], has_bias: bool) -> kernels.Program:
    try:
        made = kind(shape, *options)
    except ValueError as error:
        raise SnnError(f"OverTime({kind.__name__}): {error}") from None
    link = kernels.Link("x", "relay", kind=made)
    relay = kernels.Group(math.prod(made.out_shape), _relay, (), ("y",), learned=("bias",) if has_bias else ())
    return kernels.Program({"x": math.prod(shape)}, {"relay": relay}, {"link": link}, ("y",))


def _run(kind: Any, options: tuple[Any, ...], x: Tensor, weight: Any = None, bias: Tensor | None = None) -> Tensor:
    program, images = _program(kind, tuple(x.shape[1:]), options, bias is not None), len(x)
    channels, height, width = program.links["link"].kind.out_shape  # type: ignore[attr-defined]
    # Any split of the images into steps and samples will do. Each thread needs a sample, and each sample costs a carry.
    batch = next((n for n in range(torch.get_num_threads(), images) if images % n == 0), images)
    result = kernels.scan(
        program,
        {"x": x.reshape(images // batch, batch, -1)},
        {"link": weight},
        {} if bias is None else {"bias": bias[:, None].expand(-1, height * width).flatten()},
        {"relay": x.new_zeros(0, 1, channels * height * width)},
        backend="cpu",
        memory_budget=_NO_BUDGET,
    )
    return result.recorded["y"].view(images, channels, height, width)
