"""`snn nlb`. Each action imports what it needs when it runs, so help is quick and scoring loads no PyTorch."""

from collections.abc import Sequence

from snn.execution import flags
from snn.nlb.cli import fitting, latents, preparing, submissions


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "nlb",
        "Find the latents and rates of your own recording, or fit and score the Neural Latents Benchmark.",
        "snn nlb fit --out-dir runs/reaching",
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for module in (latents, preparing, fitting, submissions):
        module.add_actions(actions)
    arguments = parser.parse_args(argv)
    arguments.action(arguments)
