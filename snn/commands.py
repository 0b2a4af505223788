"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "sim": ("snn.execution.sim_command:main", "simulate a bundle or a checkpoint on bound inputs"),
    "replay": ("snn.execution.replay_command:main", "rerun a stored simulation and compare the results"),
    "inspect": ("snn.execution.inspect_command:main", "check and describe a run folder, a bundle or a checkpoint"),
    "profile": ("snn.execution.profile_command:main", "count a network's operations, sparsity, size and energy"),
    "plot": ("snn.plot.command:main", "draw a run's spikes or learning curves"),
}
