"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "sim": ("snn.execution.command:sim", "simulate a bundle or a checkpoint on bound inputs"),
    "replay": ("snn.execution.command:replay", "rerun a stored simulation and compare the results"),
    "inspect": ("snn.execution.command:inspect", "check a bundle or a checkpoint and print its report"),
    "profile": ("snn.execution.profile_command:main", "count a network's operations, sparsity, size and energy"),
    "plot": ("snn.plot.command:main", "draw a run's spikes or learning curves"),
}
