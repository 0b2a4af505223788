"""Additive STDP as a user would copy it."""

import snn


class CopiedSTDP(snn.Plasticity, name="copied_stdp"):
    tau_pre: snn.Quantity = snn.constant(20 * snn.ms)
    tau_post: snn.Quantity = snn.constant(20 * snn.ms)
    a_plus: snn.Quantity = snn.constant(unit="weight")
    a_minus: snn.Quantity = snn.constant(unit="weight")
    w_max: snn.Quantity = snn.constant(unit="weight")

    def source_traces(self, c):
        return {"trace": c.tau_pre}

    def target_traces(self, c):
        return {"trace": c.tau_post}

    def on_source_spike(self, weight, source, target, c):
        return (weight - c.a_minus * target.trace * source.spikes).clamp(min=0)

    def on_target_spike(self, weight, source, target, c):
        return (weight + c.a_plus * source.trace * target.spikes).minimum(c.w_max)
