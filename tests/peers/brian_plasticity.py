"""Plasticity rules in Brian2, driven by fixed spike trains. Nothing here imports snn, so these are independent oracles.

Spike trains are (steps, cells) arrays of zeros and ones. `edges` is a pair of arrays, the source and the target of each
connection, and results follow its order. `weights` and `delays_ms` are one number, or one for each connection.

A source's spike at step k reaches its connections at step k + delay, and only then do the rules see it. A target's
spike reaches them at once. Within a step, the sources' spikes act before the targets', so a pair that meets at the
connection potentiates. Each connection has its own traces, which decay exactly between events and rise by 1 at a spike.
"""

import numpy as np

from benchmarks.brian_import import brian2 as b2

b2.prefs.codegen.target = "numpy"

_TRACES = """
w : 1
dsource_trace/dt = -source_trace / tau_source : 1 (event-driven)
dtarget_trace/dt = -target_trace / tau_target : 1 (event-driven)
"""


def additive_stdp(pre, post, edges, weights, *, dt_ms, delays_ms=0.0, tau_pre_ms=20.0, tau_post_ms=20.0, **amplitudes):
    """The final weights under the rule of Song et al. (2000), given `a_plus`, `a_minus` and `w_max`.

    All three are positive, in the weight's unit. Song's are 0.01 w_max, 0.0105 w_max and 0.01.
    """
    changes = "-a_minus * target_trace", "a_plus * source_trace"
    return _final_weights(pre, post, edges, weights, dt_ms, delays_ms, (tau_pre_ms, tau_post_ms), changes, amplitudes)


def multiplicative_stdp(
    pre, post, edges, weights, *, dt_ms, delays_ms=0.0, tau_pre_ms=20.0, tau_post_ms=20.0, **amplitudes
):
    """As `additive_stdp`, with soft bounds: depression scales by w / w_max, and potentiation by 1 - w / w_max."""
    changes = "-a_minus * w / w_max * target_trace", "a_plus * (1 - w / w_max) * source_trace"
    return _final_weights(pre, post, edges, weights, dt_ms, delays_ms, (tau_pre_ms, tau_post_ms), changes, amplitudes)


def inhibitory_stdp(
    pre, post, edges, weights, *, dt_ms, delays_ms=0.0, tau_ms=20.0, rate=0.01, target_hz=3.0, w_max=100.0
):
    """The final weights under the rule of Vogels et al. (2011). `rate` and `w_max` are in the weight's unit."""
    constants = {"eta": rate, "alpha": 2 * target_hz * tau_ms / 1000, "w_max": w_max}
    changes = "eta * (target_trace - alpha)", "eta * source_trace"
    return _final_weights(pre, post, edges, weights, dt_ms, delays_ms, (tau_ms, tau_ms), changes, constants)


def tsodyks_markram(pre, edges, weights, *, dt_ms, delays_ms=0.0, U=0.5, tau_rec_ms=800.0, tau_fac_ms=0.0):
    """What each target receives at each step, as (steps, targets). With `tau_fac_ms=0`, there is no facilitation."""
    dt = dt_ms * b2.ms
    sources, targets = _generator(pre, dt), b2.NeuronGroup(int(np.max(edges[1])) + 1, "received : 1", dt=dt)
    targets.run_regularly("received = 0", when="start")
    synapses = b2.Synapses(
        sources,
        targets,
        "w : 1\ndx/dt = (1 - x) / tau_rec : 1 (event-driven)\n"
        + ("du/dt = -u / tau_fac : 1 (event-driven)" if tau_fac_ms else "u : 1"),
        on_pre=("u += U * (1 - u)" if tau_fac_ms else "u = U") + "\nreceived_post += w * u * x\nx -= u * x",
        namespace={"U": U, "tau_rec": tau_rec_ms * b2.ms, "tau_fac": tau_fac_ms * b2.ms},
        dt=dt,
    )
    _connect(synapses, edges, weights, delays_ms)
    synapses.x = 1
    monitor = b2.StateMonitor(targets, "received", record=True, when="end", dt=dt)
    b2.Network(sources, targets, synapses, monitor).run(len(pre) * dt, namespace={})
    return np.array(monitor.received[:]).T


def _final_weights(pre, post, edges, weights, dt_ms, delays_ms, taus_ms, changes, constants):
    """`changes` are what a source's spike and a target's spike add to the weight, which stays within 0 and w_max."""
    dt = dt_ms * b2.ms
    sources, targets = _generator(pre, dt), _generator(post, dt)
    synapses = b2.Synapses(
        sources,
        targets,
        _TRACES,
        on_pre=f"source_trace += 1\nw = clip(w + ({changes[0]}), 0, w_max)",
        on_post=f"target_trace += 1\nw = clip(w + ({changes[1]}), 0, w_max)",
        namespace={"tau_source": taus_ms[0] * b2.ms, "tau_target": taus_ms[1] * b2.ms, **constants},
        dt=dt,
    )
    _connect(synapses, edges, weights, delays_ms)
    b2.Network(sources, targets, synapses).run(len(pre) * dt, namespace={})
    return np.array(synapses.w[:])


def _generator(spikes, dt):
    spikes = np.asarray(spikes)
    steps, cells = np.nonzero(spikes)
    return b2.SpikeGeneratorGroup(spikes.shape[1], cells, steps * dt, dt=dt)


def _connect(synapses, edges, weights, delays_ms):
    synapses.connect(i=np.asarray(edges[0]), j=np.asarray(edges[1]))
    synapses.w = np.asarray(weights, dtype=float)
    synapses.delay = np.asarray(delays_ms, dtype=float) * b2.ms
