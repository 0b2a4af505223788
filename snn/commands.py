"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {}
