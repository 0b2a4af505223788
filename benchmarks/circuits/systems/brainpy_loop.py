"""BrainPy's jitted `for_loop`, with brainevent's event-driven CSR product, in float32.

The cells are written out, without units or surrogate gradients. Spikes are only counted, since BrainPy would record
them as a dense array.
"""

import brainevent
import brainpy
import brainstate
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.circuits.models import DT_MS, Brunel, TwoPopulations, VogelsAbbott, steps_in
from benchmarks.circuits.simulation import Schedule, Simulated, Stopwatch, run_windows


class _Cells(brainpy.state.Dynamics):
    """What the two models share: the connections, and firing with a refractory period."""

    def __init__(self, model: TwoPopulations, voltages: np.ndarray, reset: float) -> None:
        super().__init__(model.cells)
        self.model, self.reset = model, reset
        self.v = brainstate.HiddenState(jnp.asarray(voltages, jnp.float32))
        self.held = brainstate.HiddenState(jnp.zeros(model.cells, jnp.int32))
        self.counts = brainstate.HiddenState(jnp.zeros(model.cells, jnp.int32))
        # One product serves both populations, because each call of an operator has a fixed cost.
        excitatory, inhibitory = (model.connections(name) for name in "EI")
        targets = np.concatenate([excitatory.indices, inhibitory.indices + model.cells])
        starts = np.concatenate([excitatory.indptr, inhibitory.indptr[1:] + len(excitatory.indices)])
        parts = jnp.ones(1), jnp.asarray(targets), jnp.asarray(starts)
        self.matrix = brainevent.CSR(parts, shape=(model.cells, 2 * model.cells))

    def deliver(self, spikes: jax.Array) -> dict[str, jax.Array]:
        """How many spikes each cell receives from each population."""
        return dict(zip("EI", jnp.split(brainevent.BinaryArray(spikes) @ self.matrix, 2), strict=True))

    def fire(self, v: jax.Array) -> jax.Array:
        free = self.held.value == 0
        spikes = free & (v >= self.model.threshold)
        self.v.value = jnp.where(free & ~spikes, v, self.reset)
        self.held.value = jnp.where(spikes, steps_in(self.model.refractory), jnp.maximum(self.held.value - 1, 0))
        self.counts.value += spikes
        return spikes


class _Brunel(_Cells):
    def __init__(self, model: Brunel) -> None:
        super().__init__(model, np.zeros(model.cells), model.reset)
        self.ring = brainstate.HiddenState(jnp.zeros((steps_in(model.delay), model.cells), bool))
        self.key = jax.random.key(model.seed)

    def background(self, step: jax.Array) -> jax.Array:
        """Poisson counts, by inverting their distribution. The model is then three times as fast as with JAX's own."""
        chance = jax.random.uniform(jax.random.fold_in(self.key, step), (self.model.cells,))
        return sum((chance > bound).astype(jnp.float32) for bound in self.model.background_bounds)

    def update(self, step: jax.Array) -> None:
        model, slot = self.model, step % len(self.ring.value)
        arriving = self.deliver(self.ring.value[slot])
        jump = model.jumps["E"] * (arriving["E"] + self.background(step)) + model.jumps["I"] * arriving["I"]
        spikes = self.fire(self.v.value * np.exp(-DT_MS / model.tau_mem) + jump)
        self.ring.value = self.ring.value.at[slot].set(spikes)


class _VogelsAbbott(_Cells):
    def __init__(self, model: VogelsAbbott) -> None:
        super().__init__(model, model.starting_voltages(), model.rest)
        self.spikes = brainstate.HiddenState(jnp.zeros(model.cells, bool))
        self.g = {name: brainstate.HiddenState(jnp.zeros(model.cells)) for name in "EI"}

    def update(self, step: jax.Array) -> None:
        model, v = self.model, self.v.value
        current = model.leak * (model.rest - v) + model.current
        for name, arriving in self.deliver(self.spikes.value).items():
            g = self.g[name]
            g.value = g.value * np.exp(-DT_MS / model.taus[name]) + model.weights[name] * arriving
            current += g.value * (model.reversals[name] - v)
        self.spikes.value = self.fire(v + current * (DT_MS / model.capacitance))


def simulate(model: Brunel | VogelsAbbott, schedule: Schedule, threads: int, device: str) -> Simulated:
    watch = Stopwatch()
    cells = _Brunel(model) if isinstance(model, Brunel) else _VogelsAbbott(model)
    # The loop is compiled for one length, of which every stretch is a multiple.
    length, done = int(np.gcd(steps_in(schedule.settle_ms), steps_in(schedule.window_ms))), 0

    @brainstate.transform.jit
    def run(first: int) -> None:
        brainstate.transform.for_loop(cells.update, first + jnp.arange(length))

    def advance(duration_ms: float) -> np.ndarray:
        nonlocal done
        cells.counts.value = jnp.zeros_like(cells.counts.value)
        for _ in range(steps_in(duration_ms) // length):
            run(done)
            done += length
        return np.add.reduceat(np.asarray(cells.counts.value), [0, model.sizes["E"]])

    run.compile(0)
    build_s = watch.end_build()
    return Simulated("jitted loop, spikes counted", build_s, *run_windows(advance, schedule))
