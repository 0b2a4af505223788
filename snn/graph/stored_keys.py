"""Version 1 of the stored formats: each type of record, and the keys that it always has.

These names are in users' files and in their digests, so a row never changes, whatever becomes of the classes. A field
that is added to a class later is not listed here. It is written only when it differs from its default, so that it
changes no digest. A new type of record gets a new row.
"""

_OBJECTIVE = ("prediction", "target", "weight", "mask")

RECORD_KEYS: dict[str, tuple[str, ...]] = {
    # The records of graph.json, by their "type".
    "Graph": (
        *("name", "dt_ms"),
        *("inputs", "populations", "projections", "operations", "parameters", "outputs", "observables"),
    ),
    "Input": ("id", "shape", "signal_type", "unit"),
    "Population": ("id", "size", "neuron", "ports"),
    "Projection": (
        *("id", "source", "target", "port", "size", "synapse", "weight"),
        *("delay_ms", "enabled", "connection", "delay_steps"),
    ),
    "Operation": ("id", "kind", "source", "shape", "unit", "weight", "mask", "duration_s"),
    "Parameter": (
        *("id", "shape", "unit", "initializer", "constraint"),
        *("mask", "trainable", "is_constant", "logarithmic"),
    ),
    "Signal": ("owner", "port", "shape", "unit", "signal_type"),
    "Normal": ("scaling", "mean", "std"),
    "LowerClampedNormal": ("scaling", "mean", "std", "initial_zero_fraction", "zeroing"),
    "Uniform": ("scaling", "low", "high"),
    "Constant": ("scaling", "value"),
    "Zeros": ("scaling",),
    "Given": ("scaling", "values"),
    "Bounds": ("low", "high"),
    "NonNegative": (),
    "GivenNumber": ("value",),
    "Sparse": ("sources", "targets", "rule", "seed", "skip_autapses"),
    "FixedProbability": ("p",),
    "FixedIndegree": ("k",),
    "FixedTotal": ("n",),
    "OneToOne": (),
    "Edges": ("sources", "targets"),
    "Background": ("sources", "targets", "rate_hz", "dt_ms", "salt"),
    "Delays": ("times", "seed", "least_steps"),
    "Conv2d": ("kernel_size", "stride", "padding", "dilation", "groups"),
    "Convolution": ("sources", "targets", "window", "source_shape", "out_shape", "skip_autapses"),
    "Pooling": ("operation", "size", "stride"),
    "Slice": ("indices", "width"),
    "Injection": ("id", "target", "stimulus", "cells"),
    "Step": ("start", "stop", "amplitude"),
    "Ramp": ("start", "stop", "initial", "final"),
    "Sinusoid": ("start", "stop", "amplitude", "frequency", "offset", "phase"),
    "Sampled": ("start", "stop", "values", "interval", "scale"),
    # The records of training.json. Objectives and schedules name their type under "kind".
    "recipe": (
        *("objectives", "parameter_groups", "optimizer", "regularizers", "stop_gradients"),
        *("epochs", "gradient_clip", "surrogate", "presentation_ms", "schedule"),
    ),
    "cross_entropy": _OBJECTIVE,
    "poisson": _OBJECTIVE,
    "mean_squared_error": _OBJECTIVE,
    "parameter_group": ("parameters", "name", "lr", "frozen"),
    "adamw": ("lr", "betas", "eps", "weight_decay", "amsgrad"),
    "spike_budget": ("signals", "ceiling_hz", "strength"),
    "cosine": ("epochs", "warmup_epochs", "floor"),
    "step": ("gamma", "every"),
    "delay_smoothing": ("width_ms", "epochs"),
    "rate_target": ("signals", "strength", "target_hz", "floor_hz", "ceiling_hz"),
    "one_cycle": ("epochs", "rise", "start", "floor"),
    "slope_annealing": ("start", "end", "epochs"),
    # The interventions in a simulation's metrics.json, by their "kind".
    "drop_spikes": ("population_id", "probability", "seed"),
    "add_poisson_spikes": ("population_id", "rate_hz", "seed"),
    "freeze_weights": ("projection_id",),
    "scale_projection": ("projection_id", "factor"),
    # Part of a training run's execution protocol.
    "augmentation": ("max_shift_steps", "channel_dropout", "seed"),
}

_LIF = (
    *("tau_mem", "capacitance_nf", "resting_mv", "threshold_mv", "reset_mv", "initial_voltage_mv"),
    *("refractory", "reset", "bias_na", "noise_mv", "voltage_grad_dampen"),
)
_REVERSALS = ("excitatory_reversal_mv", "inhibitory_reversal_mv")
_CONDUCTANCE_LIF = (*_LIF, "leak_us", *_REVERSALS, "floor_mv")
_ADAPTATION_CURRENT = ("tau_adapt", "coupling_us", "increment_na")

MODEL_KEYWORDS: dict[str, dict[str, tuple[str, ...]]] = {
    "neuron": {
        "cuba_lif": _LIF,
        "coba_lif": _CONDUCTANCE_LIF,
        "leaky_integrator": ("tau", "soft_reset_threshold", "surrogate_slope", "initial_voltage", "bias_na"),
        "alif": (*_LIF, "tau_adapt", "adaptation_mv"),
        "adlif": (*_LIF, *_ADAPTATION_CURRENT),
        "adex": (*_CONDUCTANCE_LIF, *_ADAPTATION_CURRENT, "onset_mv", "sharpness_mv"),
        "izhikevich": ("a", "b", "c", "d", "threshold_mv", "initial_voltage_mv", "bias_na", "noise", *_REVERSALS),
        "leaky": ("threshold", "reset", "beta"),
        "if": ("threshold", "reset"),
    },
    "synapse": {
        "exponential_current": ("tau",),
        "ampa": ("tau",),
        "gaba": ("tau",),
        "delta": (),
        "direct": (),
        "impulse": (),
        "double_exponential": ("tau_rise", "tau_decay"),
        "double_exponential_current": ("tau_rise", "tau_decay"),
        "nmda": ("tau_rise", "tau_decay", "magnesium_mm"),
    },
    "plasticity": {
        "stdp": ("tau_pre", "tau_post", "a_plus", "a_minus", "w_max", "multiplicative"),
        "inhibitory_stdp": ("tau", "rate", "target_hz", "w_max"),
    },
    "short_term": {"tsodyks_markram": ("U", "tau_rec", "tau_fac")},
    "surrogate": {
        "fast_sigmoid": ("slope", "gain"),
        "arctan": ("slope", "gain"),
        "triangle": ("slope", "gain"),
        "boxcar": ("slope", "gain"),
    },
}
"""The keywords of each built-in model, by its role and its registered name."""
