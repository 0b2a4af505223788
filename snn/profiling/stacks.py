"""Counts for any PyTorch module, through hooks on the layers and models inside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, type_before_parametrizations

from snn.kernels.private.pytorch import forward_pre_hooks
from snn.model import Model
from snn.nn import Neurons, OverTime, Recurrent
from snn.nn.lowering import CELLS
from snn.profiling.activity import WINDOW_VALUES, Zeros
from snn.profiling.graphs import GraphCounter
from snn.profiling.layers import ACTIVATION_FUNCTIONS, CONVOLUTIONS, CellCounter, WeightCounter, over_time
from snn.profiling.operations import Counts

_STEPWISE = (Neurons, Recurrent, OverTime, nn.Linear, nn.Dropout, nn.Identity, *ACTIVATION_FUNCTIONS)
"""Layers that give the same results a window of steps at a time, if cells are handed their state."""
_FIRST_WINDOW = 16  # steps, after which the width of the widest layer is known


class StackCounter:
    """Adds up the activity inside a module over any number of calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._counters: dict[str, tuple[nn.Module, Any]] = {}
        self._unknown: list[str] = []
        self._valid: Tensor | None = None
        for path, part in _parts(module):
            name = path or type_before_parametrizations(part).__name__
            if isinstance(part, Model):
                self._counters[name] = part, GraphCounter(part)
            elif isinstance(part, Neurons):
                if part._first_lowering().graph.populations[CELLS].spiking:
                    self._counters[name] = part, CellCounter(name, part)
            elif isinstance(part, (nn.Linear, *CONVOLUTIONS)):
                self._counters[name] = part, WeightCounter(name, part)
            elif isinstance(part, ACTIVATION_FUNCTIONS):
                self._counters[name] = part, Zeros(name)
            elif any(weight.dim() > 1 for weight in part.parameters(recurse=False)):
                self._unknown.append(name)

    def add(self, x: Any, valid: Tensor | None) -> None:
        """Counts one call of the module. Only the `valid` steps count."""
        layers = list(_in_order(self.module))
        with self._hooks():
            if isinstance(x, Tensor) and all(map(_is_stepwise, layers)):
                self._run_in_windows(layers, x, valid)
            else:
                self._valid = valid
                self.module(x)

    def _run_in_windows(self, layers: list[nn.Module], x: Tensor, valid: Tensor | None) -> None:
        states: dict[int, Any] = {}
        start, length = 0, _FIRST_WINDOW
        while start < len(x):
            y = x[start : start + length]
            self._valid, steps, widest = None if valid is None else valid[start : start + length], len(y), y[0].numel()
            for place, layer in enumerate(layers):
                if isinstance(layer, Neurons):
                    y, states[place] = layer(y, states.get(place), return_state=True)
                else:
                    y = layer(y)
                widest = max(widest, y[0].numel())
            start, length = start + steps, max(1, WINDOW_VALUES // widest)

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for part, counter in self._counters.values():
                hook = part.register_forward_hook(partial(self._after_call, counter), with_kwargs=True)
                hooks.callback(hook.remove)
            yield

    def _after_call(self, counter: Any, _: nn.Module, arguments: tuple, keywords: dict[str, Any], result: Any) -> None:
        x = arguments[0] if arguments else next(keywords[k] for k in ("inputs", "input", "x") if k in keywords)
        state = arguments[1] if len(arguments) > 1 else keywords.get("state")
        if isinstance(counter, GraphCounter):
            options = {k: keywords[k] for k in ("steps", "batch", "interventions") if k in keywords}
            counter.add(x, self._valid, state, seed=result.state.noise_seed or 0, **options)
        elif isinstance(counter, CellCounter):
            counter.add(x, state, result, self._valid)
        elif isinstance(counter, WeightCounter):
            counter.add(x, self._valid)
        else:
            has_time = self._valid is not None and result.dim() > 2 and result.shape[:2] == self._valid.shape
            counter.count(*over_time(result, self._valid, result.dim() - (2 if has_time else 1)))

    def projections(self) -> dict[str, Counts]:
        found: dict[str, Counts] = {}
        for name, (_, counter) in self._counters.items():
            if isinstance(counter, GraphCounter):
                found |= {f"{name}.{key}": counts for key, counts in counter.projections().items()}
            elif not isinstance(counter, Zeros) and (counts := counter.counts()):
                found[name] = counts
        return found

    def populations(self) -> dict[str, Zeros]:
        found: dict[str, Zeros] = {}
        for name, (_, counter) in self._counters.items():
            if isinstance(counter, GraphCounter):
                found |= {f"{name}.{key}": activity for key, activity in counter.populations().items()}
            elif not isinstance(counter, WeightCounter):
                found[name] = counter if isinstance(counter, Zeros) else counter.activity
        return {name: zeros for name, zeros in found.items() if zeros.values}

    def not_counted(self) -> tuple[str, ...]:
        """Modules of an unknown kind, and layers that were never called, whose weights their owner may have used."""
        layers = (counter for _, counter in self._counters.values() if isinstance(counter, WeightCounter))
        return *self._unknown, *(counter.name for counter in layers if not counter.was_called)

    def parameter_bytes(self) -> int:
        """Those of every parameter and buffer, but for the masks of pruning, which a finished network does not need."""
        tensors: dict[int, Tensor] = {}
        for _, part in _parts(self.module):
            if isinstance(part, Model):
                continue
            parameters = dict(part.named_parameters(recurse=False))
            masks = {name.removesuffix("_orig") + "_mask" for name in parameters if name.endswith("_orig")}
            buffers = [x for name, x in part.named_buffers(recurse=False) if name not in {*masks, "_like"}]
            originals = getattr(part, "parametrizations", nn.Module()).parameters()
            tensors |= {id(x): x for x in (*parameters.values(), *buffers, *originals)}
        graphs = (counter for _, counter in self._counters.values() if isinstance(counter, GraphCounter))
        return sum(x.nbytes for x in tensors.values()) + sum(graph.parameter_bytes() for graph in graphs)


def _parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, by its path, without those that only compute another's weight."""
    lists = (part for part in module.modules() if isinstance(part, ParametrizationList))
    hidden = {inner for part in lists for inner in part.modules()}
    return ((path, part) for path, part in module.named_modules() if part not in hidden)


def _in_order(module: nn.Module) -> Iterator[nn.Module]:
    """The layers of a plain `nn.Sequential`, and of any within it."""
    if type(module) is nn.Sequential and not forward_pre_hooks(module):
        for layer in module:
            yield from _in_order(layer)
    else:
        yield module


def _is_stepwise(layer: nn.Module) -> bool:
    if type(layer) is nn.Flatten:
        return layer.start_dim >= 2
    norms = (part for part in layer.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d))
    if not all(norm.track_running_stats for norm in norms):  # such a norm would take its statistics from the window
        return False
    is_single = not isinstance(layer, Neurons) or isinstance(layer.output, str)
    return is_single and type_before_parametrizations(layer) in _STEPWISE
