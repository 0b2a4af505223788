"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "demo": ("snn.recipes.demo:main", "train a PING network on handwritten digits"),
}
