"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "nlb": ("snn.nlb.cli:main", "find the latents of a recording; fit and score the Neural Latents Benchmark"),
}
