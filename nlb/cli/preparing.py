"""`snn nlb prepare`."""

from pathlib import Path

from snn.execution import flags
from snn.nlb.cli.arguments import Actions, Arguments, add_action, data_files
from snn.nlb.data.datasets import BIN_WIDTHS_MS, DATASETS, BinnedDataset
from snn.storage import PROVENANCE_FILE, OutputFolder, provenance, write_json


def add_actions(actions: Actions) -> None:
    sub = add_action(actions, "prepare", _prepare, "--data 000140 --dataset mc_maze_small --out-dir nlb")
    add = sub.add_argument
    add("--data", "--nwb", type=Path, required=True, metavar="NWB", help="an NWB file, or a folder of them")
    add("--dataset", choices=DATASETS, metavar="NAME", help=", ".join(DATASETS))
    add("--bin-ms", type=int, default=5, choices=BIN_WIDTHS_MS, help="default: 5")
    add("--phase", choices=("val", "test"), help="the split to evaluate (default: val, if the files have it)")
    flags.add_output_flags(sub)


def _prepared(file: Path) -> bool:
    """Whether `prepare` wrote a file, judging by its contents, in a folder with no record such as those of 0.1."""
    from snn.nlb.data.files import opened

    if file.name == PROVENANCE_FILE:
        return b'"snn nlb prepare ' in file.read_bytes()
    with opened(file.with_name("data.h5")) as data, opened(file) as tree:
        group = getattr(data, "attrs", {}).get("group")
        if group is None or BinnedDataset.parse(group).name not in DATASETS:
            return False
        return file.name == "data.h5" or list(tree) == [group]


def _prepare(arguments: Arguments) -> None:
    """cut NWB recordings into the official tensors"""
    from snn.nlb.data.files import write_h5
    from snn.nlb.nwb.preparation import prepare

    folder, names, sources = arguments.out_dir, [PROVENANCE_FILE, "target.h5", "data.h5"], data_files(arguments.data)
    with OutputFolder(folder, names, overwrite=arguments.overwrite, sources=sources, recognise=_prepared) as claim:
        data = prepare(arguments.data, arguments.dataset, arguments.bin_ms, arguments.phase)
        with claim.writing() as draft:
            data.write(draft / "data.h5")
            made = provenance(dt_ms=arguments.bin_ms, data={file.name: file for file in sources})
            write_json(draft / PROVENANCE_FILE, {"provenance": made})
            if data.official_target is not None:
                write_h5(draft / "target.h5", data.target)
    print(f"{folder / 'data.h5'}: {data.dataset}, {len(data.train or ())} train and {len(data.eval)} evaluation trials")
    if data.official_target is None:
        print("There is no target: the files hold no held-out spikes for these trials.")
    else:
        print(f"{folder / 'target.h5'}: their target")
