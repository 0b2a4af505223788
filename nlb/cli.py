"""`snn nlb`. Each action imports what it needs when it runs, so help is quick and scoring loads no PyTorch."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snn.errors import SnnError
from snn.execution import flags
from snn.nlb.data.datasets import BIN_WIDTHS_MS, DATASETS, FORWARD_MS, NAMES, BinnedDataset
from snn.nlb.models.settings import Settings
from snn.storage import OutputFolder, atomic_write, output_file, write_json

if TYPE_CHECKING:
    from snn.nlb.data.trials import Data
    from snn.nlb.fitting.runs import Options, Run

Arguments = argparse.Namespace
Parser = argparse.ArgumentParser
_DATA = "--data nlb/data.h5 --dataset mc_maze_small"


def main(argv: Sequence[str]) -> None:
    parser = flags.command_parser(
        "nlb",
        "The Neural Latents Benchmark: score any model's rates, or fit spiking networks to its data.",
        "snn nlb fit --out-dir runs/reaching",
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, handler: Callable[[Arguments], None], example: str) -> Parser:
        texts: dict[str, Any] = {"help": handler.__doc__, "description": handler.__doc__}
        epilog = f"example:\n  snn nlb {name} {example}"
        sub = actions.add_parser(name, **texts, epilog=epilog, formatter_class=parser.formatter_class)
        sub.set_defaults(action=handler)
        return sub

    sub = action("prepare", _prepare, "--data 000140 --dataset mc_maze_small --out-dir nlb")
    add = sub.add_argument
    add("--data", "--nwb", type=Path, required=True, metavar="NWB", help="an NWB file, or a folder of them")
    add("--dataset", required=True, choices=DATASETS, metavar="NAME", help=", ".join(DATASETS))
    add("--bin-ms", type=int, default=5, choices=BIN_WIDTHS_MS, help="default: 5")
    add("--phase", choices=("val", "test"), help="the split to evaluate (default: val, if the files have it)")
    flags.add_output_flags(sub)

    sub = action("fit", _fit, f"{_DATA} --out-dir runs/maze --refit")
    _data_flags(sub, required=False)
    flags.add_output_flags(sub)
    text = "then train on the train and validation trials, for predicting new ones"
    sub.add_argument("--refit", action="store_true", help=text)
    _training_flags(sub)

    sub = action("cross-validate", _cross_validate, f"{_DATA} --members 1 --template-members 0 --mask 0.6")
    _data_flags(sub, required=False)
    sub.add_argument("--folds", type=int, default=5, metavar="N", help="default: 5")
    _training_flags(sub)

    sub = action("predict", _predict, "--run runs/maze --data 000140 --out submission.h5")
    add = sub.add_argument
    add("--run", type=Path, metavar="DIR", help="the folder of `snn nlb fit`")
    add("--checkpoint", type=Path, metavar="CKPT", help="instead of --run, any trained network with a rate output")
    add("--output", metavar="NAME", help="the checkpoint's rate output (default: the only one)")
    add("--log", action=argparse.BooleanOptionalAction, help="whether it holds log rates (default: from its recipe)")
    flags.add_import_flag(sub)
    _data_flags(sub, required=True)
    _submission_flags(sub)

    sub = action("baseline", _baseline, f"{_DATA} --out smoothing.h5")
    _data_flags(sub, required=True)
    _submission_flags(sub)

    sub = action("evaluate", _evaluate, "nlb/target.h5 runs/maze/submission.h5 --json scores.json --plots plots")
    add = sub.add_argument
    add("target", type=Path, metavar="TARGET", help="a target file, or an input file with eval_spikes_heldout")
    add("submission", type=Path, metavar="SUBMISSION")
    add("--json", type=Path, metavar="FILE", help="also write the scores and their errors")
    add("--plots", type=Path, metavar="DIR", help="also plot rates, latent trajectories and decoded behaviour")
    add("--resamples", type=int, default=500, metavar="N", help="bootstrap draws; 0 for none (default: 500)")
    flags.add_overwrite_flag(sub)

    arguments = parser.parse_args(argv)
    arguments.action(arguments)


def _data_flags(parser: Parser, required: bool) -> None:
    add = parser.add_argument
    default = "" if required else " (default: generated reaches)"
    add("--data", type=Path, required=required, metavar="PATH", help=f"HDF5 tensors, an NWB file or a folder{default}")
    add("--dataset", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--bin-ms", type=int, metavar="MS", help="the bin width, where the data does not settle it")


def _submission_flags(parser: Parser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="H5", help="the submission to write")
    flags.add_overwrite_flag(parser)


def _training_flags(parser: Parser) -> None:
    flags.add_seed_flag(parser, "the weights and the training batches")
    flags.add_device_flags(parser)
    add = parser.add_argument
    add("--config", type=Path, metavar="YAML", help="the settings below (default: the dataset's recipe)")
    for each in fields(Settings):
        kind = type(each.default)
        parsing = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind, "metavar": "X"}
        add(f"--{each.name.replace('_', '-')}", help=each.metadata["help"], **parsing)


def _data_files(path: Path) -> list[Path]:
    """The files that `--data` may read."""
    return list(path.rglob("*.nwb")) if path.is_dir() else [path]


def _prepared(file: Path) -> bool:
    """Whether a `data.h5` or `target.h5` holds a benchmark dataset as `prepare` wrote it in release 0.1."""
    from snn.nlb.data.files import opened

    with opened(file.with_name("data.h5")) as data, opened(file) as tree:
        group = getattr(data, "attrs", {}).get("group")
        if group is None or BinnedDataset.parse(group).name not in DATASETS:
            return False
        return file.name == "data.h5" or list(tree) == [group]


def _prepare(arguments: Arguments) -> None:
    """cut NWB recordings into the official tensors"""
    from snn.nlb.data.files import write_h5
    from snn.nlb.nwb.preparation import prepare

    folder, names, sources = arguments.out_dir, ["target.h5", "data.h5"], _data_files(arguments.data)
    with OutputFolder(folder, names, overwrite=arguments.overwrite, sources=sources, recognise=_prepared) as claim:
        data = prepare(arguments.data, arguments.dataset, arguments.bin_ms, arguments.phase)
        with claim.writing() as draft:
            data.write(draft / "data.h5")
            if data.official_target is not None:
                write_h5(draft / "target.h5", data.target)
    print(f"{folder / 'data.h5'}: {data.dataset}, {len(data.train or ())} train and {len(data.eval)} evaluation trials")
    if data.official_target is None:
        print("There is no target: the files hold no held-out spikes for these trials.")
    else:
        print(f"{folder / 'target.h5'}: their target")


def _training_inputs(arguments: Arguments) -> tuple["Data", Settings, "Options"]:
    from snn.nlb.data.reaching import generate_reaching
    from snn.nlb.data.trials import read_data
    from snn.nlb.fitting.runs import Options

    if arguments.data is not None:
        data = read_data(arguments.data, arguments.dataset, arguments.bin_ms)
    elif arguments.dataset or arguments.bin_ms:
        raise SnnError("--dataset and --bin-ms describe --data, which is missing")
    else:
        data, _ = generate_reaching()
    recipe = data.dataset.name if arguments.data else "reaching"
    settings = Settings.load(arguments.config) if arguments.config else Settings.recipe(recipe)
    given = {each.name: value for each in fields(Settings) if (value := getattr(arguments, each.name)) is not None}
    return data, replace(settings, **given), Options(arguments.seed, arguments.device, arguments.backend, progress=True)


def _fit(arguments: Arguments) -> None:
    """train spiking rate models, and score them on the validation trials"""
    from snn.nlb.data.reaching import generate_reaching
    from snn.nlb.fitting.runs import fit
    from snn.nlb.scoring.metrics import bits_per_spike

    folder, overwrite, generated = arguments.out_dir, arguments.overwrite, arguments.data is None
    with OutputFolder(folder, [], overwrite=overwrite):  # Hold it while the data loads; `fit` names the files.
        data, settings, options = _training_inputs(arguments)
        scores = fit(data, folder, settings, options, refit=arguments.refit, overwrite=overwrite, save_data=generated)
    print(scores or "There are no scores: the evaluation trials have no held-out spikes.")
    if generated:
        truth = generate_reaching()[1].main[..., data.eval.heldin.shape[2] :]
        spikes = data.target[str(data.dataset)]["eval_spikes_heldout"]
        print(f"The true rates of these generated reaches score {bits_per_spike(truth, spikes):.4f} co-bps.")
    print(f"The run is in {arguments.out_dir}")


def _cross_validate(arguments: Arguments) -> None:
    """score settings on folds of the training trials alone"""
    from statistics import mean, stdev

    from snn.nlb.fitting.runs import cross_validate
    from snn.nlb.scoring.scores import Score

    data, settings, options = _training_inputs(arguments)
    folds = [each.scores[data.dataset] for each in cross_validate(data, arguments.folds, settings, options)]
    for metric in folds[0]:
        values = [fold[metric].value for fold in folds]
        overall = Score(mean(values), stdev(values) / len(values) ** 0.5)
        print(f"{metric:<8} {overall}  (folds: {', '.join(f'{value:.4f}' for value in values)})")


def _predict(arguments: Arguments) -> None:
    """write a submission from a trained model"""
    from snn.nlb.fitting.runs import Run

    if (arguments.run is None) == (arguments.checkpoint is None):
        raise SnnError("give either --run or --checkpoint")
    if arguments.run and (arguments.output or arguments.log is not None):
        raise SnnError("--output and --log describe a --checkpoint, not a --run")
    run = Run.load(arguments.run) if arguments.run else None
    sources = [*_data_files(arguments.data), *(run.files if run else [arguments.checkpoint])]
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

    with output_file(arguments.out, overwrite=arguments.overwrite, sources=_data_files(arguments.data)) as path:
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
