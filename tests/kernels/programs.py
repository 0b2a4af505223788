"""Small programs written straight against the kernels, and a way to compare backends on them."""

import random
from dataclasses import dataclass, replace

import torch

from snn.kernels import Group, Identity, Link, Program, scan


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        ctx.save_for_backward(u)
        return (u >= 0).to(u.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * 0.5 / (1 + 4 * ctx.saved_tensors[0].abs()) ** 2


def lif(name, size, learned=False):
    """Halving leaks and weights on a binary grid keep every sum exact, so no backend can flip a spike."""

    def step(state, drives, c):
        u = state["v"] * (1 - c[f"{name}.leak"]) + sum(drives.values())
        s = Spike.apply(u - c["threshold"])
        v = torch.where(s.bool(), 0.0, u)
        return {"v": v, "count": state["count"] + s}, {f"{name}.s": s, f"{name}.v": v}

    fixed = {"threshold": torch.tensor(1.0)} | ({} if learned else {f"{name}.leak": torch.tensor(0.5)})
    signals = (f"{name}.s", f"{name}.v")
    return Group(size, step, ("v", "count"), signals, fixed, (f"{name}.leak",) * learned)


def smooth(name, size):
    """A rate unit whose drives have different cotangents, with a learned time constant."""

    def step(state, drives, c):
        decay = torch.exp(-1 / c[f"{name}.tau"])
        total = sum(drive * (1 + 0.25 * i * state["h"]) for i, drive in enumerate(drives.values()))
        h = decay * state["h"] + (1 - decay) * torch.tanh(total + state["h"] * 0.1)
        return {"h": h}, {f"{name}.h": h}

    return Group(size, step, ("h",), (f"{name}.h",), learned=(f"{name}.tau",))


@dataclass
class Case:
    program: Program
    inputs: dict
    weights: dict
    learned: dict
    state: dict
    history: dict

    def to(self, device, grad=True):
        def moved(tensors):
            return {k: x.detach().to(device).requires_grad_(grad and x.is_floating_point()) for k, x in tensors.items()}

        parts = ("inputs", "weights", "learned", "state", "history")
        return replace(self, **{part: moved(getattr(self, part)) for part in parts})

    def run(self, backend, **options):
        return scan(
            self.program, self.inputs, self.weights, self.learned, self.state, self.history, backend=backend, **options
        )

    def everything(self, backend, device="cpu", run=run, **options):
        """Every result, and the gradient of a random mixture of them for everything that can have one."""
        case = self.to(device)
        result = run(case, backend, **options)
        result = result._replace(state={name: torch.stack(x) for name, x in result.state.items() if x})
        found = {(part, k): x for part, values in result._asdict().items() for k, x in sorted(values.items())}
        generator = torch.Generator().manual_seed(0)
        sum((x * torch.randn(x.shape, generator=generator).to(device)).sum() for x in found.values()).backward()
        for part in ("inputs", "weights", "learned", "state", "history"):
            for k, x in getattr(case, part).items():
                if x.requires_grad:
                    found[f"d_{part}", k] = torch.zeros_like(x) if x.grad is None else x.grad
        return {key: x.detach().cpu() for key, x in found.items()}


def fill(program, steps, batch, seed=0, density=0.2, continuous=()):
    """Random tensors for a program."""
    generator = torch.Generator().manual_seed(seed)

    def grid(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale * 64).round() / 64

    def spikes(*shape):
        return torch.rand(shape, generator=generator) < density

    inputs = {k: (grid if k in continuous else spikes)(steps, batch, n) for k, n in program.inputs.items()}
    weights = {
        name: grid(*shape, scale=1.5 / program.widths[program.links[name].source] ** 0.5)
        for name, shape in program.weight_shapes.items()
    }
    learned = {
        k: torch.full((g.size,), 0.5) if k.endswith("leak") else 2 + torch.rand(g.size, generator=generator)
        for g in program.groups.values()
        for k in g.learned
    }
    state = {name: grid(len(g.states), batch, g.size, scale=0.3) for name, g in program.groups.items()}
    history = {s: spikes(lag, batch, program.widths[s]).float() for s, lag in program.lags.items() if lag}
    return Case(program, inputs, weights, learned, state, history)


def layer(inputs, size, delay=None, recorded=("a.s",)):
    """One LIF group, recurrent if it has a delay."""
    links = {"in": Link("x", "a")} | ({"loop": Link("a.s", "a", delay)} if delay else {})
    return Program({"x": inputs}, {"a": lif("a", size)}, links, recorded)


def random_case(seed, steps=9, batches=(1, 3, 17)):
    """Spiking groups wired anyhow, feeding rate groups wired anyhow, with odd sizes and delays."""
    rng = random.Random(seed)
    spiking = {name: lif(name, rng.choice([1, 7, 16, 19, 33]), rng.random() < 0.5) for name in "ab"}
    rates = {name: smooth(name, rng.choice([1, 5, 18])) for name in "cd"}
    links = {"xa": Link("x", "a", rng.choice([0, 2])), "yb": Link("y", "b", rng.choice([0, 1]))}
    links |= {"ac": Link(rng.choice(["a.s", "a.v"]), "c", rng.choice([0, 3])), "zd": Link("z", "d", kind=Identity())}
    for names, signal in (("ab", "s"), ("cd", "h")):
        for source in names:
            for target in names:
                if rng.random() < 0.65:
                    delay = rng.choice([0, 0, 2] if source < target else [1, 1, 3, 12])
                    links[source + target] = Link(f"{source}.{signal}", target, delay)
    inputs = {"x": rng.choice([1, 13, 70]), "y": rng.choice([3, 20]), "z": rates["d"].size}
    program = Program(inputs, spiking | rates, links, ("a.s", "b.v", "d.h"))
    return fill(program, steps, rng.choice(batches), seed, continuous=("y", "z"))


def assert_agree(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for key, wanted in expected.items():
        if key[0] in ("recorded", "history") and key[1].endswith(".s"):
            assert torch.equal(found[key], wanted), key
        elif wanted.numel():
            error = (found[key] - wanted).abs().max()
            assert error <= tolerance * wanted.abs().max(), f"{key}: off by {error} in {wanted.abs().max()}"
