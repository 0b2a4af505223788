"""Random programs with plastic links. Traces and weights stay on a binary grid, so every backend has the same bits."""

import random
from dataclasses import replace

import torch

from snn.kernels import Group, Identity, Link, Plastic, Program
from tests.kernels.programs import fill, lif
from tests.kernels.sparse_programs import random_sparse


def on_grid(x):
    return torch.floor(x * 64) / 64


def with_traces(name, size, relay=False):
    """A LIF group, or one that passes its drive on, which also emits a trace from before and after its spike."""
    cells = lif(name, size)

    def step(state, drives, c):
        new, signals = cells.step(state, drives, c)
        if relay:
            signals[f"{name}.s"] = sum(drives.values())
        before = on_grid(state["trace"] * 0.75)
        after = before + signals[f"{name}.s"]
        return new | {"trace": after}, signals | {f"{name}.before": before, f"{name}.after": after}

    signals = (*cells.signals, f"{name}.before", f"{name}.after")
    return Group(size, step, (*cells.states, "trace"), signals, cells.fixed)


def plastic(connections, source, target, frozen=False):
    """A rule that reads both cells at both spikes."""

    def on_source(w, spikes, pre, post, c):
        change = spikes * post[f"{target}.before"] * (1 + pre[f"{source}.before"]) * c["down"]
        return on_grid(w - change + 1 / 64).clamp(-0.25, 1)

    def on_target(w, spikes, pre, post, c):
        return on_grid(w + pre[f"{source}.after"] * (1 - w) * c["up"] - post[f"{target}.before"] / 64).clamp(-0.25, 1)

    rules = (None, None) if frozen else (on_source, on_target)
    signals = (f"{source}.before", f"{source}.after"), (f"{target}.before",)
    constants = {"down": torch.tensor(1 / 16), "up": torch.tensor(1 / 8)}
    return Plastic(connections, f"{target}.s", *rules, *signals, constants)


def plastic_case(seed, steps=12, batches=(1, 3), sizes=(1, 7, 19, 50)):
    """Plastic links from an input, between groups and onto themselves, with static links beside them."""
    rng = random.Random(seed)
    groups = {name: with_traces(name, rng.choice(sizes), relay=name == "r") for name in "rab"}
    inputs = {"x": 9, "counts": groups["r"].size}
    links = {"counts": Link("counts", "r", kind=Identity()), "xa": Link("x", "a"), "xb": Link("x", "b", 1)}
    optional = [("a", "a", [1, 3]), ("a", "b", [0, 2]), ("b", "a", [1, 2]), ("b", "b", [2]), ("r", "b", [0, 1])]
    for source, target, delays in [("r", "a", [0, 2]), *(wire for wire in optional if rng.random() < 0.6)]:
        sources, cells = groups[source].size, groups[target].size
        count = max(min(sources * cells // 2, 8 * cells), 4) * (source == "r" or rng.random() < 0.9)
        kind = random_sparse(rng.getrandbits(32), sources, cells, count, rng.choice([0, 0, 1, 4]))
        if source == "r" or rng.random() < 0.7:
            kind = plastic(kind, source, target, frozen=source != "r" and rng.random() < 0.2)
        links[source + target] = Link(f"{source}.s", target, rng.choice(delays), kind)
    program, batch = Program(inputs, groups, links, ("a.s", "b.v")), rng.choice(batches)
    case = fill(program, steps, batch, seed, density=0.3)
    case.inputs["counts"] = case.inputs["counts"].byte() + case.inputs["counts"].roll(1, 0)  # up to two in a step
    for name in program.plastic:
        case.weights[name] = on_grid(case.weights[name].abs().clamp(max=1))[None]
    return case


def continued(case, result, start):
    """The rest of a case's run, from the result of its first `start` steps."""
    return replace(
        case,
        inputs={name: x[start:] for name, x in case.inputs.items()},
        state={name: torch.stack(x) for name, x in result.state.items()},
        history=result.history,
        weights=case.weights | result.weights,
    )
