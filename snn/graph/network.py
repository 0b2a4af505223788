"""Authoring: a network is declared element by element, and each declaration is checked as it is made."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from snn.dynamics import Learnable, Neuron, Plasticity, Synapse, TsodyksMarkram
from snn.dynamics.keywords import strict_keywords
from snn.dynamics.probe import probe
from snn.errors import SnnError
from snn.graph.connectivity import AllToAll
from snn.graph.convolution import Conv2d, Convolution
from snn.graph.declarations import Declarations, checked_name
from snn.graph.delays import delays_from_keyword
from snn.graph.elements import (
    SYNAPSE_UNITS,
    Injection,
    Input,
    Parameter,
    Population,
    PopulationSlice,
    Port,
    Projection,
    Signal,
    SignalLike,
    checked_dropout,
)
from snn.graph.learned_delays import delay_parameter
from snn.graph.parameters import (
    bias_parameter,
    learnable_constants,
    new_weight,
)
from snn.graph.plasticity import check_plasticity, checked_models
from snn.graph.report import summary
from snn.graph.rules import Rule
from snn.graph.shapes import population_shape
from snn.graph.slices import label
from snn.graph.sparse import Background
from snn.graph.stimuli import Stimulus, as_stimulus
from snn.graph.weights import Bounds
from snn.graph.wiring import choose_connectivity
from snn.settings import checked_seed, derive_seed, flag, whole_number
from snn.storage import check_size
from snn.units import Quantity, ms, scalar


class Network(Declarations):
    """A description of a spiking network. `snn.compile` turns it into a bundle, which `snn.Model` runs."""

    @strict_keywords
    def __init__(self, name: str, *, dt: Quantity = 0.1 * ms) -> None:
        super().__init__(name, dt)

    def __repr__(self) -> str:
        return summary(self.declared())

    @property
    def dt(self) -> Quantity:
        return self.dt_ms * ms

    @strict_keywords
    def input(self, name: str, *, shape: Sequence[str | int], signal_type: str, unit: str = "1") -> Signal:
        """Declares "spikes" or "continuous" data, or a ("time", "batch") "mask".

        Data are shaped ("time", "batch", width), or have more axes, as ("time", "batch", channels, height, width).
        """
        what = self.new(name, "input")
        if signal_type not in ("spikes", "continuous", "mask"):
            raise SnnError(f"{what}: signal_type must be 'spikes', 'continuous' or 'mask', got {signal_type!r}")
        axes = tuple(shape) if isinstance(shape, Sequence) else ()
        if axes[:2] != ("time", "batch") or (len(axes) == 2) != (signal_type == "mask"):
            data = "('time', 'batch', width) or ('time', 'batch', channels, height, width)"
            expected = "('time', 'batch')" if signal_type == "mask" else data
            raise SnnError(f"{what}: a {signal_type} input has shape {expected}, got {shape!r}")
        if not isinstance(unit, str):
            raise SnnError(f"{what}: unit must be text, such as 'nA', got {unit!r}")
        widths = (whole_number(width, f"the width of {what}") for width in axes[2:])
        self.inputs[name] = Input(name, ("time", "batch", *widths), signal_type, unit, network=self)
        return self.inputs[name].signal

    @strict_keywords
    def population(
        self,
        name: str,
        *,
        size: int | None = None,
        shape: Sequence[int] | None = None,
        neuron: Neuron,
        spiking: bool = True,
        seed: int = 0,
    ) -> Population:
        """Adds `size` cells, or cells in a `shape` such as (channels, height, width), which their signals keep.

        With `spiking=False` they never fire or reset. A constant has one value, one for each channel or one for each
        cell. One that is given as a distribution is drawn for each cell, from `seed` and `name`.
        """
        what = self.new(name, "population")
        cells = population_shape(size, shape, what)
        size = math.prod(cells)
        check_size(f"the voltages of {what}", 4 * size)
        spiking = flag(spiking, f"spiking of {what}")
        if not isinstance(neuron, Neuron):
            raise SnnError(f"{what}: expected a neuron, such as snn.CUBA_LIF(), got {neuron!r}")
        neuron = neuron.drawn_for(size, derive_seed(checked_seed(seed, f"the seed of {what}"), name), what)
        with self.all_or_nothing():
            self._add(*learnable_constants(name, neuron, cells, what))
            signals = tuple(signal for signal in probe(neuron).signals if spiking or signal != "spikes")
            self.populations[name] = Population(name, size, neuron, signals, cells if cells[1:] else None, network=self)
        return self.populations[name]

    @strict_keywords
    def connect(
        self,
        source: SignalLike,
        target: Port,
        *,
        name: str,
        synapse: Synapse,
        connectivity: Rule | Conv2d | None = None,
        weight: Any = None,
        constraint: Bounds | Literal["auto"] | None = "auto",
        bias: Any = None,
        trainable: bool = True,
        dropout: float = 0.0,
        delay: Any = None,
        plasticity: Plasticity | None = None,
        modulator: SignalLike | None = None,
        short_term: TsodyksMarkram | None = None,
        mask: Any = None,
        p: float | None = None,
        seed: int = 0,
        allow_autapses: bool = False,
        enabled: bool = True,
        connection: str | None = None,
    ) -> Projection:
        """Connects any signal over time to a population's `.excitatory` or `.inhibitory` port.

        Either may be that of a slice, as in `e[:50].spikes`. Weights, delays and rules then number the slices' cells.

        Args:
            connectivity: A rule such as `FixedIndegree(100)`, whose weight is (connections,), or a `Conv2d`, whose
                weight is [out, in, height, width]. Otherwise the weight is a [source, target] matrix. All but a
                convolution number the cells of a shape in C order.
            weight: A number for every connection, an array or an initialiser, each with or without a unit; a sparse
                [source, target] matrix, which gives the connections too; or a `net.parameter` to share. By default, a
                random draw that makes the target fire.
            constraint: By default `NonNegative()` for a conductance, and for an inhibitory weight that does not start
                negative. Other weights are free.
            bias: True, or starting values, for a learned `<name>.bias` that is added to what arrives at each step. It
                has a value for each target, or for each channel of a convolution.
            trainable: If false, the weight and the bias are frozen.
            dropout: The chance of dropping each source at each step, while the model is in training mode. What is kept
                is scaled by `1 / (1 - dropout)`.
            delay: One time; times shaped like the weight, [source, target] or [source, 1]; or an initialiser with
                units. Each is rounded to the nearest step. On a cycle that is at least one, except for `0 * ms`.
                `Learnable(times, low=, high=)` makes them the parameter `<name>.delay`, in ms, which is not rounded.
            plasticity: A rule such as `STDP`, by which spikes change the weights. They are then state, and not trained.
            modulator: A signal that the rule reads, such as a reward: one value, or one for each cell of the target.
            short_term: Depression and facilitation of each source's spikes.
            mask: A [source, target] array that is true where a connection exists.
            p: Instead of `mask`, the chance that each connection exists, drawn now from `seed` and `name`.
            seed: With `name`, it fixes all that is drawn but the weights: connections, delays and constants.
            allow_autapses: Keep the self-connections of a population that projects to itself.
            enabled: If false, nothing arrives.
            connection: Inferred. "recurrent" or "feedback" gives a projection off any cycle the same least delay.
        """
        what = self.new(name, "projection")
        signal = self._own_part(source, what)
        if not signal.is_sequence or signal.signal_type == "mask":
            raise SnnError(f"{what}: the source must be shaped (time, batch, ...); {signal.id} is {signal.shape}")
        population = self._target(target, synapse, what)
        if connection not in (None, "feedforward", "recurrent", "feedback"):
            raise SnnError(f"{what}: connection must be 'feedforward', 'recurrent' or 'feedback', got {connection!r}")
        seed = derive_seed(checked_seed(seed, f"the seed of {what}"), name)
        allow_autapses = flag(allow_autapses, f"allow_autapses of {what}")
        joined, weight = choose_connectivity(
            signal, population, target.cells, connectivity, weight, mask, p, seed, allow_autapses, what
        )
        convolves, trainable = isinstance(joined, Convolution), flag(trainable, f"trainable of {what}")
        if convolves and not (delay is None or (isinstance(delay, Quantity) and isinstance(delay.value, float))):
            raise SnnError(
                f"the delay of {what}: a convolution takes one fixed time, such as 2 * snn.ms, got {delay!r}"
            )
        more: dict[str, Any] = {"enabled": flag(enabled, f"enabled of {what}"), "connection": connection}
        more["dropout"] = checked_dropout(dropout, what)
        more["source_cells"] = signal.cells
        others, reached = [], (joined.targets,) if target.cells else population.cell_shape
        if offset := bias_parameter(name, bias, reached, synapse, what, by_channel=convolves):
            others.append(replace(offset, trainable=trainable))
            more["bias"] = offset.id
        if isinstance(delay, Learnable):
            others.append(delay_parameter(name, delay, joined, self.dt_ms, what))
            more["learned_delay"] = others[-1].id
        else:
            more["delay_ms"], more["delays"] = delays_from_keyword(delay, joined, self.dt_ms, seed, what)
        if rule := checked_models(plasticity, short_term, SYNAPSE_UNITS[synapse.output], what):
            more["plasticity"], trainable = rule, trainable and isinstance(weight, Parameter)
            if constraint == "auto" and (limits := rule.weight_range()) and not isinstance(weight, Parameter):
                constraint = Bounds(*limits)
        if short_term:  # its state spans the whole source, as a synapse's does the whole target
            cells = (signal.cells.width,) if signal.cells else signal.cell_shape
            more["short_term"] = short_term.drawn_for(math.prod(cells), seed, what)
            others += learnable_constants(name, more["short_term"], cells, what)
        with self.all_or_nothing():
            third = None if modulator is None else self.own(modulator, f"the modulator of {what}")
            more["modulator"] = third and third.id
            projection = self._project(
                name, signal.whole_id, target, synapse, joined, weight, constraint, trainable, seed, what, **more
            )
            check_plasticity(projection, signal, population, joined, third)
            self._add(*others)
        return self.projections[name]

    @strict_keywords
    def poisson(
        self, target: Port, *, name: str, sources: int, rate: Quantity | Stimulus, synapse: Synapse, weight: Any = None
    ) -> Projection:
        """Gives each cell of a population its own background of `sources` Poisson trains, each at `rate`.

        A step may bring any number of events. They are drawn during the run, from the run's seed.

        Args:
            rate: One rate, an array of them as in `inject`, or a stimulus in Hz, such as a `Sinusoid`.
            weight: Of one event, as in `connect`. It is the frozen parameter `<name>.weight`, with a value a cell.
        """
        what = self.new(name, "background")
        population = self._target(target, synapse, what)
        sources = whole_number(sources, f"the sources of {what}", low=0, high=2**53)
        seed, cells, stimulus = derive_seed(name), len(target.cells or ()) or population.size, None
        if isinstance(rate, Stimulus) or np.ndim(getattr(rate, "value", 0)):
            stimulus = as_stimulus(rate, cells, self.dt_ms, "Hz", what)
        rate_hz = stimulus.limits("Hz")[1] if stimulus else scalar(rate, "Hz", f"the rate of {what}")
        background = Background(sources, cells, rate_hz, self.dt_ms, seed, stimulus)
        background.check(what)
        return self._project(name, None, target, synapse, background, weight, "auto", False, seed, what)

    @strict_keywords
    def inject(self, target: Population | PopulationSlice, stimulus: Stimulus | Quantity, *, name: str) -> Injection:
        """Injects a current into a population or a slice: a constant, or a `Step`, `Ramp`, `Sinusoid` or `Sampled`.

        Its numbers may be arrays shaped (cells,), (samples, 1) or (samples, cells). Its times count from the start of
        the first run, also in a run that continues from a state.
        """
        what = self.new(name, "stimulus")
        population, cells = (target.population, target.cells) if isinstance(target, PopulationSlice) else (target, None)
        if not isinstance(population, Population):
            got = f"a port; leave out .{target.name}" if isinstance(target, Port) else repr(target)
            raise SnnError(f"{what}: the target must be a population or a slice of one, got {got}")
        if population.network is not self or population.id not in self.populations:
            raise SnnError(f"{what}: the target {population.id!r} belongs to another network")
        if "current" not in probe(population.neuron).reads:
            raise SnnError(
                f"{what}: population {population.id!r} ({type(population.neuron).__name__}) takes no current"
            )
        stimulus = as_stimulus(stimulus, target.size, self.dt_ms, "nA", what)
        self.injections[name] = Injection(name, population.id, stimulus, cells, network=self)
        return self.injections[name]

    @strict_keywords
    def parameter(
        self, name: str, *, shape: Sequence[int], initializer: Any, unit: str = "1", constraint: Bounds | None = None
    ) -> Parameter:
        """Declares a [source, target] weight that several projections or linear maps can share."""
        what = self.new(name, "parameter")
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise SnnError(f"{what}: expected a shape of (source, target), got {shape!r}")
        sources, targets = (whole_number(size, f"the shape of {what}") for size in shape)
        self._add(new_weight(name, AllToAll(sources, targets), unit, initializer, constraint, what))
        return self.parameters[name]

    @strict_keywords
    def output(self, name: str, signal: SignalLike) -> SignalLike:
        """Returns `signal` from every run, as `run.outputs[name]`."""
        checked_name(name, self.outputs, "output")
        self.outputs[name] = self.own(signal, f"output {name!r}")
        return signal

    @strict_keywords
    def expose(self, *signals: SignalLike, name: str | None = None) -> None:
        """Records signals in `run.recordings`: as `name`, `<name>_0`, `<name>_1`, ..., or `<owner>_<variable>`."""
        if not signals:
            raise SnnError(f"expose({name=}): expected at least one signal")
        with self.all_or_nothing():
            for index, exposed in enumerate(signals):
                signal, part = self.own(exposed, f"expose({name=})"), exposed.signal
                default = f"{part.owner}{label(part.cells)}_{part.variable}"
                key = default if name is None else checked_name(name, (), "observable")
                key += f"_{index}" if name is not None and len(signals) > 1 else ""
                self.observables[checked_name(key, self.observables, "observable")] = signal
