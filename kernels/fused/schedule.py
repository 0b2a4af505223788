"""Lays a program out as a forward and a backward pass, with only the work that the wanted gradients need."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from snn.kernels.fused.padding import padded
from snn.kernels.fused.passes import Buffer, Holds, Pass, Product, Stage, Update, View, WeightGradient, WeightUpdate
from snn.kernels.fused.plasticity import traced_rules
from snn.kernels.links import Identity
from snn.kernels.program import Key, Link, Name, Program, Role
from snn.kernels.tracing.pointwise import Rules
from snn.kernels.tracing.tables import Table
from snn.kernels.tracing.trace import trace

_SCRATCH = (Holds.DRIVE, Holds.D_SIGNAL, Holds.D_DRIVE)


class Needs(NamedTuple):
    """What gradients are wanted for."""

    groups: frozenset[Name] = frozenset()
    links: frozenset[Name] = frozenset()
    inputs: frozenset[Name] = frozenset()


class Schedule:
    """A program's traced rules and its passes. It holds no reference to the program, whose life it shares."""

    def __init__(self, program: Program) -> None:
        self.program = program = Program(
            program.inputs, program.groups, program.links, program.recorded, program.listed
        )
        self.signals = {name: tuple(s for s, g in program.owners.items() if g == name) for name in program.groups}
        self.rules: dict[Name, Rules] = {
            name: Rules(trace(name, group, program.drives[name], self.signals[name]))
            for name, group in program.groups.items()
        }
        self._alone = {name for name in program.groups if not program.recurrent & {*program.incoming[name]}}
        read = program.linked | {*program.listed}
        self.written_in_place = frozenset(s for s in program.recorded if s not in read and self._is_plain(s))
        """The signals that only their recording needs. Updates write them straight into it, as floats."""
        self._handed = {
            name: link.source
            for name, link in program.links.items()
            if type(link.kind) is Identity
            and link.source in program.inputs
            and link.target in self._alone
            and not program.lags[link.source]
            and program.widths[link.source]
            == padded(program.groups[link.target].size)
            == program.groups[link.target].size
            and [program.drive_of(k) for k in program.links].count(program.drive_of(name)) == 1
        }
        """The links whose drive is an input as it is, with that input."""
        self.drive_inputs = frozenset(self._handed.values())
        """An update can read these where they are, if they are aligned, contiguous floats."""
        # A plasticity rule gathers the signals that it reads as floats.
        gathered = {s for kind in program.plastic.values() for s in (*kind.source_signals, *kind.target_signals)}
        self.binary = self._binary_signals() - self.written_in_place - gathered
        """The signals that the traced steps prove to be 0 or 1. Engines store and multiply these more cheaply."""
        d_drives = {
            drive: Buffer(Holds.D_DRIVE, name, index)
            for name, rules in self.rules.items()
            for drive, index in zip(program.drives[name], rules.d_drive_indices, strict=True)
        }
        self.d_drives = {link: d_drives[program.drive_of(link)] for link in program.links}
        """By link. Links whose drives are simply added have the same gradient, and share its buffer."""
        self.tables = {name: Table(group, self.rules[name]) for name, group in program.groups.items()}
        self.rule_tables: dict[Buffer, Table] = {}
        self._weight_updates = {name: tuple(self._traced_weight_updates(name)) for name in program.plastic}
        self.spare: dict[Buffer, Tensor] = {}
        """The tape of the last backward pass, for the next call to take."""
        self._needs: dict[tuple[Key, ...], Needs] = {}
        self._passes: dict[tuple[Needs, frozenset[Name], bool], Pass] = {}

    def _traced_weight_updates(self, name: Name) -> Iterator[WeightUpdate]:
        """Those of a plastic link. Their tables go into `rule_tables`."""
        link, kind = self.program.links[name], self.program.plastic[name]

        def view(signal: Name, of_source: bool) -> View:
            return View(Buffer(Holds.SIGNAL, signal), self.program.lags[signal] - link.delay * of_source)

        for rule in traced_rules(name, kind):
            table = Buffer(Holds.TABLE, name, 1 if rule.on_source else 2)
            self.rule_tables[table] = rule.table
            spikes = view(link.source if rule.on_source else kind.fired, rule.on_source)
            own = tuple(view(signal, rule.on_source) for signal in rule.own)
            other = tuple(view(signal, not rule.on_source) for signal in rule.other)
            yield WeightUpdate(name, link, rule.on_source, rule.update, spikes, own, other, table)

    def _is_plain(self, signal: Name) -> bool:
        """Whether an update can use the rows of a tensor from outside for this signal: they need no padding."""
        width = self.program.widths[signal]
        return self.program.owners.get(signal) in self._alone and width == padded(width)

    def _binary_signals(self) -> frozenset[Name]:
        program, binary = self.program, set[Name]()
        for name in (name for stage in program.stages for name in stage):
            rule, relayed = self.rules[name].forward, set()
            for drive, node in zip(program.drives[name], rule.feeds, strict=True):
                first, *others = (program.links[k] for k in program.incoming[name] if program.drive_of(k) == drive)
                if not others and first.kind.keeps_spikes and first.source in binary:
                    relayed.add(node)
            binary |= {
                s for s, node in zip(self.signals[name], rule.emits, strict=True) if node.binary or node in relayed
            }
        return frozenset(binary)

    def needs(self, wanted: tuple[Key, ...]) -> Needs:
        """What it takes to get the gradients of these arguments."""
        if wanted not in self._needs:
            links = frozenset(name for role, name in wanted if role is Role.WEIGHT)
            inputs = frozenset(name for role, name in wanted if role is Role.INPUT)
            self._needs[wanted] = Needs(self.program.groups_reached(wanted), links, inputs)
        return self._needs[wanted]

    def forward(self, needs: Needs, in_place: frozenset[Name] = frozenset()) -> Pass:
        """The forward pass, with the tape that `needs` calls for. `in_place` are `drive_inputs` that need no copy."""
        if (key := (needs, in_place, False)) not in self._passes:
            stages = tuple(self._forward_stage(names, needs, in_place) for names in self.program.stages)
            self._passes[key] = self._pass(stages, False)
        return self._passes[key]

    def backward(self, needs: Needs, results: frozenset[Name]) -> Pass:
        """The backward pass, when the signals in `results` get gradients from outside the scan."""
        if (key := (needs, results, True)) not in self._passes:
            wanted = (names for names in reversed(self.program.stages) if names[0] in needs.groups)
            stages = [self._backward_stage(names, needs, results) for names in wanted]
            emitted = self._emitted_inputs(needs).values()
            for d_input in (Buffer(Holds.D_INPUT, name) for name in self.program.inputs if name in needs.inputs):
                stages += [] if d_input in emitted else [Stage(self._transposes(d_input, results))]
            self._passes[key] = self._pass(tuple(stages), True)
        return self._passes[key]

    def _emitted_inputs(self, needs: Needs) -> dict[Buffer, Buffer]:
        """The drives' gradients that are nothing but an input's whole gradient, and are written straight into it."""
        sources, d_drives = [link.source for link in self.program.links.values()], list(self.d_drives.values())
        return {
            self.d_drives[link]: Buffer(Holds.D_INPUT, name)
            for link, name in self._handed.items()
            if name in needs.inputs and sources.count(name) == d_drives.count(self.d_drives[link]) == 1
        }

    def _source(self, link: Link) -> View:
        return View(Buffer(Holds.SIGNAL, link.source), self.program.lags[link.source] - link.delay)

    def _tape(self, name: Name) -> Iterator[View]:
        return (View(Buffer(Holds.TAPE, name), plane=i) for i in range(self.rules[name].tape))

    def _forward_stage(self, names: tuple[Name, ...], needs: Needs, in_place: frozenset[Name]) -> Stage:
        program, before, updates = self.program, [], []
        for name in names:
            rules, taping = self.rules[name], name in needs.groups
            products: list[Product] = []
            for k in sorted(program.incoming[name], key=program.recurrent.__contains__):  # the order that they run in
                link, drive = program.links[k], Buffer(Holds.DRIVE, program.drive_of(k))
                products.append(Product(k, link, self._source(link), drive, any(p.target == drive for p in products)))
            handed = {p.target: p.source for p in products if p.name in self._handed and p.link.source in in_place}
            before += [p for p in products if p.name not in program.recurrent and p.target not in handed]
            inner = tuple(product for product in products if product.name in program.recurrent)
            drives = (Buffer(Holds.DRIVE, drive) for drive in program.drives[name])
            feeds = tuple(handed.get(drive, View(drive)) for drive in drives)
            emits = [View(Buffer(Holds.SIGNAL, s), program.lags[s]) for s in self.signals[name]]
            emits += self._tape(name) if taping else ()
            learning = tuple(update for k in program.incoming[name] for update in self._weight_updates.get(k, ()))
            updates.append(
                Update(name, inner, rules.taping if taping else rules.forward, feeds, tuple(emits), learning)
            )
        return Stage(tuple(before), tuple(updates))

    def _transposes(self, target: Buffer, results: frozenset[Name]) -> tuple[Product, ...]:
        """The products that sum a signal's gradient: from outside, from later stages, and last from its own stage."""
        program, signal, products = self.program, target.name, []
        if signal in results:
            outside = Buffer(Holds.D_RESULT, signal)
            products.append(Product(outside, Link(signal, outside, kind=Identity()), View(outside), target))
        for name in sorted(program.links, key=program.recurrent.__contains__):
            if (link := program.links[name]).source == signal:
                at = None if link.kind.linear else View(Buffer(Holds.SIGNAL, signal), program.lags[signal])
                products.append(Product(name, link, View(self.d_drives[name], link.delay), target, bool(products), at))
        return tuple(products)

    def _backward_stage(self, names: tuple[Name, ...], needs: Needs, results: frozenset[Name]) -> Stage:
        program, before, updates, after = self.program, [], [], []
        for name in reversed(names):
            targets = [Buffer(Holds.D_SIGNAL, signal) for signal in self.signals[name]]
            handed = {
                t: View(Buffer(Holds.D_RESULT, t.name)) for t in targets if t.name in results & self.written_in_place
            }
            products = [p for target in targets if target not in handed for p in self._transposes(target, results)]
            before += [product for product in products if product.name not in program.recurrent]
            inner = tuple(product for product in products if product.name in program.recurrent)
            feeds = [View(t) if any(p.target == t for p in products) else handed.get(t) for t in targets]
            rule = self.rules[name].backward
            d_drives = (Buffer(Holds.D_DRIVE, name, index) for index in range(len(rule.emits)))
            emits = tuple(View(self._emitted_inputs(needs).get(d_drive, d_drive)) for d_drive in d_drives)
            updates.append(Update(name, inner, rule, (*feeds, *self._tape(name)), emits))
            links = {k: program.links[k] for k in program.incoming[name] if k in needs.links}
            after += [WeightGradient(k, link, self._source(link), self.d_drives[k]) for k, link in links.items()]
        return Stage(tuple(before), tuple(updates), tuple(after))

    def _pass(self, stages: tuple[Stage, ...], backward: bool) -> Pass:
        program = self.program
        driven = {drive: name for name, drives in program.drives.items() for drive in drives}

        def width(buffer: Buffer) -> int:
            if buffer.holds in (Holds.SIGNAL, Holds.D_RESULT, Holds.D_INPUT, Holds.D_SIGNAL):
                return program.widths[buffer.name]
            group = driven[buffer.name] if buffer.holds is Holds.DRIVE else buffer.name
            return program.groups[group].size

        widths = {buffer: width(buffer) for stage in stages for buffer in stage.buffers()}
        scratch = {buffer: 0 for buffer in widths if buffer.holds in _SCRATCH}
        for name, d_drive in self.d_drives.items():
            if d_drive in scratch:
                scratch[d_drive] = max(scratch[d_drive], program.links[name].longest_delay)
        return Pass(stages, backward, widths, scratch, frozenset(Buffer(Holds.SIGNAL, s) for s in self.binary))
