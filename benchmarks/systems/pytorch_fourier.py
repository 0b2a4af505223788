"""Learned delays in plain PyTorch: a convolution over time as a product of spectra, between compiled steps of cells.

Signals are (time, batch, source), and kernels (lag, source, target).
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.layers.workloads import Delayed
from benchmarks.runner import Runner
from benchmarks.systems import fourier, pytorch_loop
from benchmarks.torch_runner import TorchRunner, data


def _kernel(weight: Tensor, delay: Tensor, taps: int) -> Tensor:
    """Each weight, shared between the two lags beside its delay."""
    lags = torch.arange(taps, device=weight.device)[:, None, None]
    return weight * (1 - (lags - delay).abs()).relu()


def _spectrum(signal: Tensor, length: int) -> Tensor:
    """The FFT is fastest with time as the last axis, and the product with frequency as the first."""
    return torch.fft.rfft(signal.flatten(1).T.contiguous(), length).T.contiguous().unflatten(1, signal.shape[1:])


def _signal(spectrum: Tensor, length: int, steps: int) -> Tensor:
    signal = torch.fft.irfft(spectrum.flatten(1).T.contiguous(), length)
    return signal[:, :steps].T.contiguous().unflatten(1, spectrum.shape[1:])


class _ByFft(torch.autograd.Function):
    """The backward pass is written out, because autograd's runs complex FFTs where real ones will do."""

    @staticmethod
    def forward(ctx: Any, length: int, x: Tensor, kernel: Tensor) -> Tensor:
        spectra = _spectrum(x, length), _spectrum(kernel, length)
        ctx.save_for_backward(*spectra)
        ctx.length, ctx.taps = length, len(kernel)
        return _signal(torch.bmm(*spectra), length, len(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor]:
        (x, kernel), spectrum = ctx.saved_tensors, _spectrum(gradient, ctx.length)
        d_x = _signal(spectrum @ kernel.mH, ctx.length, len(gradient)) if ctx.needs_input_grad[1] else None
        return None, d_x, _signal(x.mH @ spectrum, ctx.length, ctx.taps)


def _by_matrices(forward: Tensor, inverse: Tensor, x: Tensor, kernel: Tensor) -> Tensor:
    (a, b), (c, d) = (torch.tensordot(forward[:, : len(v)], v, 1).unflatten(0, (-1, 2)).unbind(1) for v in (x, kernel))
    product = torch.stack([torch.baddbmm(a @ c, b, d, alpha=-1), torch.baddbmm(a @ d, b, c)], 1)  # (a + ib)(c + id)
    return torch.tensordot(inverse[: len(x)], product.flatten(0, 1), 1)


def build(workload: Delayed, mode: str, device: str, variant: str) -> Runner:
    weights = pytorch_loop.leaves(workload.weights, device)
    x, labels = data(workload, device)
    cells, kernel = pytorch_loop.lif_layer(variant), pytorch_loop.compiler(variant)(_kernel)
    length = fourier.length(workload)
    if "matrices" in variant:
        convolve = partial(_by_matrices, *(torch.from_numpy(matrix).to(device) for matrix in fourier.matrices(length)))
    else:
        convolve = partial(_ByFft.apply, length)

    def loss() -> Tensor:
        activity = x
        for i in range(len(workload.sizes)):
            drives = convolve(activity, kernel(weights[f"in{i}"], weights[f"delay{i}"], workload.taps))
            activity = cells(drives, i, i == len(workload.sizes) - 1)
        return cross_entropy(activity, labels)

    return TorchRunner(loss, weights, mode, graph=True, note=f"length {length}, compiled cells")
