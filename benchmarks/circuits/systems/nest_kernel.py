"""NEST, with its most compact synapses and its cheapest cells that fit each model."""

import os

import numpy as np

from benchmarks.circuits.models import DT_MS, Brunel, Circuit, Microcircuit, TwoPopulations, VogelsAbbott
from benchmarks.circuits.simulation import Schedule, Simulated, Stopwatch, run_windows

os.environ["PYNEST_QUIET"] = "1"
import nest

HPC_CELLS = 65_535
"""The most cells on one thread that the synapses ending in `_hpc` can address."""

Populations = dict[str, nest.NodeCollection]


def _join(model: TwoPopulations, cells: nest.NodeCollection, weights: dict[str, float], delay: float) -> Populations:
    """Split `cells` and connect them. All synapses from a population share one stored weight."""
    populations = {"E": cells[: model.sizes["E"]], "I": cells[model.sizes["E"] :]}
    compact = model.cells < HPC_CELLS * nest.local_num_threads
    for name, sources in populations.items():
        nest.CopyModel("static_synapse_hom_w" + "_hpc" * compact, f"from_{name}", {"weight": weights[name]})
        rule = {"rule": "fixed_indegree", "indegree": model.indegrees[name]}
        nest.Connect(sources, cells, rule, {"synapse_model": f"from_{name}", "delay": delay})
    return populations


def _add_background(cells: nest.NodeCollection, rate_hz: float, weight: float, delay: float) -> None:
    """One generator sends each of its targets a train of its own."""
    generator = nest.Create("poisson_generator", params={"rate": rate_hz})
    nest.Connect(generator, cells, syn_spec={"weight": weight, "delay": delay})


def _brunel(model: Brunel) -> Populations:
    constants = {"tau_m": model.tau_mem, "t_ref": model.refractory, "V_th": model.threshold, "V_reset": model.reset}
    cells = nest.Create("iaf_psc_delta", model.cells, {"E_L": 0.0, "V_m": 0.0, **constants})
    _add_background(cells, float(model.background_sources * model.background_hz), model.jump, model.delay)
    return _join(model, cells, model.jumps, model.delay)


def _vogels_abbott(model: VogelsAbbott) -> Populations:
    membrane = {"C_m": model.capacitance, "g_L": model.leak, "E_L": model.rest, "I_e": model.current}
    firing = {"V_th": model.threshold, "V_reset": model.rest, "t_ref": model.refractory}
    excitation = {"E_ex": model.reversals["E"], "tau_syn_ex": model.taus["E"]}
    inhibition = {"E_in": model.reversals["I"], "tau_syn_in": model.taus["I"]}
    cells = nest.Create("iaf_cond_exp", model.cells, membrane | firing | excitation | inhibition)
    cells.V_m = nest.random.uniform(model.rest, model.threshold)
    return _join(model, cells, {"E": model.weights["E"], "I": -model.weights["I"]}, DT_MS)


def _microcircuit(model: Microcircuit) -> Populations:
    membrane = {"C_m": model.capacitance, "tau_m": model.tau_mem, "E_L": model.rest}
    firing = {"V_th": model.threshold, "V_reset": model.rest, "t_ref": model.refractory}
    synapses = {"tau_syn_ex": model.tau_syn, "tau_syn_in": model.tau_syn}
    populations = {}
    for name, layer in model.layers.items():
        cells = populations[name] = nest.Create("iaf_psc_exp", model.sizes[name], membrane | firing | synapses)
        cells.V_m = nest.random.normal(layer.voltage_mean, layer.voltage_sd)
        _add_background(cells, layer.background_sources * model.background_hz, model.unit_weight, model.delay("L4E"))
    # A thread holds at most 2^27 connections of one synapse model. With a copy for each sign, two threads suffice.
    compact = sum(model.sizes.values()) < HPC_CELLS * nest.local_num_threads
    for sign in "EI":
        nest.CopyModel("static_synapse" + "_hpc" * compact, f"from_{sign}")
    for (source, target), total in model.totals.items():
        weight, delay = model.weight(source, target), model.delay(source)
        keep_sign = nest.math.max if weight > 0 else nest.math.min
        synapse = {
            "synapse_model": f"from_{source[-1]}",
            "weight": keep_sign(nest.random.normal(weight, abs(weight) / 10), 0.0),
            "delay": nest.math.max(nest.random.normal(delay, delay / 2), DT_MS),
        }
        nest.Connect(populations[source], populations[target], {"rule": "fixed_total_number", "N": total}, synapse)
    return populations


def _build(model: Circuit, threads: int) -> Populations:
    """Make the network in a fresh kernel."""
    nest.ResetKernel()
    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.set(resolution=DT_MS, local_num_threads=threads, rng_seed=model.seed + 1)
    return {Brunel: _brunel, VogelsAbbott: _vogels_abbott, Microcircuit: _microcircuit}[type(model)](model)


def _counter(cells: nest.NodeCollection) -> nest.NodeCollection:
    """A recorder of the times of all spikes of `cells`, through one relay. Each cell joined to it would cost 32 kB."""
    relay, recorder = nest.Create("parrot_neuron"), nest.Create("spike_recorder")
    synapse = {"delay": nest.min_delay}  # a shorter delay would make the threads meet more often
    nest.Connect(cells, relay, syn_spec=synapse)
    nest.Connect(relay, recorder, syn_spec=synapse)
    return recorder


def simulate(model: Circuit, schedule: Schedule, threads: int, device: str) -> Simulated:
    watch = Stopwatch()
    recorders = [_counter(cells) for cells in _build(model, threads).values()]

    def advance(duration_ms: float) -> np.ndarray:
        before = np.array([recorder.n_events for recorder in recorders])
        nest.Run(float(duration_ms))
        return np.array([recorder.n_events for recorder in recorders]) - before

    with nest.RunManager():
        advance(nest.min_delay)
        build_s = watch.end_build()
        return Simulated("spikes counted", build_s, *run_windows(advance, schedule))


def spikes_of(
    model: Circuit, population: str, settle_ms: float, duration_ms: float, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """The times and the cells of one population's spikes, once the network has settled."""
    cells = _build(model, threads)[population]
    recorder = nest.Create("spike_recorder", params={"start": float(settle_ms)})
    nest.Connect(cells, recorder, syn_spec={"delay": nest.min_delay})
    nest.Simulate(float(settle_ms + duration_ms))
    return np.asarray(recorder.events["times"]), np.asarray(recorder.events["senders"])
