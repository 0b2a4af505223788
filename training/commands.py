"""The subcommands of this folder."""

COMMANDS: dict[str, tuple[str, str]] = {
    "data": ("snn.training.convert.command:main", "convert a dataset to snapshots"),
    "train": ("snn.training.train_command:main", "train a bundle with its recipe"),
    "fit": ("snn.training.cli:fit", "train from a YAML recipe (Lightning CLI)"),
    "validate": ("snn.training.cli:validate", "score a checkpoint on the validation split"),
    "test": ("snn.training.cli:test", "score a checkpoint on the test split"),
    "predict": ("snn.training.cli:predict", "write a checkpoint's outputs for the test split"),
}
