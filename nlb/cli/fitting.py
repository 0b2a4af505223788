"""`snn nlb fit` and `cross-validate`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from snn.errors import SnnError
from snn.execution import flags
from snn.nlb.cli.arguments import (
    DATA_EXAMPLE,
    Actions,
    Arguments,
    add_action,
    add_data_flags,
    add_training_flags,
    given_settings,
)
from snn.nlb.models.settings import Settings
from snn.storage import OutputFolder

if TYPE_CHECKING:
    from snn.nlb.data.trials import Data
    from snn.nlb.fitting.runs import Options


def add_actions(actions: Actions) -> None:
    sub = add_action(actions, "fit", _fit, f"{DATA_EXAMPLE} --out-dir runs/maze --refit")
    add_data_flags(sub, required=False)
    flags.add_output_flags(sub)
    text = "then train on the train and validation trials, for predicting new ones"
    sub.add_argument("--refit", action="store_true", help=text)
    add_training_flags(sub)

    sub = add_action(
        actions, "cross-validate", _cross_validate, f"{DATA_EXAMPLE} --members 1 --template-members 0 --mask 0.6"
    )
    add_data_flags(sub, required=False)
    sub.add_argument("--folds", type=int, default=5, metavar="N", help="default: 5")
    add_training_flags(sub)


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
    given = given_settings(arguments)
    return data, replace(settings, **given), Options(arguments.seed, arguments.device, arguments.backend, progress=True)


def _fit(arguments: Arguments) -> None:
    """train spiking rate models, and score them on the validation trials"""
    from snn.nlb.data.reaching import generate_reaching
    from snn.nlb.fitting.runs import fit
    from snn.nlb.scoring.metrics import bits_per_spike

    folder, overwrite, generated = arguments.out_dir, arguments.overwrite, arguments.data is None
    # Hold the folder while the data loads. `fit` names the files, and knows whether a refit continues an earlier one.
    with OutputFolder(folder, [], overwrite=overwrite, resume=arguments.refit):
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
