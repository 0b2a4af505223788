"""For export: which of our cells NIR has, and their constants in its terms."""

from typing import Any

import numpy as np
import torch

from snn.dynamics import CUBA_LIF, IF, Leaky, LeakyIntegrator
from snn.errors import SnnError
from snn.graph import Population, Projection
from snn.graph.links import padded
from snn.graph.shapes import for_each_cell
from snn.model import Model
from snn.nir.conventions import Clock, nudged, share_of, tau_steps_of
from snn.units import nearest_steps


def per_cell(model: Model, element: Population | Projection, name: str) -> np.ndarray:
    """The present value of a neuron's or a synapse's constant, or of a projection's "bias", for each cell."""
    dynamics = element.neuron if isinstance(element, Population) else element.synapse
    if f"{element.id}.{name}" in model.bundle.graph.parameters:
        values = model.constant(f"{element.id}.{name}").detach().cpu().double()
    else:
        values = torch.tensor(dynamics.value(name), device="cpu")
    if name == "bias" and isinstance(element, Projection):
        values = padded(element, values)
    return np.broadcast_to(for_each_cell(values, element.size).numpy(), element.size)


def check_cells(model: Model, population: Population) -> None:
    """Refuses cells that no NIR node describes."""
    neuron: Any = population.neuron
    if type(neuron) is CUBA_LIF:
        lacking = {
            "refractory period": nearest_steps(neuron.value("refractory"), model.bundle.graph.dt_ms).any(),
            "subtractive reset": neuron.reset != "hard",
            "membrane noise": not neuron.always("noise_mv", 0),
        }
    elif type(neuron) is LeakyIntegrator:
        soft = "soft reset, which MeanVoltage uses; choose signals before it with outputs="
        lacking = {soft: neuron.soft_reset_threshold is not None}
    elif type(neuron) in (Leaky, IF):
        lossless = per_cell(model, population, "beta") == 1 if type(neuron) is Leaky else np.ones(1, bool)
        lacking = {
            "layer in which only some cells have beta=1": lossless.any() and not lossless.all(),
            "subtractive reset; only reset='hard' can be exported": population.spiking and neuron.reset != "hard",
        }
    else:
        known = "CUBA_LIF, LeakyIntegrator, Leaky and IF"
        lacking = {f"{type(neuron).__name__} neuron; only {known} can be exported": True}
    if any(lacking.values()):
        features = " and no ".join(feature for feature, used in lacking.items() if used)
        raise SnnError(f"cannot export population {population.id!r}: NIR has no {features}")


def membrane(
    model: Model, population: Population, clock: Clock
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The fields of the cells' node; the mV that 1 nA adds in a step; and the mV that each step adds anyway."""

    def constant(key: str) -> np.ndarray:
        return per_cell(model, population, key)

    neuron, zero, one = population.neuron, np.zeros(population.size), np.ones(population.size)
    if isinstance(neuron, Leaky | IF):
        share = 1 - constant("beta") if isinstance(neuron, Leaky) else zero
        values = {"v_threshold": constant("threshold"), "v_reset": zero} if population.spiking else {}
        if not share.any():
            return values | {"r": one / clock.dt_s}, one, zero
        return values | {"v_leak": zero, "tau": clock.tau_s(tau_steps_of(share)), "r": 1 / share}, one, zero

    # NIR has no starting state, so the starting voltage becomes v_leak and the difference becomes a bias.
    tau = constant("tau_mem" if isinstance(neuron, CUBA_LIF) else "tau") / model.bundle.graph.dt_ms
    share = share_of(tau)
    if isinstance(neuron, CUBA_LIF):
        start = constant("resting_mv" if neuron.initial_voltage_mv is None else "initial_voltage_mv")
        rest, gain = constant("resting_mv"), share * constant("tau_mem") / constant("capacitance_nf")
    else:
        start, rest, gain = constant("initial_voltage"), zero, share
    values = {"v_leak": start}
    if population.spiking:  # only spikes leave, so voltages can count from the start, as snnTorch requires
        values = {"v_leak": zero, "v_reset": constant("reset_mv") - start}
        values["v_threshold"] = nudged(constant("threshold_mv") - start, -1)
    values |= {"tau": clock.tau_s(tau), "r": 1 / share}
    return values, gain, share * (rest - start) + gain * constant("bias_na")
