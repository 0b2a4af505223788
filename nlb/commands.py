"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "nlb": ("snn.nlb.cli:main", "prepare, fit, predict and score for the Neural Latents Benchmark"),
}
