"""`snn nlb predict`, `baseline` and `evaluate`."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.errors import SnnError
from snn.execution import flags
from snn.nlb.cli.arguments import (
    DATA_EXAMPLE,
    Actions,
    Arguments,
    Parser,
    add_action,
    add_data_flags,
    data_files,
)
from snn.nlb.data.datasets import FORWARD_MS
from snn.storage import OutputFolder, atomic_write, output_file, write_json

if TYPE_CHECKING:
    from snn.nlb.data.trials import Data
    from snn.nlb.fitting.runs import Run


def add_actions(actions: Actions) -> None:
    sub = add_action(actions, "predict", _predict, "--run runs/maze --data 000140 --out submission.h5")
    add = sub.add_argument
    add("--run", type=Path, metavar="DIR", help="the folder of `snn nlb fit`")
    add("--checkpoint", type=Path, metavar="CKPT", help="instead of --run, any trained network with a rate output")
    add("--output", metavar="NAME", help="the checkpoint's rate output (default: the only one)")
    add("--log", action=argparse.BooleanOptionalAction, help="whether it holds log rates (default: from its recipe)")
    flags.add_import_flag(sub)
    add_data_flags(sub, required=True)
    _submission_flags(sub)

    sub = add_action(actions, "baseline", _baseline, f"{DATA_EXAMPLE} --out smoothing.h5")
    add_data_flags(sub, required=True)
    _submission_flags(sub)

    sub = add_action(
        actions, "evaluate", _evaluate, "nlb/target.h5 runs/maze/submission.h5 --json scores.json --plots plots"
    )
    add = sub.add_argument
    add("target", type=Path, metavar="TARGET", help="a target file, or an input file with eval_spikes_heldout")
    add("submission", type=Path, metavar="SUBMISSION")
    add("--json", type=Path, metavar="FILE", help="also write the scores and their errors")
    add("--plots", type=Path, metavar="DIR", help="also plot rates, latent trajectories and decoded behaviour")
    add("--resamples", type=int, default=500, metavar="N", help="bootstrap draws; 0 for none (default: 500)")
    flags.add_overwrite_flag(sub)


def _submission_flags(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="H5", help="the submission to write")
    flags.add_overwrite_flag(parser)


def _predict(arguments: Arguments) -> None:
    """write a submission from a trained model"""
    from snn.nlb.fitting.runs import Run

    if (arguments.run is None) == (arguments.checkpoint is None):
        raise SnnError("give either --run or --checkpoint")
    if arguments.run and (arguments.output or arguments.log is not None):
        raise SnnError("--output and --log describe a --checkpoint, not a --run")
    run = Run.load(arguments.run) if arguments.run else None
    sources = [*data_files(arguments.data), *(run.files if run else [arguments.checkpoint])]
    with output_file(arguments.out, overwrite=arguments.overwrite, sources=sources) as path:
        flags.import_modules(arguments.imports)
        _write_submission(path, *(_run_rates(run, arguments) if run else _checkpoint_rates(arguments)))


def _checkpoint_rates(arguments: Arguments) -> tuple[dict[str, Any], "Data"]:
    from snn.nlb.data.rates import submission
    from snn.nlb.data.trials import read_data
    from snn.nlb.models.bundles import BundleRates

    data = read_data(arguments.data, arguments.dataset, arguments.bin_ms, prefer="test")
    model, width = BundleRates.load_model(arguments.checkpoint), data.dataset.bin_ms
    known = data.train.heldin_forward if data.train else None
    forward_bins = FORWARD_MS // width if known is None else known.shape[1]
    return submission(BundleRates(model, width, arguments.output, arguments.log, forward_bins), data), data


def _run_rates(run: "Run", arguments: Arguments) -> tuple[dict[str, Any], "Data"]:
    from snn.nlb.data.trials import read_data

    dataset, width = arguments.dataset or run.dataset.name, arguments.bin_ms or run.dataset.bin_ms
    data = read_data(arguments.data, dataset, width, prefer="test")
    rates = run.predict(data)
    if run.uses_refit(data):
        print("Using the refitted ensemble.")
    elif run.refit:
        print("Using the first ensemble: the refit saw these trials.")
    return rates, data


def _baseline(arguments: Arguments) -> None:
    """write a submission from the smoothing baseline"""
    from snn.nlb.data.rates import submission
    from snn.nlb.data.trials import read_data
    from snn.nlb.models.baseline import Smoothing

    with output_file(arguments.out, overwrite=arguments.overwrite, sources=data_files(arguments.data)) as path:
        data = read_data(arguments.data, arguments.dataset, arguments.bin_ms)
        _write_submission(path, submission(Smoothing.fit(data), data), data)


def _write_submission(path: Path, rates: dict[str, Any], data: "Data") -> None:
    from snn.nlb.data.files import write_h5

    write_h5(path, rates)
    print(f"{path}: rates for {len(data.eval)} trials of {data.dataset}")
    if data.train is None:
        print("It has no train rates, which vel R2 needs: for those, give the folder with the train and test files.")


def _evaluate(arguments: Arguments) -> None:
    """score a submission from any model"""
    from snn.nlb.scoring.evaluation import report

    sources = arguments.target, arguments.submission
    with ExitStack() as claims:
        if arguments.json:
            claims.enter_context(output_file(arguments.json, overwrite=arguments.overwrite, sources=sources))
        if arguments.plots:
            claims.enter_context(OutputFolder(arguments.plots, [], overwrite=arguments.overwrite))
        scores = report(*sources, resamples=arguments.resamples)
        print(scores)
        if arguments.json:  # It is written now, and put in place only if the plots succeed too.
            write_json(claims.enter_context(atomic_write(arguments.json)), scores.to_json())
        if arguments.plots:
            from snn.nlb.scoring.plots import plot_submission

            print("Plots:", *plot_submission(*sources, arguments.plots), sep="\n  ")
