"""The sparse layer in plain PyTorch, with its recurrent weights as a `torch.sparse` CSR matrix or a masked dense one.

Autograd would make a weight gradient at every step, so the backward pass is written out, and takes it over many steps
at once. The cells' updates are compiled. Tensors are (cells, batch), the layout that the sparse product is fastest on.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.circuits.sparse_layer import SparseLayer
from benchmarks.circuits.systems.ours import layer_model
from benchmarks.runner import Runner
from benchmarks.systems.pytorch_loop import compiler, leaves
from benchmarks.torch_runner import TorchRunner
from benchmarks.workloads import SLOPE

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")

GRADIENT_STEPS = 8
"""The steps in one sampled product. It gathers a row for each connection, so it is fastest while they stay in cache."""


class _Csr:
    """One CSR matrix for each direction. The connections must be ordered by source, and then by target."""

    def __init__(self, sources: Tensor, targets: Tensor, cells: int) -> None:
        self.shape, self.by_target = (cells, cells), torch.argsort(targets, stable=True)
        bounds = torch.arange(cells + 1)
        self.outgoing = torch.searchsorted(sources, bounds).int(), targets.int()
        self.incoming = torch.searchsorted(targets[self.by_target], bounds).int(), sources[self.by_target].int()

    def matrices(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """[target, source] and [source, target]."""
        forward = torch.sparse_csr_tensor(*self.incoming, weight[self.by_target], self.shape)
        return forward, torch.sparse_csr_tensor(*self.outgoing, weight, self.shape)

    def gradient(self, spikes: Tensor, d_drives: Tensor) -> Tensor:
        total = torch.sparse_csr_tensor(*self.outgoing, torch.zeros(len(self.by_target)), self.shape)
        for sent, received in zip(spikes.split(GRADIENT_STEPS), d_drives.split(GRADIENT_STEPS), strict=True):
            torch.sparse.sampled_addmm(total, _by_cell(sent), _by_cell(received).T, out=total)
        return total.values()


class _Masked:
    """A dense matrix that is zero where no connection exists."""

    def __init__(self, sources: Tensor, targets: Tensor, cells: int) -> None:
        self.places, self.matrix = (sources, targets), torch.zeros(cells, cells)

    def matrices(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        self.matrix[self.places] = weight
        return self.matrix.T, self.matrix

    def gradient(self, spikes: Tensor, d_drives: Tensor) -> Tensor:
        return (_by_cell(spikes) @ _by_cell(d_drives).T)[self.places]


def _by_cell(sequence: Tensor) -> Tensor:
    """(steps, cells, batch) as (cells, steps x batch)."""
    return sequence.transpose(0, 1).flatten(1)


def _step(drive: Tensor, recurrent: Tensor, v: Tensor, u: Tensor, spikes: Tensor) -> None:
    """Updates `v`, and writes the voltage before the reset and the spikes. `drive` is (batch, cells)."""
    u.copy_(SparseLayer.decay * v + (drive.T + recurrent))
    spikes.copy_(u >= 1)
    v.copy_(torch.where(u >= 1, 0.0, u))


def _step_back(d_counts: Tensor, d_recurrent: Tensor, d_next: Tensor, u: Tensor, d_u: Tensor, d_drive: Tensor) -> None:
    surrogate = SLOPE / (1 + SLOPE * (u - 1).abs()) ** 2
    d_u.copy_((d_counts + d_recurrent) * surrogate + torch.where(u >= 1, 0.0, SparseLayer.decay * d_next))
    d_drive.copy_(d_u.T)


class _Layer(torch.autograd.Function):
    """From input spikes as a CSR matrix of (steps x batch, inputs) to each cell's spike count, as (batch, cells)."""

    @staticmethod
    def forward(ctx: Any, w_in: Tensor, w_rec: Tensor, loop: "_Loop") -> Tensor:
        forward, ctx.backward_matrix = loop.recurrence.matrices(w_rec)
        ctx.loop = loop
        torch.addmm(loop.drives, loop.x, w_in, beta=0, out=loop.drives)
        v, previous = torch.zeros_like(loop.u[0]), torch.zeros_like(loop.u[0])
        for drive, u, spikes in zip(loop.drives.split(loop.batch), loop.u, loop.spikes, strict=True):
            loop.step(drive, forward @ previous, v, u, spikes)
            previous = spikes
        return loop.spikes.sum(0).T

    @staticmethod
    def backward(ctx: Any, d_counts: Tensor) -> tuple[Tensor, Tensor, None]:
        loop, d_counts = ctx.loop, d_counts.T.contiguous()
        d_next = torch.zeros_like(d_counts)
        for d_drive, u, d_u in reversed(list(zip(loop.drives.split(loop.batch), loop.u, loop.d_u, strict=True))):
            loop.step_back(d_counts, ctx.backward_matrix @ d_next, d_next, u, d_u, d_drive)
            d_next = d_u
        return loop.x_transposed @ loop.drives, loop.recurrence.gradient(loop.spikes[:-1], loop.d_u[1:]), None


class _Loop:
    """What calls share. The buffers are kept, because touching fresh memory costs about as much as filling it."""

    def __init__(self, layer: SparseLayer, recurrence: _Csr | _Masked, wrap: Callable) -> None:
        x = torch.from_numpy(layer.x).flatten(0, 1).float()
        self.x, self.x_transposed = x.to_sparse_csr(), x.T.to_sparse_csr()
        self.recurrence, self.batch = recurrence, layer.batch
        self.step, self.step_back = wrap(_step), wrap(_step_back)
        self.drives = torch.zeros(len(x), layer.sizes[0])
        """The input's drive, and later its gradient."""
        self.u, self.spikes, self.d_u = (torch.zeros(layer.steps, layer.sizes[0], layer.batch) for _ in range(3))


def trainer(layer: SparseLayer, device: str, system: str, variant: str = "") -> Runner:
    connections = layer_model(layer).connections("rec0")
    sources, targets = connections.sources.long(), connections.targets.long()
    order = torch.argsort(sources * layer.sizes[0] + targets)
    recurrence = (_Csr if system == "torch-sparse" else _Masked)(sources[order], targets[order], layer.sizes[0])
    loop, labels = _Loop(layer, recurrence, compiler(variant)), torch.from_numpy(layer.labels)
    weights = leaves(layer.weights | {"rec0": layer.recurrent_weights(len(order))}, device)

    def loss() -> Tensor:
        counts = _Layer.apply(weights["in0"], weights["rec0"][order], loop)
        return cross_entropy(counts @ weights["out"] / layer.seconds, labels)

    return TorchRunner(loss, weights, "train", graph=False, note="compiled step, backward pass written out")
