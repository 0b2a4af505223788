"""The runner that every PyTorch-based system shares, ours included."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from benchmarks.runner import Outcome, Runner
from benchmarks.workloads import Workload


def data(workload: Workload, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """The input as floats, and the labels."""
    return torch.from_numpy(workload.x).to(device).float(), torch.from_numpy(workload.labels).to(device)


@cache
def _side_stream() -> torch.cuda.Stream:
    """The default stream cannot be captured. All work goes to this one, so that warm-up and capture agree."""
    return torch.cuda.Stream()


class TorchRunner(Runner):
    """Evaluates `loss()` and, in training, its gradient for each of `parameters`."""

    def __init__(
        self, loss: Callable[[], Tensor], parameters: Mapping[str, Tensor], mode: str, *, graph: bool, note: str
    ) -> None:
        self.loss, self.parameters, self.mode = loss, dict(parameters), mode
        self.cuda = next(iter(parameters.values())).is_cuda
        self.wants_graph = graph and self.cuda
        self.note = note + (", CUDA graph" if self.wants_graph else "")
        self.replay: tuple[torch.cuda.CUDAGraph, Outcome] | None = None
        if self.cuda:
            torch.cuda.synchronize()
            torch.cuda.set_stream(_side_stream())

    def _launch(self) -> Outcome:
        if self.mode == "infer":
            with torch.no_grad():
                return Outcome(self.loss(), {})
        loss = self.loss()
        gradients = torch.autograd.grad(loss, list(self.parameters.values()))
        return Outcome(loss.detach(), dict(zip(self.parameters, gradients, strict=True)))

    def call(self) -> Outcome:
        if self.replay:
            graph, outcome = self.replay
            graph.replay()
        else:
            outcome = self._launch()
        if self.cuda:
            torch.cuda.synchronize()
        return outcome

    def capture(self) -> Outcome | None:
        if not self.wants_graph:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_side_stream()):
            outcome = self._launch()
        self.replay = graph, outcome
        self.call()
        return self.call()  # the second, which would show state that one replay leaves for the next

    def peak_bytes(self) -> int | None:
        if not self.cuda:
            return super().peak_bytes()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.call()
        return torch.cuda.max_memory_allocated() - before
